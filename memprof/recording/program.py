"""Running a script or a module as `__main__`, the way that Python would."""

import ast
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

from memprof.errors import InputError

_SET_UP = {"os", "sys", "warnings", "logging", "pathlib", "Path", "str", "__file__", "__name__"}
_INTERRUPTED = 130


class Program:
    def __init__(self, target: str, arguments: list[str], is_module: bool) -> None:
        self._spec = _find(target) if is_module else None
        self._file = str(self._spec.origin) if self._spec else os.path.abspath(target)
        self._argv = [self._file if is_module else target, *arguments]
        try:
            with open(self._file, "rb") as source:
                self._source = source.read()
        except OSError as error:
            raise InputError(
                f"{target}: cannot be run ({error.strerror}). Check the path."
            ) from error

    def run(
        self, after_imports: Callable[[], None], at_end: Callable[[BaseException | None], None]
    ) -> int:
        """Gives the exit status. `at_end` gets any error, while its tensors are still alive.

        The imports at the top run first, since tracing them would record millions of calls.
        """
        main = ModuleType("__main__")
        main.__file__, main.__spec__ = self._file, self._spec
        main.__package__ = self._spec.parent if self._spec else None
        sys.modules["__main__"], sys.argv = main, self._argv
        if self._spec is None:
            sys.path[:1] = [os.path.dirname(os.path.realpath(self._file))]
        try:
            imports, rest = self._compile()
            exec(imports, vars(main))
            after_imports()
            exec(rest, vars(main))
        except SystemExit as stop:
            at_end(None)
            if not isinstance(stop.code, int | None):
                print(stop.code, file=sys.stderr)
            return (stop.code or 0) if isinstance(stop.code, int | None) else 1
        except BaseException as error:
            at_end(error)
            own = error.__traceback__
            while own and own.tb_frame.f_code.co_filename != self._file:
                own = own.tb_next
            traceback.print_exception(type(error), error, own)
            return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        at_end(None)
        return 0

    def _compile(self) -> tuple[CodeType, CodeType]:
        body = ast.parse(self._source, self._file).body
        cut = 0
        for index, statement in enumerate(body):
            nodes = list(ast.walk(statement))
            names = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
            if names - _SET_UP - {"ImportError"}:
                break
            cut = index + 1
        futures = [s for s in body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
        first, second = (
            compile(ast.Module(part, []), self._file, "exec", dont_inherit=True)
            for part in (body[:cut], [*futures, *body[cut:]])
        )
        return first, second


def _find(name: str) -> ModuleSpec:
    sys.path[:1] = [os.getcwd()]
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except (ImportError, ValueError):
        spec = None
    if spec is None or not str(spec.origin).endswith(".py"):
        raise InputError(f"There is no Python module {name!r} to run. Check the name.")
    return spec
