"""Reads the control flow of the user's functions, modules and cells from their source."""

import ast
import linecache
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from memprof.readers.live import name_reads
from memprof.readers.live.cells import cell_source
from memprof.readers.live.name_reads import Function, reads_of, stored_names
from memprof.trace.control_flow import ENTRY, EXIT, Insertion, Node, Scope, encode_scope

_TOP_LEVEL = "<module>"
_SUPPRESSORS = ("suppress", "raises", "assertRaises")  # context managers that catch exceptions


class ControlFlowReader:
    """Reads each scope once."""

    def __init__(self) -> None:
        self._texts: dict[tuple[str, ast.AST], str | None] = {}
        self._files: dict[str, _File | None] = {}

    def text(self, file: str, function: str, line: int) -> str | None:
        """Returns the encoded scope named `function` around `line`, if its source is at hand."""
        if file not in self._files:
            cell = cell_source(file)
            self._files[file] = _parsed(cell[1] if cell else "".join(linecache.getlines(file)))
        if (parsed := self._files[file]) is None:
            return None
        if (found := parsed.scope_at(function, line)) is None:
            return None
        name, tree = found
        if (file, tree) not in self._texts:
            try:
                scope = scope_of(tree, parsed.lines, name)
                is_cell = tree is parsed.tree and cell_source(file)
                text = encode_scope(_as_cell(scope, file) if is_cell else scope)
            except RecursionError:  # as in a generated chain of a thousand `elif`s
                text = None
            self._texts[file, tree] = text
        return self._texts[file, tree]


class _File(NamedTuple):
    tree: ast.Module
    lines: list[str]
    functions: list[tuple[str, Function]]  # each with its class's name; outer ones first

    def scope_at(self, function: str, line: int) -> tuple[str, Function | ast.Module] | None:
        if function == _TOP_LEVEL:
            return "", self.tree
        for name, each in reversed(self.functions):
            if each.name == function and _first_line(each) <= line <= (each.end_lineno or 0):
                return name, each
        return None


@lru_cache(maxsize=16)
def _parsed(source: str) -> _File | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    functions, pending = [], [("", tree.body)]
    while pending:
        prefix, body = pending.pop()
        for node in name_reads.own_nodes(body):
            if isinstance(node, Function):
                functions.append((prefix + node.name, node))
                pending.append(("", node.body))
            elif isinstance(node, ast.ClassDef):
                pending.append((f"{prefix}{node.name}.", node.body))
    return _File(tree, source.split("\n"), functions) if tree.body else None


def scope_of(tree: Function | ast.Module, lines: list[str], name: str = "") -> Scope:
    """Returns the control flow of `tree`, which was parsed from `lines`."""
    builder = _Builder(lines)
    parameters = [] if isinstance(tree, ast.Module) else name_reads.parameters_of(tree)
    builder.nodes[ENTRY].binds.extend(parameters)
    builder.nodes[ENTRY].following.append(builder.block(tree.body, EXIT, _Targets()))
    captured = _add_reads_of_functions(tree, builder)
    variables = sorted(name_reads.variables_of(tree))
    return Scope(name, False, builder.nodes, variables, dict(captured), {})


