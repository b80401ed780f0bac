"""The stacks of a snapshot. Equal frames are one shared object, so they are compared by
identity."""

import io
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from memprof.readers.frames import CallSite, FrameTree
from memprof.readers.limits import EVENT_BYTES, MemoryBudget
from memprof.semantics.frames import is_native
from memprof.semantics.operators import operator_in_cpp_frame
from memprof.semantics.trace_patterns import INFORMATIVE_CPP_FRAMES
from memprof.trace import NONE, Ints, Strings

_USUAL_FRAMES = 512  # the most in an average stack, with its C++ frames


def as_text(value: object) -> str:
    """Converts a scalar to text. Containers are rejected: with shared items, a small pickle can
    hold one whose text has any length."""
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"a name is a {type(value).__name__}")
    return str(value)


class SnapshotStacks:
    def __init__(self, strings: Strings, budget: MemoryBudget) -> None:
        self.tree = FrameTree(strings)
        self._strings, self._budget = strings, budget
        self._stacks: dict[bytes, int] = {}
        # These keep the objects alive whose addresses are keys, since entries are freed once read.
        self._kept: list[Any] = []
        self._long: dict[int, tuple[int, Any]] = {}  # by id(), with its number
        self._places: list[tuple[int, int]] = []
        self._frames: dict[tuple[object, ...], tuple[CallSite | None, int]] = {}

    def number(self, stacks: list[Any]) -> Ints:
        """Returns a number for each stack, which is the same for equal ones. Call it with a
        thousand or so at a time, while they are in the CPU cache."""
        stacks = [each or () for each in stacks] if None in stacks else stacks
        if sum(sizes := list(map(len, stacks))) <= _USUAL_FRAMES * len(stacks):
            return self._number(stacks, sizes)
        # A pickle can repeat a long stack for a few bytes.
        unread = {id(each): each for each in stacks if id(each) not in self._long}
        for key, stack in unread.items():
            self._long[key] = int(self._number([stack], [len(stack)])[0]), stack
        return np.array([self._long[id(each)][0] for each in stacks], np.int64)

    def places(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Returns each stack's innermost frame, and the outermost operator among its C++ frames."""
        frames, operators = np.array(self._places, np.int64).reshape(-1, 2).T
        return frames[numbers], operators[numbers]

    def _number(self, stacks: list[Any], sizes: list[int]) -> Ints:
        # The bytes of an array of objects are their addresses, which make a cheap key.
        frames = np.fromiter(chain.from_iterable(stacks), object, sum(sizes))
        addresses = io.BytesIO(frames.tobytes())
        keys = list(map(addresses.read, map(frames.itemsize.__mul__, sizes)))
        numbers = np.fromiter(map(self._stacks.get, keys, repeat(NONE)), np.int64, len(keys))
        for at in np.flatnonzero(numbers == NONE).tolist():
            numbers[at] = number = self._stacks.setdefault(keys[at], len(self._places))
            if number == len(self._places):
                self._places.append(self._add(stacks[at]))
                self._kept.append(stacks[at])
        return numbers

    def _add(self, frames: Sequence[dict[str, Any]]) -> tuple[int, int]:
        self._budget.require(len(frames) * EVENT_BYTES, "its stacks")
        known = len(self.tree.rows)
        row = operator = NONE
        for frame in reversed(frames):
            key = frame.get("filename", ""), frame.get("line", 0), frame.get("name", "")
            if key not in self._frames:
                self._frames[key] = self._read(as_text(key[0]), int(key[1]), as_text(key[2]))
            kept, name = self._frames[key]
            row = self.tree.add(row, *kept) if kept else row
            operator = name if operator == NONE else operator
        self._budget.charge((len(self.tree.rows) - known) * EVENT_BYTES, "its stacks")
        return row, operator

    def _read(self, file: str, line: int, name: str) -> tuple[CallSite | None, int]:
        self._budget.charge(len(file) + len(name), "the names in its stacks")
        if line > 0 and not is_native(file):
            return (file, line, name), NONE
        if INFORMATIVE_CPP_FRAMES.match(name):
            return ("??", 0, name.partition("(")[0]), NONE
        return None, self._strings.code(operator_in_cpp_frame(name))
