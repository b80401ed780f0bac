"""Giving each allocation its category. `passes` has the order."""
