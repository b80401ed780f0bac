"""The changes. Each is a file, with a function from one step to another."""
