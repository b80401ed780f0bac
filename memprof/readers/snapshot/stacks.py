"""The stacks of a snapshot. Its frames are shared objects, so identity spares reading them."""

import re
from collections.abc import Sequence
from typing import Any

from memprof.readers.frames import FrameTree
from memprof.trace import NONE, Strings
from memprof.trace.stacks import is_native

_OPERATOR = re.compile(r"at::_ops::(\w+?)(?:_(?:[A-Z]\w*|out|dim\w*|dtype\w*))?::call\b")
# The only C++ frames that say what memory is for.
_TELLING = re.compile(r"torch::autograd::Engine::|at::cuda::\w*(Blas(Lt)?Handle|Workspace)")

Frame = tuple[str, int, str]


class SnapshotStacks:
    def __init__(self, strings: Strings) -> None:
        self.tree = FrameTree(strings)
        self._strings = strings
        self._stacks: dict[tuple[int, ...], tuple[int, int]] = {(): (NONE, NONE)}
        self._by_list: dict[int, tuple[int, int]] = {}
        self._frames: dict[tuple[object, ...], tuple[Frame | None, int]] = {}

    def locate(self, frames: Sequence[dict[str, Any]]) -> tuple[int, int]:
        """The innermost frame of a stack, and the outermost operator among its C++ frames."""
        found = self._by_list.get(id(frames))
        if found is None:
            key = tuple(map(id, frames))
            found = self._stacks.get(key)
            if found is None:
                found = self._stacks[key] = self._add(frames)
            self._by_list[id(frames)] = found
        return found

    def _add(self, frames: Sequence[dict[str, Any]]) -> tuple[int, int]:
        row = operator = NONE
        for frame in reversed(frames):
            key = frame.get("filename", ""), frame.get("line", 0), frame.get("name", "")
            if key not in self._frames:
                self._frames[key] = self._read(str(key[0]), int(key[1]), str(key[2]))
            kept, name = self._frames[key]
            row = self.tree.add(row, *kept) if kept else row
            operator = name if operator == NONE else operator
        return row, operator

    def _read(self, file: str, line: int, name: str) -> tuple[Frame | None, int]:
        if line > 0 and not is_native(file):
            return (file, line, name), NONE
        if _TELLING.match(name):
            return ("??", 0, name.partition("(")[0]), NONE
        operator = _OPERATOR.match(name)
        return None, self._strings.code(f"aten::{operator[1]}") if operator else NONE
