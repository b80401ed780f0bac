"""Allocator snapshots from `torch.cuda.memory._dump_snapshot`."""

from memprof.readers.snapshot.history import read

__all__ = ["read"]
