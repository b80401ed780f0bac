"""Whether the profiler may be switched, and tensors be looked at, at this point of a program."""

import os
from functools import cache
from types import FrameType

import torch

from memprof.semantics.compilers import ENTRANCES, TRACING_FILES

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def is_safe_point(frame: FrameType | None) -> bool:
    """The profiler's state belongs to one thread, and backward and tracers run on copies of it.
    The census, for its part, must not be seen by a mode or a transform."""
    if (
        torch._C._current_graph_task_id() != -1
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    ):
        return False
    while frame:
        if _is_unsafe(frame.f_code.co_filename) and frame.f_code.co_qualname not in ENTRANCES:
            return False
        frame = frame.f_back
    return True


@cache
def _is_unsafe(file: str) -> bool:
    inside = file.removeprefix(TORCH_FOLDER).replace(os.sep, "/")
    return file.startswith(TORCH_FOLDER) and inside.startswith(TRACING_FILES)
