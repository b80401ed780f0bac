"""Hashes the user's source files, unless a file may differ from the code that ran."""

import linecache
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from memprof.trace.source_digest import source_digest

_START_SECONDS = 1  # a launcher may write the script just as the process starts


def _process_start() -> float:
    with suppress(OSError, AttributeError, IndexError, ValueError):  # only Linux has both
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
        return time.time() - max(age, 0)
    return time.time()


_STARTED = _process_start()


def digest_of(file: str) -> str | None:
    """Returns the hash of one of the user's own files, as the profiler names it. Returns None if it
    cannot be read, or was edited after Python loaded it."""
    # The profiler has cut off the file's folder on `sys.path`.
    locations = (os.path.join(str(folder), file) for folder in (*sys.path, ""))
    path = next(filter(os.path.isfile, locations), None)
    text = "".join(linecache.getlines(file))
    try:
        if not (path and text):
            return None
        is_newer = os.path.getmtime(path) > _STARTED + _START_SECONDS
    except OSError:
        return None
    return None if is_newer and not _is_loaded_from(path, text) else source_digest(text)


def _is_loaded_from(path: str, text: str) -> bool:
    """Whether `text` compiles to the code that is running, and to its module's functions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compiled = [compile(text, path, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError, RecursionError):
        return False
    for code in compiled:
        compiled += [each for each in code.co_consts if isinstance(each, CodeType)]
    running = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    running = [each for each in running if _is_same(each.co_filename, path)]
    spaces = [vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType]
    spaces = [each for each in spaces if _is_same(each.get("__file__"), path)]
    if not running and any(each.get("__name__") == "__main__" for each in spaces):
        return False  # the script has ended, so its top level cannot be compared
    defined = [code for each in spaces for code in _functions_in(each)]
    loaded = running + [each for each in defined if _is_same(each.co_filename, path)]
    return bool(loaded) and all(each in compiled for each in loaded)


def _functions_in(namespace: dict[str, object]) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        members = vars(value).values() if issubclass(type(value), type) else [value]
        yield from (each.__code__ for each in members if type(each) is FunctionType)


def _is_same(file: object, path: str) -> bool:
    if not isinstance(file, str) or os.path.basename(file) != os.path.basename(path):
        return False
    return os.path.realpath(file) == os.path.realpath(path)
