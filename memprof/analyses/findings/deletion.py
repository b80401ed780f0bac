"""How to free memory that is past its last use, in the script's own names.

A statement is prescribed only if the source shows that nothing reads what it drops, and if it
covers every reference. Otherwise the fix describes what keeps the memory, and why.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from memprof.analyses.findings import liveness, variable_drops
from memprof.analyses.findings.call_stack import CallStack, RunningFunction
from memprof.analyses.findings.context import FindingContext, Release
from memprof.analyses.findings.holders import HolderPath, holder_keys
from memprof.analyses.findings.references import NOTEBOOK_KINDS, References
from memprof.analyses.findings.script_edits import ScriptEdit
from memprof.analyses.findings.variable_drops import Drop
from memprof.text import listed
from memprof.trace import NONE, Category, Ints, pick
from memprof.trace.control_flow import ENTRY
from memprof.trace.names import ANY_ITEM
from memprof.trace.referrers import Referrer, ReferrerKind

_COLLECT = "import gc; gc.collect()"

_IN_LIBRARY = "A library's"  # one is named, since each of its frames may have the same object


class Fix(NamedTuple):
    text: str
    release: Release | None  # None if the source shows that the memory is read later
    is_safe: bool = False  # whether the source shows that
    edits: tuple[ScriptEdit, ...] = ()


def freeing_statement(holder: HolderPath) -> str | None:
    """Returns the statement that empties `holder`, or that drops it if it cannot be emptied.

    That is `history.clear()` for a list, `del grads` for a tuple, `model.cache = None` for an
    attribute, and IPython's own way for `Out[4]` and the last traceback. Returns None if no
    statement reaches the holder, or if the file does not record its type. Whether the statement is
    safe at a given line is not checked.
    """
    kinds = {each.variable: each.kind for each in holder.referrers.variables}
    if kinds.get(holder.variable) in NOTEBOOK_KINDS:
        return as_cell(notebook_statements(list(holder.referrers.variables)))
    if holder.is_cache:
        return holder.detail
    is_hidden = " in the closure of " in holder.name or " of an unnamed " in holder.name
    if not holder.target or is_hidden or kinds.get(holder.variable) is ReferrerKind.LIBRARY:
        return None
    if holder.container_type:
        return f"{holder.target}.clear()"
    if holder.target != holder.variable:
        return f"{holder.target} = None"
    return None if kinds.get(holder.variable) is None else f"del {holder.variable}"


def fix_for(stack: CallStack, rows: Ints, alike: Ints, references: References) -> Fix:
    """Returns the fix that frees `rows` before the statement that `stack` is in. Its release covers
    `alike`, the same allocations in every step."""
    context = stack.context
    last_op = int(context.last_op[rows].max())
    plan = _Plan(stack, last_op)
    is_state = context.labelled(Category.PARAMETER, Category.BUFFER, Category.OPTIMIZER_STATE)
    for each, paths in sorted(references.paths.items(), key=lambda item: not item[1]):
        if each.kind not in NOTEBOOK_KINDS:
            plan.add(each, paths, each in references.uncertain, bool(is_state[rows].any()))
    if plan.unproven and _has_needed_sibling(stack, rows):
        plan.obstacles.append("Other items of that container are read later.")
    drops = plan.drops()
    in_notebook = notebook_statements(references.of_kind(*NOTEBOOK_KINDS))
    if plan.obstacles:
        text = f"{' '.join(dict.fromkeys(plan.obstacles))} {_remedy(context, rows)}"
        if in_notebook:
            text += f" IPython keeps it too, so then also run `{as_cell(in_notebook)}`."
        return Fix(text, None)
    end = np.maximum.reduce(
        [end_of_last_use(context, alike), *(_time_of(each, last_op, alike) for each in drops)]
    )
    if plan.unknown or not references.paths:
        names = listed([each.name for each in references.paths] or ["the variable"], "or")
        text = (
            f"If no later line reads {names}, drop what refers to that memory{plan.after_last_use}."
        )
        also = f" Also run `{as_cell(in_notebook)}`." if in_notebook else ""
        return Fix(text + also, Release(alike, end))
    text = plan.sentences(drops, in_notebook, references.has_cycle)
    is_edit = not (plan.unproven or plan.foreign or in_notebook or references.has_cycle)
    is_edit &= not any(each.fields or each.function.is_cell for each in drops)
    edits = tuple(each.edit for each in drops) if is_edit else ()
    return Fix(text, Release(alike, end), not plan.unproven, edits)


def _has_needed_sibling(stack: CallStack, rows: Ints) -> bool:
    """Whether the container of `rows` also holds a tensor that an operator reads later."""
    own = stack.context.rows
    key = holder_keys(stack.context, own.hold)
    is_sibling = np.isin(key, key[rows]) & (key >= 0) & (own.start <= stack.time)
    return bool((is_sibling & (own.last_use > stack.time)).any())


def end_of_last_use(context: FindingContext, rows: Ints) -> Ints:
    """Returns the earliest time at which each row could be freed. A module's argument lives until
    that module returns."""
    calls, start = context.trace.calls, context.rows.start[rows]
    end = context.last_needed_at[rows] + 1
    last_user = context.rows.last_user[rows]
    is_forward = pick(context.run.autograd.node, last_user) < 0
    call = np.where(is_forward, pick(context.trace.ops.call, last_user), NONE)
    while (is_argument := (call >= 0) & (pick(calls.start, call) > start)).any():
        end = np.where(is_argument, np.maximum(end, pick(calls.end, call)), end)
        call = np.where(is_argument, pick(calls.parent, call), NONE)
    return end


class _Plan:
    """Sorts the variables that refer to some memory by what can be done about each."""

    def __init__(self, stack: CallStack, last_op: int) -> None:
        self._stack, self._last_op = stack, last_op
        self._droppable: defaultdict[RunningFunction, dict[str, list[HolderPath]]] = defaultdict(
            dict
        )
        self.foreign: list[str] = []  # a notebook's variables that this cell never mentions
        self.unproven: dict[str, str] = {}  # attributes and caches, each with its statement
        self.unknown: list[Referrer] = []  # variables whose source was not recorded
        self.obstacles: list[str] = []  # sentences

    def add(
        self, each: Referrer, paths: list[HolderPath], is_uncertain: bool, is_state: bool
    ) -> None:
        function = self._stack.function_of(each)
        has_source = function is not None and function.node is not None
        reads = variable_drops.blocking_reads(function, each.variable, paths) if function else {}
        is_variable = each.kind not in (ReferrerKind.LIBRARY, ReferrerKind.DEFINITION)
        if not paths and self.unproven:  # a second name for the object that has the attribute
            return
        if function and has_source and is_variable and not reads:
            if variable_drops.is_foreign_to_cell(function, each.variable):
                self.foreign.append(each.variable)
            else:
                self._droppable[function][each.variable] = paths
        elif is_uncertain:
            return
        elif statements := _attribute_statements(paths, list(reads), is_state):
            self.unproven |= statements
        elif each.kind is ReferrerKind.LIBRARY:
            if not any(each.startswith(_IN_LIBRARY) for each in self.obstacles):
                self.obstacles.append(f"{_IN_LIBRARY} {each.name} refers to it.")
        elif function and reads:
            place = function.place(next(iter(reads.values())))
            self.obstacles.append(f"{each.name} may still be read at {place}.")
        else:
            self.unknown.append(each)

    def drops(self) -> list[Drop]:
        found = []
        for function, variables in self._droppable.items():
            if drop := variable_drops.choose(function, variables, function.node_of(self._last_op)):
                found.append(drop)
            else:  # as in a loop that is written on one line
                self.unknown += [Referrer(e, None, ReferrerKind.VARIABLE) for e in variables]
        return found

    @property
    def after_last_use(self) -> str:
        places = self._stack.context.run.places
        frame = pick(self._stack.op_frame, np.array([self._last_op]))
        place = self._stack.context.strings.text(pick(places.frame_caller, frame)[0])
        return f" after its last use, at {place}" if place else ""

    def sentences(self, drops: list[Drop], in_notebook: list[str], has_cycle: bool) -> str:
        once = [f"del {', '.join(self.foreign)}"] * bool(self.foreign) + in_notebook
        unproven = list(dict.fromkeys(self.unproven.values()))
        if self._stack.is_in_notebook and self._last_op < 0:
            once, unproven = unproven + once, []
        parts = [each.text for each in drops]
        parts += [f"`{'; '.join(unproven)}`{self.after_last_use}"] * bool(unproven)
        where = " in a cell of its own" * self._stack.is_in_notebook
        parts += [f"run `{as_cell(once, has_cycle)}`{where}"] * bool(once)
        parts += ["then call `gc.collect()`, since it is in a reference cycle"] * (
            has_cycle and not once
        )
        text = ", and ".join(parts)
        if self.unproven:
            names = listed([f"`{each}`" for each in self.unproven], "or")
            text = f"The source does not show whether {names} is read later. If not, {text}"
        in_cells = [name for each in drops if each.function.is_cell for name in each.variables]
        if names_in_cells := [f"`{each}`" for each in in_cells + self.foreign]:
            text += f", unless a later cell needs {listed(names_in_cells, 'or')}"
        if left := [name for each in drops for name in _left_by_cell(each)]:
            unset = " = ".join([*left, "None"])
            text += f". Before the cell runs again, run `{unset}` once, to free what this run left"
        return f"{text[:1].upper()}{text[1:]}."


def _left_by_cell(drop: Drop) -> list[str]:
    """Returns the dropped variables that still held tensors when their cell ended. They would last
    into the cell's next run, until it assigns them."""
    scope, context = drop.function.scope, drop.function.stack.context
    if scope is None or not scope.is_cell:
        return []
    holds = context.trace.holds
    last = holds.variable[(holds.time == holds.time.max(initial=NONE)) & (holds.function == NONE)]
    left = (each for each in drop.variables if context.strings.find(each) in last)
    return [each for each in left if not liveness.later_reads(scope, ENTRY, each)]


