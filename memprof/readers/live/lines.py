"""Finds the source line of an operator that was written with a symbol, as `a * b` or `x[i]`.

The Python tracer records calls, and a symbol is not a call, so its operator appears directly under
the enclosing function. Matching that function's recorded calls to its source gives the line.
"""

import ast
import linecache
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from memprof.readers.live.outlines import outline
from memprof.semantics.operators import symbol_of
from memprof.trace.outlines import encode_outline

_Result = TypeVar("_Result")
_CALL = "call"
_DEFINITION_START = re.compile(r"(\s*)(@|def |async def )")
_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.USub: "neg",
    ast.Invert: "bitwise_not",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Site(NamedTuple):
    kind: str
    line: int
    loops: tuple[int, ...]  # the first lines of those around it, from the outermost


class Sources:
    """Finds each function's source once, and caches the results."""

    def __init__(self) -> None:
        self._outlines: dict[tuple[str, str, int, int], str | None] = {}
        self._lines: dict[tuple[object, ...], list[int]] = {}

    def operator_lines(
        self, file: str, function: str, line: int, events: tuple[int | str, ...]
    ) -> list[int]:
        """Returns the line of each operator in `events`.

        `events` has the line of each call and the name of each operator, in the order in which the
        function at `line` ran them. A negative line was reached, but its call has not yet been
        made.
        """
        if (key := (file, function, line, events)) not in self._lines:
            sites = _read_function(_sites, linecache.getlines(file), function, line)
            self._lines[key] = _follow(sites or [], line, events)
        return self._lines[key]

    def outline(self, file: str, function: str, line: int, offset: int = 0) -> str | None:
        """Returns the outline of the function that contains `line`. Lines are counted as if the
        file began with `offset` more."""
        source = linecache.getlines(file)  # it looks along sys.path, and knows notebook cells
        source = ["\n"] * offset + source if offset and source else source
        if not (start := _def_line_above(source, function, line)):
            return None
        if (key := (file, function, start, offset)) not in self._outlines:
            self._outlines[key] = _read_function(_outline, source, function, start)
        return self._outlines[key]


def _outline(scope: ast.AST) -> str:
    return encode_outline(outline(scope))


def _read_function(
    read: Callable[[ast.AST], _Result], source: list[str], function: str, line: int
) -> _Result | None:
    """Returns what `read` makes of the function at `line`, or None if its source does not parse."""
    own = "" if function == "<module>" else _function_at(source, line)
    found: _Result | None = _read_text(read, own, function, line)
    return _read_text(read, "".join(source), function, line) if found is None else found


@lru_cache(maxsize=512)  # each window of a run has the same functions
def _read_text(read: Callable[[ast.AST], Any], text: str, function: str, line: int) -> Any:
    try:
        tree = ast.parse(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None
    return tree and read(_scope(tree, function, line))


def _def_line_above(source: list[str], function: str, line: int) -> int:
    """Returns the line of the function's `def`, or 0 for a lambda or a comprehension."""
    if function == "<module>":
        return 1
    head = re.compile(rf"\s*(async )?def {re.escape(function)}\b")
    above = range(min(line, len(source)), 0, -1)
    return next((at for at in above if "def " in source[at - 1] and head.match(source[at - 1])), 0)


def _function_at(source: list[str], line: int) -> str:
    """Returns the source of the function at `line` alone, since parsing a whole file is slow."""
    head = _DEFINITION_START.match(source[line - 1]) if 0 < line <= len(source) else None
    if head is None:
        return ""
    outside = re.compile(rf"\s{{0,{len(head[1])}}}[^\s#)]")
    rest = range(line - 1, len(source))
    named = next((at for at in rest if source[at].lstrip().startswith(("def ", "async "))), line)
    stop = next((at for at in rest if at > named and outside.match(source[at])), len(source))
    padding = "if 1:" + "\n" * (line - 1) if head[1] else "\n" * (line - 1)
    return padding + "".join(source[line - 1 : stop])


def _scope(tree: ast.AST, function: str, line: int) -> ast.AST:
    """The innermost code named `function` around `line`."""
    found = tree
    pending = [tree]
    while pending:
        node = pending.pop()
        name = getattr(node, "name", f"<{type(node).__name__.lower()}>")
        if isinstance(node, _FUNCTIONS + _COMPREHENSIONS) and name[:4] == function[:4]:
            found = node
        pending += [child for child in ast.iter_child_nodes(node) if _may_contain(child, line)]
    return found


def _may_contain(node: ast.AST, line: int) -> bool:
    first = (getattr(node, "decorator_list", None) or [node])[0]
    return getattr(first, "lineno", 0) <= line <= getattr(node, "end_lineno", line)


def _sites(scope: ast.AST) -> list[Site]:
    """Calls and symbols in the order of evaluation: operands first."""
    found = []
    pending = [(each, tuple[int, ...]()) for each in ast.iter_child_nodes(scope)]
    while pending:
        node, loops = pending.pop()
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            continue
        if isinstance(node, ast.Call | ast.Subscript):
            found.append(Site(_CALL if isinstance(node, ast.Call) else "index", node.lineno, loops))
        elif isinstance(node, ast.BinOp | ast.UnaryOp | ast.AugAssign | ast.Compare):
            symbol = node.ops[0] if isinstance(node, ast.Compare) else node.op
            found.append(Site(_SYMBOLS.get(type(symbol), ""), node.lineno, loops))
        elif isinstance(node, ast.For | ast.While):
            loops = (*loops, node.lineno)
        pending += ((each, loops) for each in ast.iter_child_nodes(node))
    return found[::-1]


def _ahead(sites: list[Site], at: int, line: int, next_call: int) -> Iterator[int]:
    """Yields the sites from `at` on, and then from the start. A loop around both this line and the
    next call has not ended, so its sites come first."""
    own, later = (next((e.loops for e in sites if e.line == n), ()) for n in (line, next_call))
    loop = max({*own} & {*later}, default=0)
    order = range(at, len(sites)), range(at)
    yield from (i for i in chain(*order) if loop and loop in sites[i].loops)
    yield from chain(*order)


def _next_symbol(sites: list[Site], ahead: Iterable[int], kind: str) -> int | None:
    """Returns the next site of this kind. One that follows an unrecorded call on its own line is
    probably in a branch that did not run, so it is chosen only if there is no other."""
    skipped, fallback = set(), None
    for at in ahead:
        if sites[at].kind == _CALL:
            skipped.add(sites[at].line)
        elif sites[at].kind == kind:
            if sites[at].line not in skipped:
                return at
            fallback = at if fallback is None else fallback
    return fallback


def _follow(sites: list[Site], line: int, events: tuple[int | str, ...]) -> list[int]:
    lines = []
    at = next((i for i, site in enumerate(sites) if site.line >= line), 0)
    calls = [abs(each) for each in reversed(events) if isinstance(each, int)]
    for event in events:
        if isinstance(event, int):
            ahead = chain(range(at, len(sites)), range(at))  # a loop wraps around
            calls.pop()
            line = abs(event)
            if event > 0:
                at = next((i + 1 for i in ahead if sites[i][:2] == (_CALL, line)), at)
            else:
                at = next((i for i in ahead if sites[i].line == line), at)
            continue
        kind = symbol_of(event)
        match = _next_symbol(sites, _ahead(sites, at, line, calls[-1] if calls else 0), kind)
        if match is not None:
            line = sites[match].line
            at = match + (kind != "index")  # one subscript may run several operators
        lines.append(line)
    return lines
