"""Compares predicted peaks with the peaks of really making each change."""
