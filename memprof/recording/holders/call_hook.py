"""Telling `record()` when a module is called or backward begins, with nothing patched or hooked.

A hook would change which kernels some modules run, and Dynamo would compile again for a patch.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from memprof.recording.holders.program import is_own_file
from memprof.recording.holders.scanner import ReferrerScanner, SearchTrigger
from memprof.recording.holders.variables import variables
from memprof.recording.uncompiled import in_compiled_region, uncompiled

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


class CallHook:
    """This thread's trace function, which hears of calls and not of lines."""

    def __init__(self, scanner: ReferrerScanner) -> None:
        self._scanner: ReferrerScanner | None = scanner
        self.is_installed = sys.gettrace() is None  # a debugger or a coverage tool keeps its own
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
        if self._scanner is None:  # it was stopped on another thread, or has been put back since
            self.remove()
        elif frame.f_code is _BACKWARD:
            self._scanner.search(SearchTrigger.BACKWARD, frame, _arguments(frame))
        elif above is None:
            self._scanner.search(SearchTrigger.CALL, frame, _arguments(frame))
        elif caller and is_own_file(caller.f_code.co_filename):
            self._scanner.search(SearchTrigger.INNER_CALL, caller)


def _arguments(frame: FrameType) -> Iterator[object]:
    """Read only if the search is made, and in a long loop most are not."""
    yield from variables(frame).values()
