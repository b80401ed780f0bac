"""Keeping `torch.compile` away from memprof's own code."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
frames: Any = torch._C._dynamo.eval_frame  # importing torch._dynamo itself takes seconds


def uncompiled(function: _Function) -> _Function:
    """Dynamo leaves this function's frames alone, but not those that it calls."""
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:  # before torch 2.7
        frames.skip_code(function.__code__)
    return function


@uncompiled
def in_compiled_region() -> bool:
    """Whether Dynamo would compile the next function that is called."""
    callback = frames.set_eval_frame(None)
    frames.set_eval_frame(callback)
    return callback is not None
