"""Finding the operators, scopes and frames that `semantics` names."""

import re

from memprof.semantics.frames import Code
from memprof.trace import Ints, Mask, Spans, Trace
from memprof.trace.nesting import covered, nearest


def ops_named(trace: Trace, pattern: re.Pattern[str] | str) -> Mask:
    """A text is the whole name."""
    if isinstance(pattern, str):
        found: Mask = trace.ops.name == trace.strings.find(pattern)
        return found
    return trace.strings.where(trace.ops.name, pattern.match)


def scopes_named(trace: Trace, pattern: re.Pattern[str]) -> Spans:
    return trace.scopes.take(trace.strings.where(trace.scopes.name, pattern.match))


def in_scope(trace: Trace, pattern: re.Pattern[str], time: Ints) -> Mask:
    scopes = scopes_named(trace, pattern)
    return covered(scopes.start, scopes.end, time)


def under(trace: Trace, code: Code) -> Mask:
    """For each frame, whether its stack passes through `code`."""
    return nearest(trace.frames.parent, is_in(trace, code)) >= 0


def is_in(trace: Trace, code: Code) -> Mask:
    frames, where = trace.frames, trace.strings.where
    matches = where(frames.file, re.compile(code.file).search)
    return matches & where(frames.function, re.compile(code.function).match)
