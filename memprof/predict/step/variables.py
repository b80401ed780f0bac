"""Estimates when the program dropped its references to a tensor that autograd still held.

No event shows that. But each operator has a stack, and each function has an outline of the names
that its statements bind, so local variables can be followed from one operator to the next.

No operator shows whether a statement such as `if wanted: states.append(x)` ran. It is taken to have
run only where later code is seen to depend on it.
"""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from memprof.graph.matching import is_in
from memprof.graph.run_index import RunIndex
from memprof.semantics.trace_patterns import MODULE_CODE
from memprof.trace import BEFORE, NEVER, NONE, Ints
from memprof.trace.columns import scatter_max, scatter_min
from memprof.trace.outlines import (
    COMPUTED,
    FIRST_COMPUTED,
    Effect,
    Statement,
    parse_outline,
)


class Item(NamedTuple):
    rows: frozenset[int]
    name: str = ""  # the field's name, if it has one
    maybe: frozenset[int] = frozenset()  # what it also has, if a conditional collection ran


Value = list[Item]  # a tuple or an instance of a class has several items
_Location = tuple[int, int, int]  # a frame's outline, its line, and its depth in module calls


@dataclass
class _ActiveCall:
    """One function call on the stack."""

    outline: int
    statements: list[Statement]
    collections: frozenset[int]  # the first lines of the conditional collections
    module_call: int
    line: int = 0
    callee: int = NONE  # the module call that the current statement is making
    result: Value = field(default_factory=list)  # of the last operator or call in that statement
    made: list[int] = field(default_factory=list)  # the rows that the statement created
    variables: dict[str, Value] = field(default_factory=dict)
    maybe_in: dict[str, set[int]] = field(default_factory=dict)  # by the container's name

    def read(self, source: str) -> Value:
        """Returns the value of a variable, or of one field or item. If that part is unknown,
        returns the whole value."""
        name, _, part = source.partition(".")
        value = self.variables.get(name, [])
        if part.isdigit() and (filled := [each for each in value if each.rows or not each.name]):
            return filled[int(part) : int(part) + 1] if len(value) > 1 else value
        if part and any(each.name for each in value):
            return [Item(each.rows) for each in value if each.name == part]
        return value

    def proved_by_index(self, source: str) -> frozenset[int]:
        """Returns the rows of the conditional collection that `source` indexes. A model output of
        transformers has no item for a field that is None, so that collection must have run."""
        name, _, part = source.partition(".")
        value = self.variables.get(name, [])
        if part.isdigit() and sum(bool(each.rows) for each in value) <= int(part) < len(value):
            return value[int(part)].maybe
        return frozenset()

    def statement_at(self, line: int) -> Statement | None:
        at = bisect_right(self.statements, line, key=lambda each: each.first) - 1
        return self.statements[at] if at >= 0 and self.statements[at].last >= line else None


