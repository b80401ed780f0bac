"""What the exception that ends a script says about whether the script did its work."""

import ast
import linecache
import traceback
from collections.abc import Iterator

from memprof.recording.holders.program import is_own_file

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
_LOOPS = ast.For, ast.AsyncFor, ast.While


def failure_name(error: BaseException) -> str | None:
    """The exception's class, or the exit status. None for `sys.exit(0)`."""
    if not isinstance(error, SystemExit):
        return type(error).__name__
    if error.code is None:
        return None
    status = int(error.code) if isinstance(error.code, int) else 1
    return f"exit status {status}" if status else None


def skips_a_loop(error: BaseException) -> bool:
    """Whether it was raised inside a loop, or ahead of a loop in the user's own code.

    That tells an early `sys.exit(0)` from one that ends a short script.
    """
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        try:
            module = ast.parse("".join(linecache.getlines(file)))
        except (SyntaxError, ValueError):  # the file has changed since it was loaded
            continue
        for first, last in _loops_in(_scope_at(module, line)):
            if line <= last and (first <= line or is_own_file(file)):
                return True
    return False


def _scope_at(module: ast.Module, line: int) -> ast.AST:
    """The innermost function, class or module that holds the line."""
    scopes = [
        node
        for node in ast.walk(module)
        if isinstance(node, _SCOPES) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    return scopes[-1] if scopes else module


def _loops_in(scope: ast.AST) -> Iterator[tuple[int, int]]:
    """The first and last line of each loop, without its `else` and without inner functions."""
    pending = list(ast.iter_child_nodes(scope))
    for node in pending:
        if isinstance(node, _LOOPS):
            yield node.lineno, node.body[-1].end_lineno or node.lineno
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)
