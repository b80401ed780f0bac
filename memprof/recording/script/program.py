"""Runs a script or a module as `__main__`, the way that Python would."""

import builtins
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType, TracebackType

from memprof.errors import InputError

# Python uses the globals of its first `__main__` at the end, and holds no reference to them.
_previous_mains: list[ModuleType] = []


# Not a function, whose frame would show in the traceback of a syntax error.
_compile = partial(compile, mode="exec", dont_inherit=True)


class Program:
    def __init__(self, target: str, arguments: list[str], is_module: bool) -> None:
        self._target, self._arguments = target, arguments
        self._is_interrupted = False
        self._source = None if is_module else _read(target)
        self._file = os.path.join(os.getcwd(), target)
        folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
        if not sys.flags.safe_path:
            sys.path[0] = folder
        if is_module:
            check_program(target, is_module)

    def run(
        self,
        at_end: Callable[[BaseException | None], None],
        compile_source: Callable[[bytes, str], CodeType] = _compile,
    ) -> None:
        """Runs the script, and calls `at_end` with its exception or None.

        The exception's tensors are still alive at that call. The exception is then raised again, so
        that the excepthook, the exit status and the shutdown are Python's own.
        """
        _previous_mains.append(sys.modules["__main__"])
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        is_compiling = False
        try:
            if self._source is None:
                sys.argv = ["-m", *self._arguments]
                runpy._run_module_as_main(self._target)  # type: ignore[attr-defined]
            else:
                sys.argv = [self._target, *self._arguments]
                loader = SourceFileLoader("__main__", self._file)
                vars(main).update(__file__=self._file, __cached__=None, __loader__=loader)
                is_compiling = True
                code = compile_source(self._source, self._file)
                is_compiling = False
                exec(code, vars(main))
        except BaseException as error:
            self._is_interrupted = type(error) is KeyboardInterrupt
            at_end(error)
            if not isinstance(error, SystemExit):
                own = error.__traceback__ and error.__traceback__.tb_next
                _trim_reported_traceback(None if is_compiling else own)
            raise
        at_end(None)

    def restore_exit(self) -> None:
        """Makes an interrupted script end with SIGINT, as Python would.

        Python forgets the interrupt once it has executed any source string, as some imports do.
        """
        if self._is_interrupted:
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")


def _trim_reported_traceback(own: TracebackType | None) -> None:
    """Makes `sys.excepthook` receive only the script's frames, without memprof's."""
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook, sys.last_traceback = hook, own
        hook(kind, error.with_traceback(own), own)

    sys.excepthook = report


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as source:
            return source.read()
    except OSError as error:
        raise InputError(f"{path}: cannot be run ({error.strerror}). Check the path.") from error


def check_program(target: str, is_module: bool) -> None:
    """Raises InputError if there is no such script or module.

    Only a module's top-level package is checked, since looking inside a package would import it.
    """
    if not is_module:
        _read(target)
        return
    package = target.partition(".")[0]
    if not (package and (find_spec(package) or PathFinder.find_spec(package, [os.getcwd()]))):
        raise InputError(f"There is no Python module {target!r} to run. Check the name.")
