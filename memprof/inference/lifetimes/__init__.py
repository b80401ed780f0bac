"""Infers when allocations start and end, where the trace does not say."""
