"""The user's lines and modules inside compiled code, from marks that a simulation leaves there.

A mark holds for what follows it on its thread, up to the next mark. One with no stack ends them.
"""

import json
from typing import NamedTuple

import numpy as np

from memprof.readers.frames import CallSite, FrameTree
from memprof.semantics.frames import is_users
from memprof.trace import NONE, Ints, Strings, pick
from memprof.trace.columns import group_ids
from memprof.trace.nesting import latest

ORIGIN_MARK = "memprof::origin#"


class Mark(NamedTuple):
    time: int
    thread: int
    name: str


def mark_name(stack: tuple[CallSite, ...], module: int | None) -> str:
    """`stack` starts at the compiled function, and `module` is an id()."""
    return ORIGIN_MARK + json.dumps([stack, module])


class Origins:
    def __init__(self, marks: list[Mark], tree: FrameTree) -> None:
        self._tree = tree
        numbers: dict[str, int] = {}
        rows = [
            (time, thread, numbers.setdefault(name, len(numbers))) for time, thread, name in marks
        ]
        self._time, self._thread, origin = np.array(rows, np.int64).reshape(-1, 3).T
        self._origins = [json.loads(name.removeprefix(ORIGIN_MARK)) for name in numbers]
        has_stack = np.array([bool(stack) for stack, _ in self._origins], bool)
        self._origin = np.where(has_stack[origin], origin, NONE)

    def at(self, time: Ints, thread: Ints) -> Ints:
        """Returns the number of the origin that holds at each time, or NONE."""
        if not self._origins:
            return np.full(len(time), NONE)
        return pick(self._origin, latest(self._thread, self._time, thread, time))

    def modules(self, origin: Ints, names: dict[int, str], strings: Strings) -> Ints:
        return pick(strings.codes(names.get(module) for _, module in self._origins), origin)

    def frames(self, origin: Ints, frame: Ints) -> Ints:
        """Replaces the frames of generated code with those that it was compiled from."""
        rows = np.flatnonzero(origin >= 0)
        if not len(rows):
            return frame
        known = list(self._tree.rows)
        group, first = group_ids(origin[rows], frame[rows])
        found = []
        for row in rows[first].tolist():
            stack, above = self._origins[origin[row]][0], int(frame[row])
            above = _caller_of_compiled(known, above, stack[0])
            for site in stack:
                above = self._tree.add(above, *site)
            found.append(above)
        frame = frame.copy()
        frame[rows] = np.array(found, np.int64)[group]
        return frame


def _caller_of_compiled(
    known: list[tuple[int, str, int, str]], frame: int, compiled: CallSite
) -> int:
    """Returns the frame that called the compiled function. In backward, which that function is no
    part of, it returns the innermost frame outside generated code."""
    above = frame
    while above >= 0 and not is_users(known[above][1]):
        above = known[above][0]
    is_compiled = above >= 0 and known[above][1] == compiled[0] and compiled[2] in known[above][3]
    if is_compiled:
        return known[above][0]
    above = frame
    while above >= 0:
        if "torchinductor_" in known[above][1]:
            frame = known[above][0]
        above = known[above][0]
    return frame
