"""The Python stack behind each operator."""

import sys
from typing import Any

from torch._C import _profiler

from memprof.readers.frames import FrameTree
from memprof.readers.live.lines import Sources
from memprof.readers.live.names import text_of
from memprof.trace import NONE, Frames, Strings
from memprof.trace.stacks import is_users

_PYTHON_CALL = _profiler._ExtraFields_PyCall
_CALLS = (_PYTHON_CALL, _profiler._ExtraFields_PyCCall)


class PythonCall:
    """A call in progress. Its frames are looked up only if something below it asks."""

    __slots__ = ("above", "children", "fields", "frame", "operator_frames")

    def __init__(self, above: "PythonCall | None", fields: Any, children: list[Any]) -> None:
        self.above, self.fields, self.children = above, fields, children
        self.frame = NONE
        self.operator_frames: dict[int, int] | None = None  # by the id() of a child


class Stacks:
    def __init__(self, strings: Strings) -> None:
        self._tree = FrameTree(strings)
        self._sources = Sources()
        self._is_users: dict[str, bool] = {}

    def of_call(self, call: PythonCall | None) -> int:
        """The frame from which `call` was made."""
        if call is not None and call.frame != NONE:
            return call.frame
        unread = []
        while call is not None and call.frame == NONE:
            unread.append(call)
            call = call.above
        frame = NONE if call is None else call.frame
        for each in reversed(unread):
            caller = each.fields.caller
            file, function = text_of(caller, "file_name"), text_of(caller, "function_name")
            frame = each.frame = self._tree.add(frame, file, caller.line_number, function)
        return frame

    def of_stack(self, stack: list[tuple[str, int, str]]) -> int:
        """The innermost of these files, lines and functions."""
        frame = NONE
        for file, line, function in stack:
            frame = self._tree.add(frame, file, line, function)
        return frame

    def of_operator(self, call: PythonCall | None, event: Any) -> int:
        frame = self.of_call(call)
        if call is None or type(call.fields) is not _PYTHON_CALL:
            return frame
        if call.operator_frames is None:
            call.operator_frames = self._symbol_frames(call)
        return call.operator_frames.get(id(event), frame)

    def _symbol_frames(self, call: PythonCall) -> dict[int, int]:
        site = call.fields.callsite
        file, function = text_of(site, "file_name"), text_of(site, "function_name")
        if file not in self._is_users:
            self._is_users[file] = is_users(file)
        if not self._is_users[file]:
            return {}
        events: list[int | str] = []
        operators = []
        for child in call.children:
            fields = child.extra_fields
            if isinstance(fields, _CALLS):
                events.append(fields.caller.line_number)
            elif isinstance(fields, _profiler._ExtraFields_TorchOp):
                events.append(text_of(child))
                operators.append(id(child))
        lines = self._sources.operator_lines(file, function, site.line_number, tuple(events))
        frames = (self._tree.add(call.frame, file, line, function) for line in lines)
        return dict(zip(operators, frames, strict=True))

    def table(self) -> Frames:
        return self._tree.table(_cell_names(self._tree.files()))


def _cell_names(files: list[str]) -> dict[str, str]:
    """Notebook cells run from temporary files, and users know them as In[3]."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return {}
    return {file: cell[1] for file in files if (cell := shell.compile.format_code_name(file))}
