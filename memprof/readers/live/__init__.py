"""Reading profiler objects. Importing this package imports torch."""
