"""Predicted peaks, against making each change for real."""
