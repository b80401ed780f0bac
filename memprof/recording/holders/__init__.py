"""Finds what keeps each tensor alive, without running the user's code or keeping references."""
