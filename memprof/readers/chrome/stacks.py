"""Frames and module calls, from the spans of Python functions and from TorchScript's text."""

import re

import numpy as np

from memprof.readers.chrome.columns import Timed
from memprof.readers.chrome.repair import restore_backslashes
from memprof.readers.frames import FrameTree
from memprof.semantics.trace_patterns import MODULE_CALL
from memprof.trace import NONE, Calls, Ints, Mask, Strings, pick
from memprof.trace.columns import group_ids, mask_of
from memprof.trace.nesting import innermost, levels, nearest, parents, with_ancestors

_FUNCTION = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
_SCRIPT_FRAME = re.compile(r'File "([^"]*)", line (\d{1,9}), in (\S+)')
_INSTANCE = re.compile(r"(?:^|\.)(\w+)\(\w*\)::")


class PythonStacks:
    def __init__(self, spans: Timed, names: list[str], tree: FrameTree, strings: Strings) -> None:
        self._spans, self._names, self._tree = spans, names, tree
        self._parent = parents(spans.start, spans.end, spans.thread)
        is_module = np.array([str(name).startswith(MODULE_CALL) for name in names], bool)[
            spans.name
        ]
        modules = np.flatnonzero(is_module)
        self._call = pick(np.cumsum(is_module) - 1, nearest(self._parent, is_module))
        labels, label = np.unique(spans.name[modules], return_inverse=True)
        self.calls = Calls.of(
            parent=pick(self._call, self._parent[modules]),
            start=spans.start[modules],
            end=spans.end[modules],
            label=strings.codes(names[code].removeprefix(MODULE_CALL) for code in labels)[label],
        )

    def at(self, time: Ints, thread: Ints) -> tuple[Ints, Ints]:
        """Returns the stack frame and the module call at each instant."""
        spans = self._spans
        span = innermost(spans.start, spans.end, spans.thread, time, thread)
        return pick(self._frames(mask_of(span, len(spans))), span), pick(self._call, span)

    def _frames(self, wanted: Mask) -> Ints:
        wanted = with_ancestors(self._parent, wanted)
        frame = np.full(len(wanted) + 1, NONE)
        for level in levels(self._parent):
            level = level[wanted[level]]
            above, name = frame[self._parent[level]], self._spans.name[level]
            group, first = group_ids(above, name)
            distinct = zip(above[first].tolist(), name[first].tolist(), strict=True)
            frame[level] = np.array([self._add(*pair) for pair in distinct], np.int64)[group]
        return frame[:-1]

    def _add(self, parent: int, name: int) -> int:
        parts = _FUNCTION.fullmatch(self._names[name])
        if parts is None:
            return parent
        return self._tree.add(parent, restore_backslashes(parts[1]), int(parts[2]), parts[3])


def script_module(hierarchy: str | None, stack: str | None) -> str | None:
    """Returns a TorchScript module path, such as `A0.fc` for the hierarchy
    `top(C)::<unknown>.A0(A)::forward.fc(Linear)::forward.aten::linear.`"""
    if hierarchy is None and stack and stack.startswith("Module hierarchy:"):
        hierarchy = stack.removeprefix("Module hierarchy:").partition("Traceback")[0]
    if not hierarchy:
        return None
    path = _INSTANCE.findall(hierarchy)[1:]
    return ".".join(name for name in path if name not in ("SELF", "UNKNOWN_INSTANCE"))


def script_frame(stack: str | None, tree: FrameTree) -> int:
    frame = NONE
    for file, line, function in _SCRIPT_FRAME.findall(stack or ""):
        frame = tree.add(frame, file, int(line), function)
    return frame
