"""Having the operating system hold a piece of work to an amount of memory."""

import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform == "linux":
    import resource

_STATM, _DATA_PAGES = Path("/proc/self/statm"), 5


@contextmanager
def memory_cap(size: int) -> Iterator[bool]:
    """Gives whether allocating over `size` more bytes in the block raises `MemoryError`.

    The cap holds for the whole process, so it is not set if Python has other threads.
    """
    if sys.platform != "linux" or threading.active_count() > 1 or not _STATM.exists():
        yield False
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = int(_STATM.read_text().split()[_DATA_PAGES]) * mmap.PAGESIZE + size
    if soft == resource.RLIM_INFINITY or cap < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        yield _can_map(size // 2) and not _can_map(2 * size)  # some sandboxes ignore the limit
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _can_map(size: int) -> bool:
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True
