"""Memory that each step adds to a holder, or leaves in a reference cycle."""

import re
from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import cycles, words
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holding import (
    Holder,
    goes_via,
    has_grip,
    holder_keys,
    holder_of,
    with_siblings,
)
from memprof.analyses.leaks import FEWEST_STEPS, gain_per_step, turns_outlived
from memprof.graph.kept import cannot_tell_wrappers
from memprof.trace import BEFORE, NEVER, NONE, Category, Grip, Ints, Mask, Via, pick
from memprof.trace.columns import group_ids, scatter_add
from memprof.units import format_size

_ONE_PLACE = re.compile(r"[\w.]+(\[\d+\])?( in [\w.]+)?")
_OR_THE_PROFILER = (
    " If the step uses torch.func or sparse tensors, that may be the profiler itself, and no leak."
)


def find(context: FindingContext, free: Mask) -> Iterator[Finding]:
    for found in list(cycles.in_every_step(context, free)):
        free[found.rows] = False
        yield found
    if len(context.turn_ends) >= FEWEST_STEPS:
        yield from _growth(context, free & ~context.labelled(Category.OPTIMIZER_STATE))


def _growth(context: FindingContext, free: Mask) -> Iterator[Finding]:
    """The newest tensor may still be in the loop's own variable. It goes with the older ones."""
    rows, ends = context.rows, context.turn_ends
    outlived = turns_outlived(rows, ends)
    hold = with_siblings(context, (outlived > 1) & ~_is_in_one_place(context, rows.hold))
    hold = _by_carrier(
        context, np.where(_is_in_one_place(context, hold) & (outlived > 1), NONE, hold)
    )
    holder = holder_keys(context, hold)
    key, _ = group_ids(holder, np.where(holder == NONE, rows.source, NONE))
    is_sure = (outlived > 0) | ((rows.hold >= 0) & context.run.lifetimes.is_never_freed)
    # Where a holder's tensors are mostly explained already, the rest would give a wrong rate.
    explained, left = (scatter_add(key, rows.bytes * is_sure * m, len(key)) for m in (~free, free))
    free = (
        free
        & ((explained < left)[key] | (holder == NONE))
        & ~goes_via(context, hold, Via.BOUNDED_QUEUE)
    )
    persistent = np.flatnonzero(free & (outlived > 0) & ((rows.start > BEFORE) | (holder != NONE)))
    group, first = group_ids(key[persistent])
    in_hook = goes_via(context, hold[persistent], Via.HOOK)
    gain = gain_per_step(context.table, rows.take(persistent), group, ends, in_hook)
    for each in np.flatnonzero(gain).tolist():
        made = persistent[group == each]
        is_held = free & is_sure & (key == key[persistent[first[each]]]) & (holder != NONE)
        members = np.union1d(made, np.flatnonzero(is_held))
        size, _ = context.highest(members)
        if context.trains or not _is_the_loops_result(context, made, size):
            yield _gaining(context, members, size, int(gain[each]), hold)


def _is_in_one_place(context: FindingContext, hold: Ints) -> Mask:
    """A plain variable has room for one tensor, and is not where they pile up."""
    is_direct = has_grip(context, hold, Grip.TENSOR)
    return is_direct & context.strings.where(
        pick(context.trace.holds.name, hold), _ONE_PLACE.fullmatch
    )


def _by_carrier(context: FindingContext, hold: Ints) -> Ints:
    """Many variables may lead to one long graph. The one at fault hands it to the next step."""
    trace, holds, usage = context.trace, context.trace.holds, context.run.usage
    is_fed = usage.used_in(context.in_later_turn & context.run.autograd.makes_node[trace.uses.op])
    carries = (
        (holds.grip == Grip.TENSOR_WITH_GRAPH) & is_fed[holds.allocation] & (holds.is_users > 0)
    )
    if not carries.any():
        return hold
    is_blamed = np.isin(pick(holds.variable, hold), holds.variable[carries])
    is_plain = context.strings.where(pick(holds.expression, hold), _ONE_PLACE.fullmatch)
    is_innocent = has_grip(context, hold, Grip.GRAPH) & is_plain & ~is_blamed
    return np.where(is_innocent, np.flatnonzero(carries)[-1], hold)


def _is_the_loops_result(context: FindingContext, made: Ints, size: int) -> bool:
    """Inference collects its answers: more than a join reads them, or they are let go and
    are small or a library's own."""
    uses, own = context.trace.uses, context.rows.take(made)
    makes_next = np.isin(uses.op, own.maker)
    is_later = context.in_later_turn | (context.trace.ops.call[uses.op] >= 0)
    is_read = context.run.usage.used_in(is_later & ~makes_next)[made]
    is_read &= context.is_reused[made] & ~context.run.is_saved[made]
    is_librarys = (pick(context.trace.holds.is_users, own.hold) == 0).any()
    is_let_go = not context.run.lifetimes.is_never_freed[made].any() and (
        is_librarys or not context.matters(size)
    )
    return is_let_go or bool(own.bytes[is_read].sum() * 2 > own.bytes.sum())


def _gaining(context: FindingContext, rows: Ints, size: int, gain: int, hold: Ints) -> Finding:
    """Where graphs are kept, the line to change is the one that makes the tensor in front."""
    shown, holder, own = (
        context.largest(rows),
        holder_of(context, rows, hold),
        context.rows.take(rows),
    )
    in_graph = has_grip(context, own.hold, Grip.GRAPH) if holder else context.run.is_saved[rows]
    is_mostly_graph = context.run.has_flow and bool(own.bytes[in_graph].sum() * 2 > own.bytes.sum())
    fronts = rows[has_grip(context, hold[rows], Grip.TENSOR_WITH_GRAPH) & ~in_graph]
    front = context.largest(fronts) if len(fronts) and is_mostly_graph else shown
    what = "tensors with their autograd graphs" if is_mostly_graph or len(fronts) else "tensors"
    message = (
        f"{holder.subject if holder else 'Something'} keeps {what}, {format_size(gain)} more each "
        f"step: {words.origin(context, shown)}."
    )
    if cannot_tell_wrappers(context.run):
        message += _OR_THE_PROFILER
    made_at = context.strings.text(context.rows.caller[front]) if len(fronts) else None
    fix = _fix(holder, is_mostly_graph, made_at)
    # The last step's tensors may not have been seen to stay, but they would.
    stays = context.run.lifetimes.is_never_freed & (context.rows.maker >= 0)
    alike = np.union1d(rows, np.flatnonzero(np.isin(context.site, context.site[rows]) & stays))
    start = context.rows.start[alike]
    turn_end = np.append(context.turn_ends, NEVER)[context.turn_of(start)]
    release = Release(alike, np.where(start == BEFORE, BEFORE, turn_end))
    source = words.source(context, front)
    return Finding(rows, size, source, holder and holder.name, message, fix, release=release)


def _fix(holder: Holder | None, is_mostly_graph: bool, made_at: str | None) -> str:
    where = holder.container if holder else "the list or the variable that keeps them"
    if holder and "in the traceback of" in holder.name:
        return f"Keep `str(error)` in `{holder.variable}`, and not the exception with its frames."
    if holder and holder.is_cache:
        return f"Call `{holder.detail}`, or give that cache a small `maxsize`."
    if is_mostly_graph:
        place = f", made at {made_at}" if made_at else ""
        return f"Call `.detach()` or `.item()` on what goes into {where}{place}."
    if holder and holder.via == Via.HOOK:
        return f"Clear {where} after use. Register the hook once, or `remove()` its handle."
    return (
        f"Keep only the latest in {where}, or clear it each step. For a scalar, keep its `.item()`."
    )
