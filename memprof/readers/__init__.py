"""One reader for each source. Each returns a `Trace`."""
