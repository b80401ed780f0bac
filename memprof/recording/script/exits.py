"""Decides from the exception that ends a script whether the script finished its work.

A script may call `sys.exit(0)` when it is done, or halfway. The difference is in the code that the
exit skipped, so the source of each frame in the traceback is read.
"""

import ast
import builtins
import inspect
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cache
from itertools import islice
from types import BuiltinFunctionType, FunctionType, TracebackType
from typing import NamedTuple, TypeGuard

from torch import nn

from memprof.recording.holders.user_code import is_user_file

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_LOOPS = ast.For, ast.AsyncFor, ast.While
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_BRANCHES = ast.stmt, ast.ExceptHandler, ast.match_case
# For methods and libraries' functions, whose source is not read.
_TRAINING_NAMES = {"backward", "zero_grad", "fit", "train"}
_PASS_NAMES = {"forward", "generate", "predict", "evaluate", "validate", "test"}
_REPORTING_NAMES = {
    "debug", "info", "warning", "error", "exception", "log", "echo", "print", "write", "format",
    "join", "item", "items", "close", "finish", "exit", "destroy_process_group",
}  # fmt: skip
_UNKNOWN = object()


class Progress(NamedTuple):
    """How far the script had come."""

    has_all_steps: bool  # the requested steps ran, perhaps as passes without training
    has_all_updates: bool  # the optimizer stepped that many times
    has_trained: bool  # any backward pass or update


class _Workload(IntEnum):
    """The heaviest work that a piece of code seems to do."""

    NOTHING = 0
    UNKNOWN = 1  # a call into a library
    PASS = 2  # a call of what may be a model, or a loop of unknown calls
    TRAINING = 3


def failure_name(error: BaseException) -> str | None:
    """Returns the exception's class name or the exit status, or None for `sys.exit(0)`."""
    if not isinstance(error, SystemExit):
        return type(error).__name__
    if error.code is None:
        return None
    status = int(error.code) if isinstance(error.code, int) else 1
    return f"exit status {status}" if status else None


def skipped_work(error: BaseException, progress: Progress) -> str | None:
    """Returns the file and line of work that an exit kept from running, or None if there is none.

    Leaving a loop is an ordinary end once the steps have run, unless it is a training loop that
    never trained. Code after the exit counts if it may use torch. After enough updates it must
    look like a pass, so that a script may skip saving its results.
    """
    threshold = _Workload.PASS if progress.has_all_updates else _Workload.UNKNOWN
    for entry in _entries(error):
        frame, file = entry.tb_frame, entry.tb_frame.f_code.co_filename
        path, is_own = _path_in_scope(entry), is_user_file(file)
        loops = [node for node, child in path if _is_loop_iteration(node, child)]
        lines = [] if progress.has_all_steps else [loop.lineno for loop in loops]
        if is_own:
            estimator = _WorkloadEstimator({**frame.f_globals, **frame.f_locals})
            if not progress.has_trained:
                lines += estimator.lines_with(_Workload.TRAINING, loops)
            lines += estimator.lines_with(threshold, _code_after(path))
        elif frame.f_code.co_name in _TRAINING_NAMES and not progress.has_trained:
            lines.append(entry.tb_lineno)
        if lines:
            return f"{os.path.basename(file)}:{lines[0]}"
    return None