class VariableTracker:
    """`until` has for each row the time when the last variable that was seen to hold it dropped it.
    Without `include_containers`, appending to a container does not count as holding."""

    def __init__(self, run: RunIndex, last_reader: Ints, include_containers: bool = True) -> None:
        self._run, trace, self._counts_containers = run, run.trace, include_containers
        self._last_reader = last_reader.tolist()
        self._until = [BEFORE] * len(last_reader)
        self.maybe_collected: set[int] = set()
        self._stack: list[_ActiveCall] = []
        self._op, self._now = NONE, BEFORE
        locations, chains = self._locations(), self._chains()
        ops = np.flatnonzero(run.phases.forward_or_other() & (trace.ops.frame >= 0))
        results, end = self._results(), trace.ops.end.tolist()
        columns = (each.tolist() for each in (ops, trace.ops.frame[ops], trace.ops.call[ops]))
        for op, frame, call in zip(*columns, strict=True):
            self._move_to(locations[frame], chains[call])
            if self._stack:
                self._stack[-1].result = [Item(results[op])]
                self._stack[-1].made += results[op]
            self._op, self._now = op, max(end[op] + 1, self._now)
        self._now = NEVER
        self._move_to((), ())
        self.until: Ints = np.array(self._until, np.int64)

    def _locations(self) -> list[tuple[_Location, ...]]:
        """Returns for each frame the locations in its stack that have an outline."""
        frames, found, entered = self._run.trace.frames, list[tuple[_Location, ...]](), list[int]()
        enters = is_in(self._run.trace, MODULE_CODE).tolist()
        columns = (each.tolist() for each in (frames.parent, frames.outline, frames.line))
        for parent, outline, line, is_module in zip(*columns, enters, strict=True):
            above, depth = (found[parent], entered[parent]) if parent >= 0 else ((), 0)
            found.append((*above, (outline, line, depth)) if outline >= 0 else above)
            entered.append(depth + is_module)
        return found

    def _chains(self) -> list[tuple[int, ...]]:
        """Returns for each module call NONE and then the calls from the outermost down to it. An
        extra last entry is for operators outside all modules."""
        found: list[tuple[int, ...]] = []
        for call, parent in enumerate(self._run.trace.calls.parent.tolist()):
            found.append((*(found[parent] if parent >= 0 else (NONE,)), call))
        return [*found, (NONE,)]

    def _results(self) -> list[frozenset[int]]:
        """Returns for each operator the rows that it returned: its new tensors, or else the operand
        that it wrote or viewed."""
        run, trace = self._run, self._run.trace
        count, maker = len(trace.ops), trace.allocations.op
        first = scatter_min(trace.uses.op, np.arange(len(trace.uses)), count)
        found = [[each] for each in np.append(trace.uses.allocation, NONE)[first].tolist()]
        persistent = np.flatnonzero((maker >= 0) & ~run.lifetimes.is_scratch)
        is_read = np.array(self._last_reader)[persistent] > maker[persistent]
        has_read = scatter_max(maker[persistent], is_read, count, 0)[maker[persistent]] > 0
        is_last = scatter_max(maker[persistent], persistent, count)[maker[persistent]] == persistent
        given = persistent[np.where(has_read, is_read, is_last)]
        for op in np.unique(maker[given]).tolist():
            found[op] = []
        for row, op in zip(given.tolist(), maker[given].tolist(), strict=True):
            found[op].append(row)
        return [frozenset(each) - {NONE} for each in found]

    def _move_to(self, locations: tuple[_Location, ...], callers: tuple[int, ...]) -> None:
        """Returns from the functions that the next operator is not in, and enters those that it is
        in."""
        stack, kept = self._stack, 0
        calls = (*callers, *[NONE] * (1 + (locations[-1][2] if locations else 0)))
        same_statement = True
        for active, (outline, line, depth) in zip(stack, locations, strict=False):
            if not same_statement or (active.outline, active.module_call) != (
                outline,
                calls[depth],
            ):
                break
            kept += 1
            if line != active.line or calls[depth + 1] != active.callee:
                own = active.statement_at(active.line)
                same_statement = (
                    own is not None and own is active.statement_at(line) and not own.repeats
                )
        while len(stack) > kept:
            self._return()
        if not same_statement:
            self._finish(stack[-1], locations[kept - 1][1])
        for outline, line, depth in locations[kept:]:
            statements, collections = _parse(self._run.strings.texts[outline])
            stack.append(_ActiveCall(outline, statements, collections, calls[depth], line))
        for active, (_, line, depth) in zip(stack, locations, strict=True):
            active.line, active.callee = line, calls[depth + 1]

    def _finish(self, active: _ActiveCall, following: int) -> Value | None:
        """Ends the current statement, and executes the operator-free statements before the line
        `following`. Returns the value of a `return` among them, or None."""
        line, own = active.line, active.statement_at(active.line)
        returned = self._execute(active, own) if own else None
        active.result, active.made = [], []
        for each in (
            _statements_between(active.statements, line, following, own) if returned is None else ()
        ):
            computes = any({COMPUTED, FIRST_COMPUTED} & {*names} for names in each.values)
            if each.first in active.collections:
                self._maybe_collect(active, each)
            elif not computes or each.effect is Effect.RETURNS:
                returned = self._execute(active, each)
            if returned is not None:
                break
        return returned

    def _maybe_collect(self, active: _ActiveCall, statement: Statement) -> None:
        rows = _rows_in(self._value(active, statement))
        self.maybe_collected |= rows
        for name in statement.targets[0] * self._counts_containers:
            active.maybe_in.setdefault(name, set()).update(rows)

    def _fill_containers_read_later(self, active: _ActiveCall) -> None:
        """Called when a function returns. If an operator reads a row after all variables dropped
        it, the conditional collection of that row must have run."""
        for name, rows in active.maybe_in.items():
            held = _rows_in(chain.from_iterable(active.variables.values()))
            dropped = list(rows.difference(held))
            read_at = self._run.trace.ops.start[[self._last_reader[row] for row in dropped]]
            if (read_at >= [self._until[row] for row in dropped]).any():
                old = active.variables.get(name, [])
                active.variables[name] = [Item(_rows_in(old) | rows)]
                self.maybe_collected -= rows

    def _execute(self, active: _ActiveCall, statement: Statement) -> Value | None:
        if statement.effect is Effect.RETURNS:
            self._fill_containers_read_later(active)
        for source in chain.from_iterable(statement.values):
            if rows := active.proved_by_index(source):
                active.variables[source] = [Item(rows)]  # until this function returns
                self.maybe_collected -= rows
        value = self._value(active, statement)
        if statement.effect is Effect.RETURNS:
            return value
        targets, whole = statement.targets, [Item(_rows_in(value))]
        for at, names in enumerate(targets):
            own = (
                value if len(targets) == 1 else [value[at]] if len(value) == len(targets) else whole
            )
            for name in names:
                old = active.variables.get(name, [])
                if statement.effect is Effect.ADDS:
                    old += whole * self._counts_containers
                    active.variables[name] = old
                else:
                    self._release(old)
                    active.variables[name] = own
        return None

    def _value(self, active: _ActiveCall, statement: Statement) -> Value:
        items, known = (
            statement.values,
            {COMPUTED: active.result, FIRST_COMPUTED: active.result[:1]},
        )
        if len(items) == 1 and len(items[0]) == 1 and not statement.fields:
            return list(known.get(items[0][0]) or active.read(items[0][0]))
        # If a statement computes several values, `result` has only the last. Any other that is read
        # later is part of the value too.
        awaited = frozenset(row for row in active.made if self._last_reader[row] > self._op)
        known[COMPUTED] = [*active.result, Item(awaited)]
        sources = (
            (part for n in names for part in known.get(n) or active.read(n)) for names in items
        )
        fields = statement.fields or [""] * len(items)
        maybe = (
            frozenset[int]().union(*(active.maybe_in.get(n, ()) for n in names if statement.fields))
            for names in items
        )
        return list(map(Item, map(_rows_in, sources), fields, maybe))

    def _return(self) -> None:
        active = self._stack.pop()
        made, result = active.made, active.result
        returned = self._finish(active, NEVER)
        for value in active.variables.values():
            self._release(value)
        if self._stack:
            self._stack[-1].result = returned if returned and _rows_in(returned) else result
            self._stack[-1].made += _rows_in(returned) if returned else made

    def _release(self, value: Value) -> None:
        for item in value:
            for row in item.rows:
                self._until[row] = self._now


