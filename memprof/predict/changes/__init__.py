"""The functions that apply changes. Each takes a `Step`, and returns the changed `Step`."""