def _entries(error: BaseException | None) -> Iterator[TracebackType]:
    """Yields the traceback's entries, and those of exceptions that led to it, as click's `Exit`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        entry = error.__traceback__
        while entry:
            yield entry
            entry = entry.tb_next
        error = error.__context__


@cache
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed since it was loaded
        return ast.Module([], [])


def _path_in_scope(entry: TracebackType) -> list[tuple[ast.AST, ast.AST]]:
    """Returns (parent, child) pairs from the running instruction out to the frame's scope."""
    code = entry.tb_frame.f_code
    first, last, start, end = next(islice(code.co_positions(), entry.tb_lasti // 2, None))
    # Python can be told to keep no columns. Then any node on the line will do.
    span = (
        (first or entry.tb_lineno, sys.maxsize if start is None else start),
        (last or entry.tb_lineno, end or 0),
    )
    node: ast.AST = _parsed(code.co_filename)
    parents = {child: each for each in ast.walk(node) for child in ast.iter_child_nodes(each)}
    around = [each for each in parents if _contains(each, *span)]
    node = around[-1] if around else node
    path = []
    while (parent := parents.get(node)) is not None:
        path.append((parent, node))
        if isinstance(parent, ast.Lambda) or (
            isinstance(parent, _DEFINITIONS) and node in parent.body
        ):
            break
        node = parent
    return path


def _contains(node: ast.AST, start: tuple[int, int], end: tuple[int, int]) -> bool:
    if not isinstance(node, ast.stmt | ast.expr):
        return False
    own_end = node.end_lineno or 0, node.end_col_offset or 0
    return (node.lineno, node.col_offset) <= start and end <= own_end


def _is_loop_iteration(node: ast.AST, child: ast.AST) -> TypeGuard[ast.stmt | ast.expr]:
    if isinstance(node, _LOOPS):
        return child not in node.orelse
    return isinstance(node, _COMPREHENSIONS)


def _code_after(path: list[tuple[ast.AST, ast.AST]]) -> Iterator[ast.AST]:
    """Yields what would have run next in this frame, after the loops in progress had ended."""
    loops = [at for at, (node, child) in enumerate(path) if _is_loop_iteration(node, child)]
    for node, child in path[max(loops, default=0) :]:
        if isinstance(child, ast.Return):
            return
        if isinstance(node, ast.Call):  # which was waiting for its function or its arguments
            yield ast.copy_location(ast.Call(node.func, [], []), node)
        children = list(ast.iter_child_nodes(node))
        if isinstance(child, _BRANCHES):  # the node's other branches were not taken
            blocks = (value for _, value in ast.iter_fields(node) if isinstance(value, list))
            children = next(block for block in blocks if child in block)
            if not isinstance(child, ast.stmt):
                continue
            if isinstance(node, ast.Try) and children is node.body:
                children = children + node.orelse
            elif isinstance(node, _LOOPS) and children is node.body:
                children = [child, *node.orelse]
        elif isinstance(node, ast.IfExp) and child is not node.test:
            continue
        for later in children[children.index(child) + 1 :]:
            yield later
            if isinstance(later, ast.Return | ast.Raise):
                return


class _WorkloadEstimator:
    """Estimates the workload of source code from the current values of its names.

    It follows calls into the user's own functions, and runs none of the script's code.
    """

    def __init__(
        self, names: Mapping[str, object], followed: dict[FunctionType, _Workload] | None = None
    ) -> None:
        self._names, self._followed = names, {} if followed is None else followed

    def lines_with(self, threshold: _Workload, nodes: Iterable[ast.AST]) -> list[int]:
        located = (each for each in nodes if isinstance(each, ast.stmt | ast.expr))
        return [each.lineno for each in located if self._workload_of(each) >= threshold]

    def _workload_of(self, node: ast.AST) -> _Workload:
        if isinstance(node, _DEFINITIONS):
            return _Workload.NOTHING
        workload = max(
            map(self._workload_of, ast.iter_child_nodes(node)), default=_Workload.NOTHING
        )
        if isinstance(node, (*_LOOPS, *_COMPREHENSIONS)):
            return max(workload, _Workload.PASS) if workload else _Workload.NOTHING
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            return max(workload, _Workload.UNKNOWN)
        if isinstance(node, ast.Call):
            return max(workload, self._workload_of_call(node.func))
        # A function need not be called here: it may be handed to a thread or a launcher.
        return max(
            workload, self._workload_of_user_function(self._value(node)) or _Workload.NOTHING
        )

    def _workload_of_call(self, callee: ast.expr) -> _Workload:
        value = self._value(callee)
        if (workload := self._workload_of_user_function(value)) is not None:
            return workload
        if _is_stdlib(value):
            return _Workload.NOTHING
        name = getattr(callee, "attr", None) or getattr(callee, "id", None)
        if name in _TRAINING_NAMES:
            return _Workload.TRAINING
        is_variable = value is _UNKNOWN and isinstance(callee, ast.Name)
        if name in _PASS_NAMES or is_variable or issubclass(type(value), nn.Module):
            return _Workload.PASS
        return _Workload.NOTHING if name in _REPORTING_NAMES else _Workload.UNKNOWN

    def _workload_of_user_function(self, value: object) -> _Workload | None:
        """Returns None unless `value` is a user's function whose source can be read."""
        value = inspect.getattr_static(value, "__wrapped__", value)  # as by `torch.no_grad()`
        if type(value) is not FunctionType or not is_user_file(value.__code__.co_filename):
            return None
        if value not in self._followed:
            if (definition := _definition_of(value)) is None:
                return None
            self._followed[value] = _Workload.NOTHING  # in case it calls itself
            code = value.__code__
            own_names = dict.fromkeys(
                (*code.co_varnames, *code.co_cellvars, *code.co_freevars), _UNKNOWN
            )
            estimator = _WorkloadEstimator(value.__globals__ | own_names, self._followed)
            self._followed[value] = max(map(estimator._workload_of, definition.body))
        return self._followed[value]

    def _value(self, node: ast.AST) -> object:
        if isinstance(node, ast.Name):
            return self._names.get(node.id, vars(builtins).get(node.id, _UNKNOWN))
        if isinstance(node, ast.Attribute) and (owner := self._value(node.value)) is not _UNKNOWN:
            return inspect.getattr_static(owner, node.attr, _UNKNOWN)
        return _UNKNOWN


def _definition_of(function: FunctionType) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    code = function.__code__
    for node in ast.walk(_parsed(code.co_filename)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first = node.decorator_list[0] if node.decorator_list else node
            if (node.name, first.lineno) == (code.co_name, code.co_firstlineno):
                return node
    return None


def _is_stdlib(value: object) -> bool:
    """Whether `value` is a function or a class of the standard library."""
    if type(value) in (FunctionType, BuiltinFunctionType) or issubclass(type(value), type):
        module = value.__module__
    else:  # a method that is written in C
        owner = getattr(value, "__objclass__", None) if type(value) is type(str.join) else None
        module = owner.__module__ if owner else ""
    return str(module).partition(".")[0] in sys.stdlib_module_names
