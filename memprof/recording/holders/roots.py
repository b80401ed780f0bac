"""The variables from which a search starts. The user's own come first."""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from memprof.recording.holders import user_code
from memprof.recording.holders.naming import Path, function_name
from memprof.recording.holders.search import Search
from memprof.recording.holders.variables import variables

Root = tuple[object, Path]
_LAST_ERROR = ("last_exc", "last_value", "last_traceback")  # a notebook's, after a failed cell


def of_frame(frame: FrameType, is_users: bool = True) -> Iterator[Root]:
    function = function_name(frame.f_code)
    for name, value in variables(frame).items():
        yield value, Path.root(name, function, is_users=is_users)


def of_user(search: Search, frames: list[FrameType]) -> Iterator[Root]:
    """Yields the user's globals, then locals, so an object gets the same name in every search."""
    own = [frame for frame in frames if user_code.is_user_file(frame.f_code.co_filename)]
    spaces = [frame.f_globals for frame in own]
    spaces += map(user_code.globals_of, user_code.modules().own)
    for space in {id(each): each for each in spaces}.values():
        search.exclude(space)
        yield from _of_globals(space, is_users=True)
    for frame in own:
        yield from of_frame(frame)
    yield from ((vars(sys).get(name), Path.root(f"sys.{name}")) for name in _LAST_ERROR)


def of_called_libraries(frames: list[FrameType]) -> Iterator[Root]:
    """Yields the locals of libraries that the user's code called, but not of its launcher."""
    is_own = [user_code.is_user_file(frame.f_code.co_filename) for frame in frames]
    for frame in frames[is_own.index(True) if any(is_own) else 0 :]:
        if user_code.is_library_file(frame.f_code.co_filename):
            yield from of_frame(frame, is_users=False)


def of_threads() -> Iterator[Root]:
    running = sys._current_frames()
    del running[threading.get_ident()]  # a frame that refers to itself would keep all its callers
    for innermost in running.values():
        for frame in user_code.stack(innermost):
            file = frame.f_code.co_filename
            if user_code.is_user_file(file) or user_code.is_library_file(file):
                yield from of_frame(frame, user_code.is_user_file(file))


def of_libraries() -> Iterator[Root]:
    own = set(user_code.modules().own)
    for name in list(sys.modules):
        if type(name) is str and name not in own and not name.startswith("memprof."):
            yield from _of_globals(user_code.globals_of(name), is_users=False)


def _of_globals(space: dict[Any, Any], is_users: bool) -> Iterator[Root]:
    module = dict.get(space, "__name__")
    is_imported = type(module) is str and module != "__main__" and module in sys.modules
    prefix = f"{module.rpartition('.')[2] if is_users else module}." if is_imported else ""  # type: ignore[union-attr]
    named = [(name, value) for name, value in list(dict.items(space)) if type(name) is str]
    # A notebook's `_` and `_3` are aliases, so names with an underscore come last.
    for name, value in sorted(named, key=lambda item: item[0].startswith("_")):
        if name.isidentifier() and not (name.startswith("__") and name[2:].endswith("__")):
            yield value, Path.root(prefix + name, is_users=is_users)
