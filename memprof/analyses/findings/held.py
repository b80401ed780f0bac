"""Memory that is alive at the peak, although it is past its last use or is never used."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from memprof.analyses.findings import (
    cycles,
    deletion,
    library_calls,
    phrases,
    retained_graphs,
    stale_objects,
    stale_optimizer,
    unused,
)
from memprof.analyses.findings.call_stack import CallStack, RunningFunction
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.copy_operators import unsaved_casts
from memprof.analyses.findings.deletion import Fix
from memprof.analyses.findings.holders import (
    HolderPath,
    holder_keys,
    holds_with_fallback,
    is_held_by_user,
    is_reached_only_from,
    main_holder,
)
from memprof.analyses.findings.kind import FindingKind
from memprof.analyses.findings.references import References, also_held_by, references_to
from memprof.analyses.idle import is_idle
from memprof.trace import NEVER, NONE, Category, Evidence, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max
from memprof.trace.outlines import parse_outline
from memprof.trace.referrers import Referrer, ReferrerKind

_GENERATOR = "<genexpr>"
_DROPPED = re.compile(r"\b(?!del\b|None\b)\w+")


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    rows, stack = context.rows, CallStack(context, context.peak.time_ns)
    hold = holds_with_fallback(context, rows.hold >= 0)
    idle = is_idle(context.table, rows, stack.time) & ~context.labelled(Category.GRADIENT)
    # A never-freed allocation that no operator or holder search saw is a library's workspace.
    is_seen = (rows.last_user >= 0) | (rows.hold >= 0) | ~context.run.lifetimes.is_never_freed
    idle &= ~unsaved_casts(context)  # no variable holds those
    idle &= is_seen & ~_may_be_used_later(context)
    dropped: set[tuple[int, str]] = set()
    finders: tuple[Callable[[], Iterator[Finding]], ...] = (
        lambda: stale_optimizer.find(stack, unexplained),
        lambda: stale_objects.find(stack, unexplained),
        lambda: retained_graphs.find(stack, unexplained, hold),
        lambda: _in_variables(stack, unexplained & idle, hold),
        lambda: library_calls.find(stack, unexplained & idle, hold),
        lambda: _without_holder(stack, unexplained & idle & (hold == NONE)),
        lambda: cycles.find_at_peak(context, unexplained),
        lambda: unused.find(stack, unexplained & ~idle),
    )
    for finder in finders:  # each sees what the earlier ones left unexplained
        for each in list(finder()):
            unexplained[each.rows] = False
            # Two edits that are each safe may not be together, if both delete one variable.
            names = {(e.frame, name) for e in each.edits for name in _DROPPED.findall(e.text)}
            yield each._replace(edits=()) if names & dropped else each
            dropped |= names


def _may_be_used_later(context: FindingContext) -> Mask:
    """Marks allocations whose counterpart in another step was used after the following step began,
    as a saved best checkpoint is, and state that every step uses."""
    rows, site, starts = context.rows, context.site, context.passes.start
    iteration_end = context.end_of_iteration(rows.start)
    is_carried = rows.last_use > np.append(starts, NEVER)[starts.searchsorted(iteration_end)]
    # What the last recorded iteration still used from earlier ones, the next will use too.
    last = context.iteration_of(context.trace.ops.start[context.computes].max(initial=0))
    is_in_use = context.run.lifetimes.is_never_freed & context.is_read_in_later_iteration
    is_in_use &= context.iteration_of(rows.last_use) >= last
    found: Mask = mask_of(site[is_carried & (rows.maker >= 0)], len(site))[site] | is_in_use
    return found


def _in_variables(stack: CallStack, idle: Mask, hold: Ints) -> Iterator[Finding]:
    context = stack.context
    key, is_left = holder_keys(context, hold), idle & is_held_by_user(context, hold)
    # Searches get rarer in a large program. A row that none saw goes with its line's others.
    usual = scatter_max(stack.site, key, len(key))[stack.site]
    site, _ = group_ids(stack.site, np.where(key == NONE, usual, key))
    for group in context.groups(is_left.copy(), key):
        holder = main_holder(context, group, hold)
        assert holder
        if _GENERATOR in holder.name:  # no statement can go there
            continue
        variable = Referrer(holder.variable, holder.function, ReferrerKind.VARIABLE)
        # Without the variable's function, its caller says which statement is running.
        function = stack.function_of(variable) or next(iter(stack.functions), None)
        can_go = is_left & ~_is_out_of_reach(function, variable) if function else is_left
        if not context.is_significant(context.size(own := group[can_go[group]])):
            continue
        references = references_to(stack, own, hold)
        # Dropping these variables also frees the other tensors that only they hold.
        is_freed_too = can_go & is_reached_only_from(context, hold, references.paths)
        more = np.union1d(own, np.flatnonzero(is_freed_too))
        all_references = references_to(stack, more, hold)
        fix = deletion.fix_for(stack, more, _in_every_step(context, more, site), all_references)
        if fix.is_safe:
            own, references = more, all_references
        else:
            fix = deletion.fix_for(stack, own, _in_every_step(context, own, site), references)
        is_left[own] = False
        yield _finding(context, own, holder, references, fix)


def _without_holder(stack: CallStack, idle: Mask) -> Iterator[Finding]:
    """Reports results that outlive their statement, and that no search saw. The source may still
    show which variable that statement assigns."""
    context, rows = stack.context, stack.context.rows
    is_searched = context.trace.has(Evidence.HOLDERS)
    is_result = rows.maker >= 0 if is_searched else context.outlives_its_pass & (rows.maker >= 0)
    for own in context.groups(idle & is_result, rows.frame, rows.op):
        maker = int(rows.maker[own].max())
        function = next((each for each in stack.functions if each.op_line[maker] >= 0), None)
        variable = _assigned_variable(function, maker) if function else None
        if function:
            own = own[~_is_out_of_reach(function, variable)[own]]
        # Most functions keep some local a little longer than they need to.
        is_enough = context.is_large if is_searched else context.is_significant
        if is_enough(context.size(own)):
            references = References({variable: []} if variable else {})
            fix = deletion.fix_for(stack, own, _in_every_step(context, own, stack.site), references)
            yield _finding(context, own, None, references, fix)


def _assigned_variable(function: RunningFunction, maker: int) -> Referrer | None:
    """Returns the only variable that the statement of `maker` assigns, unless another statement may
    pass that variable's value on to a second name or a container."""
    context, scope, at = function.stack.context, function.scope, function.node_of(maker)
    outline = context.strings.text(context.trace.frames.outline[function.frame])
    if scope is None or at is None or outline is None or len(scope.nodes[at].binds) != 1:
        return None
    (name,) = scope.nodes[at].binds
    kept = {e for each in parse_outline(outline) if each.targets for v in each.values for e in v}
    is_passed_on = any(each.partition(".")[0] == name for each in kept)
    return None if is_passed_on else Referrer(name, scope.name or None, ReferrerKind.VARIABLE)


