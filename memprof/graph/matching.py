"""Finds the operators, scopes and frames that `semantics` names."""

import re

import numpy as np

from memprof.semantics.frames import FramePattern
from memprof.semantics.trace_patterns import MODULE_CODE
from memprof.trace import NONE, Ints, Mask, Spans, Trace, pick
from memprof.trace.nesting import covered, depths, nearest


def ops_named(trace: Trace, pattern: re.Pattern[str] | str) -> Mask:
    """Selects the operators whose name matches a pattern, or equals a string."""
    if isinstance(pattern, str):
        found: Mask = trace.ops.name == trace.strings.find(pattern)
        return found
    return trace.strings.where(trace.ops.name, pattern.match)


def scopes_named(trace: Trace, pattern: re.Pattern[str]) -> Spans:
    return trace.scopes.take(trace.strings.where(trace.scopes.name, pattern.match))


def in_scope(trace: Trace, pattern: re.Pattern[str], time: Ints) -> Mask:
    scopes = scopes_named(trace, pattern)
    return covered(scopes.start, scopes.end, time)


def under(trace: Trace, code: FramePattern) -> Mask:
    """For each frame, whether its stack passes through `code`."""
    return nearest(trace.frames.parent, is_in(trace, code)) >= 0


def is_in(trace: Trace, code: FramePattern) -> Mask:
    """For each frame, whether the frame itself is in `code`."""
    frames, where = trace.frames, trace.strings.where
    matches = where(frames.file, re.compile(code.file).search)
    return matches & where(frames.function, re.compile(code.function).match)


def module_calls_at(trace: Trace, frame: Ints, is_around: bool = False) -> Ints:
    """`frame` is a frame of each operator's stack. Returns the module call that the frame runs in,
    or with `is_around` the module call that the frame makes."""
    parent = trace.frames.parent
    module_frame = nearest(parent, is_in(trace, MODULE_CODE))
    depth = pick(depths(pick(module_frame, parent)), module_frame)
    below = pick(depth, trace.ops.frame) - pick(depth, frame) - is_around
    call = np.where((frame >= 0) & (below >= 0), trace.ops.call, NONE)
    for level in range(below[call >= 0].max(initial=0)):
        call = np.where(below > level, pick(trace.calls.parent, call), call)
    return call
