"""Writing a profile to a file: each format's analysis, and then its view."""