def _attribute_statements(
    paths: list[HolderPath], reads: list[str], is_state: bool
) -> dict[str, str]:
    """Returns for each path its target and the statement that empties it, if each goes through an
    attribute or a cache that none of `reads` names. The variable itself can then stay. Of a
    model's state, only the whole model is dropped."""
    found = {}
    for path in paths:
        each = path._replace(target=path.model, container_type=None) if is_state else path
        is_attribute = each.target.startswith(f"{each.variable}.") or each.is_attribute
        is_attribute &= each.target != each.variable and ANY_ITEM not in each.target
        is_read = any(e != each.variable and f"{each.expression}.".startswith(e) for e in reads)
        statement = freeing_statement(each)
        if not statement or not (each.is_cache or (is_attribute and not is_read)):
            return {}
        found[each.target] = statement
    return found


def as_cell(statements: list[str], has_cycle: bool = False) -> str:
    """Joins statements. The last semicolon keeps a notebook from showing what `collect` returns."""
    others = [each for each in dict.fromkeys(statements) if each != _COLLECT]
    return "; ".join(others + [f"{_COLLECT};"] * (has_cycle or _COLLECT in statements))


def notebook_statements(referrers: list[Referrer]) -> list[str]:
    """IPython keeps a cell's value under several names, some of them hidden. `del_var` is its way
    to drop them all, which `%reset out` does not."""
    cells = [e.variable[len("Out[") : -1] for e in referrers if e.kind is ReferrerKind.CELL_OUTPUT]
    found = [f"get_ipython().del_var('_{number}')" for number in cells]
    if errors := [each.variable for each in referrers if each.kind is ReferrerKind.LAST_ERROR]:
        found += ["import sys", " = ".join([*errors, "None"]), _COLLECT]
    return found


