"""Recording a run, with what the profiler alone cannot see."""