@lru_cache(maxsize=1024)
def _parse(outline: str) -> tuple[list[Statement], frozenset[int]]:
    """Returns a function's statements, and the first lines of its conditional collections. Those
    are alone in a branch and add to a container. Each is moved to the branch around its own."""
    statements, lines = list(parse_outline(outline)), set()
    branches = {each.branch for each in statements}
    for at, each in enumerate(statements):
        if each.branch != (each.first, each.last) or not each.targets or not each.values:
            continue
        if each.effect is Effect.ADDS or {*each.targets[0]} & {*each.values[0]}:
            around = (e for e in branches - {each.branch} if e[0] <= each.first <= e[1])
            innermost = min(around, key=lambda e: e[1] - e[0], default=each.branch)
            statements[at] = each._replace(branch=innermost)
            lines.add(each.first)
    return statements, frozenset(lines)


def _rows_in(value: Iterable[Item]) -> frozenset[int]:
    return frozenset[int]().union(*(each.rows for each in value))


def _statements_between(
    statements: list[Statement], line: int, following: int, ended: Statement | None
) -> list[Statement]:
    """Returns the statements that must have run between two lines. A jump backward is a loop's next
    iteration: the rest of its body runs, and then the start."""

    def is_in(each: Statement, *lines: int) -> list[bool]:
        return [each.branch[0] <= at <= each.branch[1] for at in lines]

    if following < line or (ended and following <= ended.last):
        body = [each for each in statements if all(is_in(each, line, following))]
        body = [each for each in body if each.branch[0] > 0 and each.effect is not Effect.RETURNS]
        return [e for e in body if e.first > line] + [e for e in body if e.last < following]
    onward = (each for each in statements if line < each.first and each.last < following)
    return [each for each in onward if any(is_in(each, line, following))]