def _remedy(context: FindingContext, rows: Ints) -> str:
    if context.labelled(Category.PARAMETER, Category.OPTIMIZER_STATE)[rows].any():
        move = ", or keep it on the CPU until then" * (context.peak.device != "cpu")
        return f"Do that work earlier and then drop it, or load it only when it is needed{move}."
    return "Keep only what is needed there, such as a number or a slice, or compute it sooner."


def _time_of(drop: Drop, last_op: int, rows: Ints) -> Ints:
    """Returns for each row the time at which the new line runs: after the last operator of the
    statements that lead from the row's last use to it."""
    function, context = drop.function, drop.function.stack.context
    ops, used_at = context.trace.ops, function.node_of(last_op)
    last_needed = context.last_needed_at[rows]
    if used_at is None or function.scope is None:
        return last_needed
    last_user = context.last_op[rows]
    is_ahead = function.ops_in(liveness.nodes_until(function.scope, used_at, drop.node))
    others = np.append(np.flatnonzero(~is_ahead), len(ops))
    final = others[others.searchsorted(last_user.clip(0))] - 1
    time = np.where(final >= last_user, pick(ops.end, final) + 1, last_needed)
    if used_at != function.node:
        return time
    # The loop has a single statement, so the next iteration's operators follow without a break.
    calls = context.trace.calls
    return np.maximum(
        last_needed, pick(calls.end, pick(calls.outermost(), pick(ops.call, last_user)))
    )
