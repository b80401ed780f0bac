"""Chooses the statement that drops a function's variables, and the line where that is safe."""

import re
from enum import Enum, auto
from typing import NamedTuple

from memprof.analyses.findings import liveness
from memprof.analyses.findings.call_stack import RunningFunction
from memprof.analyses.findings.holders import HolderPath
from memprof.analyses.findings.script_edits import Action, ScriptEdit
from memprof.trace.control_flow import ANY_NAME, ENTRY, Insertion, Scope
from memprof.trace.names import ANY_ITEM

_WRITING_METHODS = {f".{each}()" for each in ("append", "appendleft", "extend", "add", "clear")}
_FIRST_STEP = re.compile(r"\.\w+|\[[^]]*\]|")


class Method(Enum):
    DELETE = auto()
    SET_TO_NONE = auto()  # where `del` might fail, as in a loop's second iteration
    CLEAR = auto()  # for a container that is only added to from then on
    UNSET_KEYS = auto()  # for a dictionary of which only other keys are read from then on
    KEEP_FIELDS = auto()  # `del`, once the fields that are still read have variables of their own


class Drop(NamedTuple):
    """A line to add to `function`, which its source shows to be safe."""

    function: RunningFunction
    node: int  # that the line goes before
    statement: str
    fields: list[str]  # expressions that need variables of their own first
    variables: dict[str, Method | None]

    @property
    def text(self) -> str:
        assert self.function.scope
        action, line = self._position
        where = "before" if action is Action.INSERT_BEFORE else "after"
        name = self.function.scope.name
        text = f"`{self.statement}` {where} {self.function.place(line)}{f' in {name}' * bool(name)}"
        unset = [name for name, method in self.variables.items() if method is Method.SET_TO_NONE]
        own = [(e, n.first) for n in self.function.scope.nodes for e in unset if e in n.deletes]
        if own:
            variable, place = own[0][0], self.function.place(own[0][1])
            text += f" (the `del {variable}` at {place} has not run by the peak)"
        names = ", ".join(f"`{each}`" for each in self.fields)
        return f"Give {names} a variable of its own, and {text}" if self.fields else text

    @property
    def edit(self) -> ScriptEdit:
        action, line = self._position
        return ScriptEdit(action, self.function.frame, line, self.statement)

    @property
    def _position(self) -> tuple[Action, int]:
        assert self.function.scope
        node = self.function.scope.nodes[self.node]
        is_before = node.insertion is Insertion.BEFORE
        return (Action.INSERT_BEFORE, node.first) if is_before else (Action.INSERT_AFTER, node.last)


def choose(
    function: RunningFunction, variables: dict[str, list[HolderPath]], used_at: int | None
) -> Drop | None:
    """Returns the earliest safe line between the node `used_at` and the running statement that
    drops all of `variables`, or None. Each comes with its known paths to the tensors."""
    scope, partial = function.scope, None
    if scope is None or function.node is None:
        return None
    for at in liveness.insertion_points(scope, used_at, function.node, variables):
        methods = {name: _method(scope, at, name, paths) for name, paths in variables.items()}
        if None in methods.values():
            continue
        split = [name for name, method in methods.items() if method is Method.KEEP_FIELDS]
        fields = [read for name in split for read in liveness.later_reads(scope, at, name)]
        drop = Drop(function, at, _statement(methods, variables), fields, methods)
        if not fields:
            return drop
        partial = partial or drop
    return partial


def blocking_reads(
    function: RunningFunction, variable: str, paths: list[HolderPath]
) -> dict[str, int | str]:
    """Returns the reads, each with its line, for which `variable` must still lead to the tensors
    while the current statement runs."""
    scope, at = function.scope, function.node
    if scope is None or at is None or _method(scope, at, variable, paths):
        return {}
    reads = liveness.later_reads(scope, at, variable)
    blocking = {read: line for read, line in reads.items() if not _is_other_field(read, paths)}
    return {**blocking} or _captured(scope, variable)


def is_foreign_to_cell(function: RunningFunction, variable: str) -> bool:
    """Whether this is a notebook's variable that the cell and the notebook's functions never
    mention."""
    scope = function.scope
    if scope is None or not scope.is_cell or variable in scope.variables:
        return False
    return not _captured(scope, variable) and not liveness.later_reads(scope, ENTRY, variable)


def _captured(scope: Scope, variable: str) -> dict[str, int | str]:
    return {name: line for name, line in scope.captured.items() if name in (variable, ANY_NAME)}


def _method(scope: Scope, at: int, variable: str, paths: list[HolderPath]) -> Method | None:
    if _captured(scope, variable):
        return None
    if not (reads := liveness.later_reads(scope, at, variable)):
        return Method.DELETE if liveness.can_delete(scope, at, variable) else Method.SET_TO_NONE
    if not liveness.is_bound(scope, at, variable):
        return None
    if paths and all(each.target == variable and each.container_type for each in paths):
        writes = {variable + each for each in _WRITING_METHODS}
        until_cleared = liveness.later_reads(scope, at, variable, f"{variable}.clear()")
        return Method.CLEAR if until_cleared.keys() <= writes else None
    if not all(_is_other_field(each, paths) for each in reads):
        return None
    if all(step.startswith("['") for step in _first_steps(paths)):
        return Method.UNSET_KEYS
    return Method.KEEP_FIELDS if liveness.can_delete(scope, at, variable) else None


def _first_steps(paths: list[HolderPath]) -> set[str]:
    return {_FIRST_STEP.findall(each.expression.removeprefix(each.variable))[0] for each in paths}


def _is_other_field(read: str, paths: list[HolderPath]) -> bool:
    """Whether `read` is a field, key or index that none of `paths` starts with. A model output has
    its fields as items too, so both must be written the same way."""
    step = read.removeprefix(liveness.variable_of(read))
    held = _first_steps(paths)
    if not step or step.endswith("()") or not held or held & {step, "", ANY_ITEM}:
        return False
    return {_notation(each) for each in held} == {_notation(step)}


def _notation(step: str) -> tuple[bool, bool]:
    return step.startswith("."), step.startswith("['")


def _statement(methods: dict[str, Method | None], paths: dict[str, list[HolderPath]]) -> str:
    def having(*wanted: Method) -> list[str]:
        return [name for name, method in methods.items() if method in wanted]

    deleted, unset = having(Method.DELETE, Method.KEEP_FIELDS), having(Method.SET_TO_NONE)
    for name in having(Method.UNSET_KEYS):
        unset += [name + step for step in sorted(_first_steps(paths[name]))]
    parts = [f"{name}.clear()" for name in having(Method.CLEAR)]
    parts += [f"del {', '.join(deleted)}"] * bool(deleted)
    return "; ".join(parts + [" = ".join([*unset, "None"])] * bool(unset))
