"""Records a run with the profiler, and adds what the profiler alone cannot see."""
