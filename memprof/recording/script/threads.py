"""Finding the threads whose tensors the profiler may be missing."""

import sys
import threading
import traceback


def others_at_work() -> bool:
    """A daemon, such as a progress bar's, counts only if it runs code that imports torch."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # or this frame holds itself, and the script's tensors too
    return any(
        not thread.daemon
        or any(
            "torch" in frame.f_globals for frame, _ in traceback.walk_stack(frames[thread.ident])
        )
        for thread in threading.enumerate()
        if thread.ident in frames
    )