def _add_reads_of_functions(tree: Function | ast.Module, builder: "_Builder") -> dict[str, int]:
    """Adds what each nested function reads to the statements that call it. Returns the names that
    may be read at any time, because a function is passed on, stored or decorated."""
    reads: dict[str, dict[str, int]] = {}
    captured, uncalled = dict(builder.later), set(builder.uncalled)
    for each in name_reads.own_nodes(tree.body):
        if isinstance(each, Function):
            free, inner = name_reads.free_names(each), reads_of(each.body)
            reads[each.name] = reads.get(each.name, {}) | free
            uncalled |= inner.uncalled
            captured |= {name: line for name, line in inner.later.items() if name in free}
            if not name_reads.runs_only_when_called(each):
                captured |= free

    def through_calls(names: Iterable[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        pending = list(names)
        while pending:
            new = {n: line for n, line in reads.get(pending.pop(), {}).items() if n not in found}
            found |= new
            pending += new
        return found

    for node in builder.nodes:
        node.reads.extend(sorted(through_calls(node.reads).keys() - {*node.reads}))
    return through_calls(sorted(uncalled | captured.keys())) | captured


def _as_cell(scope: Scope, file: str) -> Scope:
    """A cell may be run again, and shares its variables with the functions of every cell."""
    scope.nodes[EXIT].on_error.append(ENTRY)
    cells = [(*cell, each) for each in list(linecache.cache) if (cell := cell_source(each))]
    captured, bound = dict(scope.captured), dict[str, str]()
    for name, source, other in sorted(cells, key=lambda each: (len(each[0]), each[0])):
        reads, binds = _cell_summary(source)
        if other != file:
            captured |= {variable: f"{name}:{line}" for variable, line in reads.items()}
        bound |= {variable: f"{name}:{line}" for variable, line in binds.items()}
    return scope._replace(is_cell=True, captured=captured, bound_elsewhere=bound)


@lru_cache(maxsize=4096)
def _cell_summary(source: str) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the globals that a cell's functions read, and those that it assigns, with lines."""
    if (parsed := _parsed(source)) is None:
        return {}, {}
    reads, binds = reads_of(parsed.tree.body).later, dict[str, int]()
    for node in name_reads.own_nodes(parsed.tree.body):
        if isinstance(node, Function):
            reads |= name_reads.free_names(node)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            binds[node.id] = max(node.lineno, binds.get(node.id, 0))
    return reads, binds


class _Targets(NamedTuple):
    """Where `break`, `continue` and an exception lead."""

    on_break: int = EXIT
    on_continue: int = EXIT
    on_error: tuple[int, ...] = ()


class _Builder:
    """Builds each block from its end, so that a statement's successor already has a number."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self.nodes: list[Node] = []
        self.later: dict[str, int] = {}
        self.uncalled: set[str] = set()
        for _ in (ENTRY, EXIT):
            self._add([], _Targets())

    def block(self, body: Sequence[ast.stmt], following: int, targets: _Targets) -> int:
        """Returns the first node of `body`."""
        if body and not hasattr(body[-1], "body") and self._starts_line(body[0]):
            last = body[-1]
            following = self._add([following], targets)
            if not isinstance(last, ast.Return | ast.Raise | ast.Break | ast.Continue | ast.Match):
                self._set_lines(following, last.lineno, last.end_lineno, Insertion.AFTER)
        for statement in reversed(body):
            following = self._statement(statement, following, targets)
        return following

    def _statement(self, statement: ast.stmt, following: int, targets: _Targets) -> int:
        """Returns a node with no effect, through which the statement is entered."""
        start = self._add([self._effects(statement, following, targets)], targets)
        if self._starts_line(statement):
            line = _first_line(statement)
            self._set_lines(start, line, line, Insertion.BEFORE)
        return start

    def _effects(self, node: ast.stmt, following: int, targets: _Targets) -> int:
        match node:
            case ast.If(test, body, orelse):
                branches = [self.block(each, following, targets) for each in (body, orelse)]
                return self._add(branches, targets, [test])
            case ast.While() | ast.For() | ast.AsyncFor():
                return self._loop(node, following, targets)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                managers = [each.context_expr for each in items]
                catches = any(word in ast.dump(each) for each in managers for word in _SUPPRESSORS)
                inside = targets._replace(on_error=targets.on_error + (following,) * catches)
                stored = [each.optional_vars for each in items]
                first = self.block(body, following, inside)
                return self._add([first], inside, [*managers, *stored], stored)
            case ast.Try() | ast.TryStar():
                return self._try(node, following, targets)
            case ast.Match(subject, cases):
                branches = [self.block(each.body, following, targets) for each in cases]
                tests = [part for each in cases for part in (each.pattern, each.guard)]
                first = self._add([*branches, following], targets, tests, runs=False)
                return self._add([first], targets, [subject])
            case ast.Break():
                following = targets.on_break
            case ast.Continue():
                following = targets.on_continue
            case ast.Return() | ast.Raise():
                following = EXIT
        at = self._add([following], targets, [node], _assigned(node))
        if isinstance(node, ast.Delete):
            self.nodes[at].deletes.extend(n for each in node.targets for n in stored_names(each))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.nodes[at].binds.extend(map(name_reads.imported_name, node.names))
        elif isinstance(node, Function | ast.ClassDef):
            self.nodes[at].binds.append(node.name)
        return at

    def _loop(
        self, loop: ast.While | ast.For | ast.AsyncFor, following: int, targets: _Targets
    ) -> int:
        header = loop.test if isinstance(loop, ast.While) else loop.iter
        test = self._add([], targets, [header] * isinstance(loop, ast.While))
        self._set_lines(test, loop.lineno, header.end_lineno, Insertion.IMPOSSIBLE, runs=True)
        inside = targets._replace(on_break=following, on_continue=test)
        body, done = (
            self.block(loop.body, test, inside),
            self.block(loop.orelse, following, targets),
        )
        if isinstance(loop, ast.While):
            is_endless = isinstance(header, ast.Constant) and bool(header.value)
            self.nodes[test].following.extend([body] if is_endless else [body, done])
            return test
        body = self._add([body], targets, [loop.target], [loop.target], runs=False)
        self.nodes[test].following.extend([body, done])
        return self._add([test], targets, [header], runs=False)

    def _try(self, node: ast.Try | ast.TryStar, following: int, targets: _Targets) -> int:
        if node.finalbody:  # it may be on the way to any of the targets
            end = self._add([following], targets)
            self.nodes[end].on_error.extend([targets.on_break, targets.on_continue])
            following = self.block(node.finalbody, end, targets)
            targets = targets._replace(on_error=(following, *targets.on_error))
        handlers: list[int] = []
        for handler in reversed(node.handlers):
            done = self._add([following], targets)
            first = self.block(handler.body, done, targets)
            handlers.append(self._add([first], targets, [handler.type], runs=False))
            if handler.name:  # Python deletes it again, however the handler ends
                self.nodes[handlers[-1]].deletes.append(handler.name)
                self.nodes[done].deletes.append(handler.name)
        inside = targets._replace(on_error=(*handlers, *targets.on_error))
        return self.block(node.body, self.block(node.orelse, following, targets), inside)

    def _add(
        self,
        following: list[int],
        targets: _Targets,
        evaluated: Sequence[ast.AST | None] = (),
        assigned: Iterable[ast.AST | None] = (),
        runs: bool = True,
    ) -> int:
        parts, reads = [each for each in evaluated if each], reads_of(evaluated)
        self.later |= reads.later
        self.uncalled |= reads.uncalled
        node = Node(
            first=min((getattr(each, "lineno", 0) for each in parts), default=0),
            last=max((getattr(each, "end_lineno", 0) for each in parts), default=0),
            runs=runs and bool(parts),
            insertion=Insertion.IMPOSSIBLE,
            reads=sorted(reads.now),
            binds=[name for each in assigned for name in stored_names(each)],
            deletes=[],
            keywords=sorted(reads.keywords),
            following=following,
            on_error=list(targets.on_error),
        )
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _set_lines(
        self, at: int, first: int, last: int | None, insertion: Insertion, runs: bool = False
    ) -> None:
        node = self.nodes[at]
        self.nodes[at] = node._replace(
            first=first, last=last or first, insertion=insertion, runs=runs
        )

    def _starts_line(self, statement: ast.stmt) -> bool:
        line = self._lines[statement.lineno - 1].encode(errors="replace")
        is_elif = isinstance(statement, ast.If) and line.lstrip().startswith(b"elif")
        is_continued = self._lines[statement.lineno - 2].endswith("\\")
        return not (line[: statement.col_offset].strip() or is_elif or is_continued)


def _assigned(statement: ast.stmt) -> list[ast.expr]:
    match statement:
        case ast.Assign(targets):
            return targets
        case ast.AugAssign(target) | ast.AnnAssign(target, _, ast.expr()):
            return [target]
    return []


def _first_line(statement: ast.stmt) -> int:
    return min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
