"""Allocator snapshots from `torch.cuda.memory._dump_snapshot`."""

from memprof.readers.snapshot.history import read
from memprof.readers.snapshot.page import snapshot_in

__all__ = ["read", "snapshot_in"]
