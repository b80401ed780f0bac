"""Tells which modules, classes and frames are the user's own code."""

import os
import re
import sys
from functools import cache, lru_cache
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from memprof.readers.live.installed import MEMPROF_FOLDER, is_installed
from memprof.recording.holders import introspection
from memprof.semantics.frames import is_users

_namespace = vars(ModuleType)["__dict__"].__get__
_NO_GLOBALS: dict[Any, Any] = {}
_TOOL_MODULE = re.compile(r"(memprof|IPython|ipykernel|debugpy|_?pydev\w*|i?pdb|bdb)(\.|$)")


class Modules(NamedTuple):
    own: tuple[str, ...]
    installed: frozenset[str]
    namespaces: frozenset[int]  # the id() of each module's globals

    def is_user_class(self, kind: type) -> bool:
        """Whether the user defined this class. Code run without a module reports `builtins`."""
        name = introspection.module_of(kind)
        if name == "builtins":
            return "__module__" in introspection.members(kind) and not introspection.is_static_type(
                kind
            )
        return name.partition(".")[0] not in self.installed


def modules() -> Modules:
    return _modules(len(sys.modules), id(sys.modules.get("__main__")))


@lru_cache(maxsize=1)
def _modules(*_changes: int) -> Modules:
    spaces = {name: globals_of(name) for name in list(sys.modules) if type(name) is str}
    own = tuple(name for name, space in spaces.items() if _is_own(name, space.get("__file__")))
    packages = {name.partition(".")[0] for name in own}
    return Modules(own, frozenset(spaces.keys() - packages), frozenset(map(id, spaces.values())))


def _is_own(name: str, file: object) -> bool:
    if type(file) is not str:
        return name == "__main__"
    # torch.ops and its like are modules with a made-up, bare file name.
    return is_user_file(file) and (name == "__main__" or bool(os.path.dirname(file)))


def is_tool_module(name: str) -> bool:
    """Whether a module belongs to memprof, IPython or a debugger. No holder is named after it."""
    return bool(_TOOL_MODULE.match(name))


def is_test_runner_module(name: str) -> bool:
    """Whether a module belongs to pytest, whose objects refer to every other test."""
    return name.partition(".")[0] in ("_pytest", "pluggy")


def is_library_frame(frame: FrameType) -> bool:
    name = dict.get(frame.f_globals, "__name__")
    is_tools = type(name) is str and is_tool_module(name)
    return is_library_file(frame.f_code.co_filename) and not is_tools


def globals_of(name: str) -> dict[Any, Any]:
    module = sys.modules.get(name)
    return _namespace(module) if issubclass(type(module), ModuleType) else _NO_GLOBALS


@cache
def is_user_file(file: str) -> bool:
    return not is_installed(file) and is_users(file)


@cache
def is_library_file(file: str) -> bool:
    """Whether a file is in an installed package, other than torch and memprof."""
    return is_installed(file) and is_users(file) and not file.startswith(MEMPROF_FOLDER)


def stack(frame: FrameType | None) -> list[FrameType]:
    """Returns `frame` and its callers, outermost first."""
    found = []
    while frame:
        found.append(frame)
        frame = frame.f_back
    return found[::-1]
