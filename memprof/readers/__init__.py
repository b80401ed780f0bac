"""One reader for each source. Each gives a `Trace`."""
