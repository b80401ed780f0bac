"""The labelled allocations of a run, with missing lifetimes and preexisting memory estimated."""

from memprof.inference.building import build
from memprof.inference.table import AllocationTable, Rows, alive_at, level_at

__all__ = ["AllocationTable", "Rows", "alive_at", "build", "level_at"]