def _is_out_of_reach(function: RunningFunction, variable: Referrer | None) -> Mask:
    """Marks the rows that no line of `function` can free before the peak: arguments that its caller
    still holds, and rows that the statement at the peak has itself made or used."""
    context, stack, rows = function.stack.context, function.stack, function.stack.context.rows
    last_op = context.last_op
    is_running = last_op >= function.statement_start
    is_running &= context.iteration_of(context.last_needed_at) == context.iteration_of(stack.time)
    is_argument = (rows.frame >= 0) & (pick(function.frame_within, rows.frame) == NONE)
    is_argument &= pick(function.op_line, last_op) >= 0
    if variable is None or stack.function_of(variable) is not function:
        return is_running
    is_running &= ~_is_from_earlier_iteration(function, variable)
    found: Mask = is_running | (is_argument & (variable.function is not None))
    return found


def _is_from_earlier_iteration(function: RunningFunction, variable: Referrer) -> Mask:
    """A loop may have only one statement with operators. Marks the rows that it made in an earlier
    iteration: a search has since seen them in the variable or, if the statement assigns that, the
    next row has been made or the previous has been replaced."""
    context, time = function.stack.context, function.stack.time
    rows, site, holds = context.rows, context.site, context.trace.holds
    is_seen = (holds.variable == context.strings.find(variable.variable)) & (holds.time <= time)
    is_seen &= holds.function == (
        context.strings.find(variable.function) if variable.function else NONE
    )
    found = mask_of(holds.allocation[is_seen], len(rows)) & (rows.maker >= function.statement_start)
    if variable.variable not in function.binds:
        return found
    newest = scatter_max(site[rows.start <= time], rows.start[rows.start <= time], len(site))
    last_freed = scatter_max(site[rows.end <= time], rows.end[rows.end <= time], len(site))
    is_assigned = np.maximum(newest, last_freed)[site] > rows.start
    has_two_at_most = np.bincount(site[context.at_peak], minlength=len(site))[site] <= 2
    found |= is_assigned & has_two_at_most
    return found


def _in_every_step(context: FindingContext, own: Ints, site: Ints) -> Ints:
    rows = context.rows
    is_alike = np.isin(site, site[own]) & (rows.frame >= 0)
    return np.union1d(own, np.flatnonzero(is_alike & (rows.freeing_node < 0)))


def _finding(
    context: FindingContext, own: Ints, holder: HolderPath | None, references: References, fix: Fix
) -> Finding:
    shown = context.representative(own)
    subject = holder.subject if holder else next((e.name for e in references.paths), None)
    unneeded = "never used again" if fix.release else "and no recorded operator uses that again"
    message = (
        f"{subject or 'Something'} holds {phrases.describe_group(context, own, shown)} at the "
        f"peak, {unneeded}.{also_held_by(references, holder) if holder else ''}"
    )
    known = library_calls.known_remedy(context, shown, holder)
    return Finding(
        own,
        context.size(own),
        phrases.source(context, shown),
        holder.name if holder else subject and subject.replace("`", ""),
        message,
        f"{fix.text} Or pass {known}." if known else fix.text,
        release=fix.release,
        edits=fix.edits,
    )


KIND = FindingKind("held", find)
