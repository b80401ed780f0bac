"""Runs an unmodified script, and records parts of it. See docs/architecture.md."""
