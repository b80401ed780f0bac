"""Allocator snapshots from `torch.cuda.memory._dump_snapshot`."""

from memprof.readers.snapshot.reader import extract_from_html, read

__all__ = ["extract_from_html", "read"]
