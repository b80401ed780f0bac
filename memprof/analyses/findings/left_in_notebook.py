"""Completes the fix of any kind of finding with the statements that free what is already there.

An edited script starts afresh. In a notebook the edited cell does not free what earlier runs left,
and no edit reaches what IPython or a traceback keeps.
"""

import numpy as np

from memprof.analyses.findings import deletion, liveness
from memprof.analyses.findings.call_stack import CallStack
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.holders import HolderPath
from memprof.analyses.findings.references import NOTEBOOK_KINDS, References, references_to
from memprof.analyses.idle import MODEL_STATE
from memprof.text import listed
from memprof.trace import NEVER, HeldThrough, HoldKind, Ints, pick
from memprof.trace.control_flow import ENTRY, Scope
from memprof.trace.names import ANY_ITEM
from memprof.trace.referrers import Referrer, ReferrerKind


class Leftovers:
    """What the variables still refer to when the recording ends."""

    def __init__(self, context: FindingContext) -> None:
        self._context, self._end = context, CallStack(context, NEVER - 1)
        self._cell = next((each.scope for each in self._end.functions if each.is_cell), None)

    def completed(self, kind: str, finding: Finding) -> Finding:
        context, rows = self._context, finding.rows
        rows = rows[context.run.lifetimes.is_never_freed[rows] & (context.rows.hold[rows] >= 0)]
        if kind == "held" or finding.is_needed or not len(rows):  # "held" is all about freeing
            return finding
        references = references_to(self._end, rows, context.rows.hold)
        if not finding.leaked_per_step and self._is_only_left_over(finding.rows, references):
            stack = CallStack(context, context.peak.time_ns)
            fix = deletion.fix_for(stack, rows, rows, references)
            return finding._replace(fix=fix.text, release=fix.release, code=(), edits=fix.edits)
        rows = rows[~context.labelled(*MODEL_STATE)[rows]]
        is_enough = finding.leaked_per_step or context.is_significant(context.size(rows))
        if self._cell is None or not len(rows) or not is_enough:
            return finding
        references = references_to(self._end, rows, context.rows.hold)
        more = _how_to_free(self._cell, references, kind, self._is_growing(finding, rows))
        return finding._replace(fix=f"{finding.fix} {more}".strip())

    def _is_only_left_over(self, rows: Ints, references: References) -> bool:
        """Whether only IPython and tracebacks keep `rows`, and no line of the cell reads them."""
        context = self._context
        is_idle = context.is_untouched
        if self._cell is None:
            is_idle = context.last_needed_at < context.peak.time_ns
        is_idle &= context.run.lifetimes.is_never_freed
        return bool(references.paths and is_idle[rows].all()) and all(
            each.kind in NOTEBOOK_KINDS or (paths and all(path.is_in_traceback for path in paths))
            for each, paths in references.paths.items()
        )

    def _is_growing(self, finding: Finding, rows: Ints) -> bool:
        """Whether the memory is results that a loop added, and not data that the cell needs."""
        grip = pick(self._context.trace.holds.grip, self._context.rows.hold[rows])
        is_made = self._context.rows.maker[finding.rows] >= 0
        return bool(finding.leaked_per_step or is_made.any() or np.any(grip == HoldKind.GRAPH))


def _how_to_free(cell: Scope, references: References, kind: str, is_growing: bool) -> str:
    kept: list[str] = []  # statements that keep the values
    dropped: dict[str, str] = {}  # statements that do not, by what they empty
    remade: list[str] = []
    of_ipython: list[Referrer] = []
    for each, paths in references.paths.items():
        if each.kind in NOTEBOOK_KINDS:
            # An output without a path is a second name for a container, and is freed with that.
            of_ipython += [each] * (bool(paths) or each.kind is ReferrerKind.LAST_ERROR)
        elif each.kind is not ReferrerKind.LIBRARY and _outlasts_next_run(cell, each):
            for path in paths:
                statement = deletion.freeing_statement(path)
                is_droppable = path.container_type or path.is_cache or path.is_in_traceback
                if in_place := _keeping_values(path, kind):
                    kept.append(in_place)
                elif statement and is_droppable and (is_growing or path.is_in_traceback):
                    dropped[path.target] = statement
                else:
                    remade.append(each.variable)
    if remade:  # and so are the outputs that are second names for these
        of_ipython = references.of_kind(*NOTEBOOK_KINDS)
    steps = []
    if remade:
        names = listed([f"`{each}`" for each in remade])
        lines = [cell.bound_elsewhere[each] for each in remade if each in cell.bound_elsewhere]
        steps.append(f"make {names} again" + (f", as at {listed(lines)}" if lines else ""))
    if statements := [*kept, *dropped.values(), *deletion.notebook_statements(of_ipython)]:
        code = deletion.as_cell(statements, references.has_cycle)
        steps.append(f"run `{code}` in a cell of its own")
    if not steps:
        return ""
    names = listed([f"`{each}`" for each in dropped], "or") if dropped else ""
    unless = f", unless you still need what is in {names}" * bool(names)
    return f"To free what is already there, {', then '.join(steps)}{unless}."


def _outlasts_next_run(cell: Scope, referrer: Referrer) -> bool:
    """Whether this is a global that the cell does not replace, or reads before it does."""
    is_replaced = any(referrer.variable in node.binds for node in cell.nodes)
    return referrer.function is None and (
        not is_replaced or bool(liveness.later_reads(cell, ENTRY, referrer.variable))
    )


def _keeping_values(path: HolderPath, kind: str) -> str | None:
    """Returns the statement that replaces a view with a copy, or a tensor with its graph by the
    tensor alone, if the path leads straight to it or to a list of them."""
    if path.is_in_traceback or path.via == HeldThrough.HOOK or not path.target:
        return None
    if kind == "view":
        method = "copy" if path.via == HeldThrough.ARRAY else "clone"
    elif path.grip in (HoldKind.GRAPH, HoldKind.TENSOR_WITH_GRAPH) and kind != "gathered":
        method = "detach"
    else:
        return None
    if path.name_without_graph != path.expression:
        return None
    if path.expression == path.target:
        return f"{path.target} = {path.target}.{method}()"
    is_list = path.container_type == "list" and path.expression == path.target + ANY_ITEM
    if kind == "view" and is_list:
        return f"{path.target}[:] = [each.{method}() for each in {path.target}]"
    return None
