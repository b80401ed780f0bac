"""Tells `record()` when a module is called or backward begins, by `sys.settrace`.

A module hook would change which kernels some modules run, and a patch would make Dynamo recompile.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from memprof.recording.holders.scanner import ReferrerScanner, SearchTrigger
from memprof.recording.holders.user_code import is_user_file
from memprof.recording.holders.variables import variables
from memprof.recording.uncompiled import in_compiled_region, uncompiled

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


class CallHook:
    """This thread's trace function. It receives call events, and no line events."""

    def __init__(self, scanner: ReferrerScanner) -> None:
        self._scanner: ReferrerScanner | None = scanner
        # A debugger's or coverage tool's is not replaced.
        self.is_installed = sys.gettrace() is None
        if self.is_installed:
            sys.settrace(self._trace)

    def remove(self) -> None:
        self._scanner = None
        if getattr(sys.gettrace(), "__self__", None) is self:
            sys.settrace(None)

    @uncompiled
    def _trace(self, frame: FrameType, _event: str, _argument: Any) -> None:
        code = frame.f_code
        if (code is _MODULE_CALL or code is _BACKWARD) and not in_compiled_region():
            self._on_call(frame)

    def _on_call(self, frame: FrameType) -> None:
        caller = above = frame.f_back
        while above and above.f_code is not _MODULE_CALL:
            above = above.f_back
        if self._scanner is None:  # removed on another thread, or reinstalled since
            self.remove()
        elif frame.f_code is _BACKWARD:
            self._scanner.search(SearchTrigger.BACKWARD, frame, _arguments(frame))
        elif above is None:
            self._scanner.search(SearchTrigger.CALL, frame, _arguments(frame))
        elif caller and is_user_file(caller.f_code.co_filename):
            self._scanner.search(SearchTrigger.INNER_CALL, caller)


def _arguments(frame: FrameType) -> Iterator[object]:
    """Yields the frame's variables lazily, because a long loop skips most searches."""
    yield from variables(frame).values()
