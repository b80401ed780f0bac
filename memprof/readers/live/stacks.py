"""The Python stack behind each operator."""

import re
from functools import cache
from typing import Any

from torch._C import _profiler

from memprof.readers.frames import CallSite, FrameTree
from memprof.readers.live.cells import cell_file, cell_lines
from memprof.readers.live.compiled import function_as_written
from memprof.readers.live.control_flow import ControlFlowReader
from memprof.readers.live.digests import digest_of
from memprof.readers.live.installed import is_installed
from memprof.readers.live.lines import Sources
from memprof.readers.live.names import text_of
from memprof.readers.live.origins import Mark, Origins
from memprof.semantics.frames import is_users, short_path
from memprof.trace import NONE, Frames, Strings

_PYTHON_CALL = _profiler._ExtraFields_PyCall
_CALLS = (_PYTHON_CALL, _profiler._ExtraFields_PyCCall)
# The files that launch and observe a script. The group is the module's name.
_RUNNER = re.compile(
    r"memprof[/\\](?:recording[/\\](?:script[/\\]|(?=capture\.))|simulation[/\\])(\w+)\.py$"
)
_MAGIC = re.compile(r"memprof[/\\]ipython\.py$")


class PythonCall:
    """A call in progress. Its frames are looked up only if an event inside it needs them."""

    __slots__ = ("above", "children", "fields", "frame", "operator_frames")

    def __init__(self, above: "PythonCall | None", fields: Any, children: list[Any]) -> None:
        self.above, self.fields, self.children = above, fields, children
        self.frame = NONE
        self.operator_frames: dict[int, int] | None = None  # by the id() of a child


class Stacks:
    def __init__(self, strings: Strings) -> None:
        self._strings, self._tree = strings, FrameTree(strings)
        self._source_file = cache(lambda file: cell_file(file) or file)
        self._sources = Sources()
        self._is_users: dict[str, bool] = {}

    def of_call(self, call: PythonCall | None) -> int:
        """The frame from which `call` was made."""
        if call is None:
            return NONE
        if call.frame != NONE:
            return call.frame
        unread = []
        while call is not None and call.frame == NONE:
            unread.append(call)
            call = call.above
        frame = NONE if call is None else call.frame
        while unread:  # every step makes the same calls, so most are known
            found = self._tree.rows.get((frame, *_site_of(unread[-1])))
            if found is None:
                break
            frame = unread.pop().frame = found
        if unread:
            unread.reverse()
            frames = self._added(frame, list(map(_site_of, unread)))
            for each, frame in zip(unread, frames[1:], strict=True):
                each.frame = frame
        return frame

    def of_stack(self, stack: list[CallSite]) -> int:
        return self._added(NONE, stack)[-1]

    def _added(self, above: int, stack: list[CallSite]) -> list[int]:
        """Adds `stack` below the frame `above`. Returns `above`, and the frame of each site.

        The frames of memprof's code that launches and observes a script are left out.
        """
        own = [_runner_part(file) for file, _, _ in stack]
        launched = len(own) - own[::-1].index("program") if "program" in own else 0
        frames = [above] + [NONE] * launched
        for site, part in zip(stack[launched:], own[launched:], strict=True):
            frames.append(frames[-1] if part else self._tree.add(frames[-1], *site))
        return frames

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
                # In `self.norm(x + y)`, the module is looked up before the sum and called after it.
                is_lookup = type(fields) is _PYTHON_CALL and (
                    text_of(fields.callsite, "function_name") in ("__getattr__", "__getitem__")
                )
                events.append(fields.caller.line_number * (-1 if is_lookup else 1))
            elif isinstance(fields, _profiler._ExtraFields_TorchOp):
                events.append(text_of(child))
                operators.append(id(child))
        source = self._source_file(file)
        lines = self._sources.operator_lines(source, function, site.line_number, tuple(events))
        frames = (self._tree.add(call.frame, file, line, function) for line in lines)
        return dict(zip(operators, frames, strict=True))

    def origins(self, marks: list[Mark]) -> Origins:
        return Origins(marks, self._tree)

    def table(self) -> Frames:
        code = self._strings.code
        described = cache(lambda file: (code(short_path(file)), is_installed(file), is_users(file)))
        rows, control_flow, digest = [], ControlFlowReader(), cache(digest_of)
        for (parent, file, line, function), cell in zip(
            self._tree.rows, cell_lines(self._tree.rows), strict=True
        ):
            if cell:
                name, installed, has_source = code(f"In[{cell.cell}]"), False, True
            else:
                name, installed, has_source = described(file)
            line, offset = (cell.line, cell.offset) if cell else (line, 0)
            source, function = self._source_file(file), function_as_written(function)
            outline = self._sources.outline(source, function, line, offset) if has_source else None
            is_own = has_source and not installed
            flow = control_flow.text(source, function, line) if is_own else None
            texts = map(code, (outline, flow, digest(file) if is_own and not cell else None))
            rows.append((parent, name, line, code(function), installed, *texts))
        return Frames.from_rows(rows)


def _site_of(call: PythonCall) -> CallSite:
    caller = call.fields.caller
    try:
        return caller.file_name, caller.line_number, caller.function_name
    except UnicodeDecodeError:
        return text_of(caller, "file_name"), caller.line_number, text_of(caller, "function_name")


@cache
def _runner_part(file: str) -> str | None:
    if _MAGIC.search(file):
        return "program"  # `%%memprof` launches a cell as that module launches a script
    return match[1] if (match := _RUNNER.search(file)) else None
