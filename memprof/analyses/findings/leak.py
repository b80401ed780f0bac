"""The one definition of a leak: memory that each step adds to a holder, or leaves in a reference
cycle.

Growth that an earlier kind explains, such as a key-value cache, is not a leak. Nor are optimizer
state, a bounded `deque` and the outputs that inference collects. `leaks()` lists these findings by
source line.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from memprof.analyses.counters import level_since
from memprof.analyses.findings import cycles, leak_fixes, phrases, rare_growth
from memprof.analyses.findings.containers import container_keys, is_added_attribute, main_container
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.filling import filling_line
from memprof.analyses.findings.holders import (
    holds_with_fallback,
    is_held_as,
    is_held_via,
)
from memprof.analyses.findings.kind import FindingKind, Replay
from memprof.analyses.growth import MIN_STEPS, iterations_outlived, steady_growth
from memprof.inference.kept_by_profiler import may_hide_kept_tensors
from memprof.trace import BEFORE, NONE, Category, HeldThrough, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids, scatter_add, scatter_max
from memprof.trace.names import CYCLED_ITEMS
from memprof.trace.shapes import BLOCK_UNIT
from memprof.units import format_size

_SINGLE_VARIABLE = re.compile(r"[\w.]+(\[\d+\])?( in [\w.]+)?")
_FEW_NUMBERS = 8
_UNEVEN = 4  # times what the usual step would add
_PROFILER_CAVEAT = (
    " If the step uses torch.func or sparse tensors, the profiler itself may be keeping them."
)
_MODELS_IN_CYCLES = (
    "Earlier models stay alive until the garbage collector runs, {}. Only a reference cycle holds "
    "them."
)
_COLLECT_MODELS = (
    "Call `gc.collect()` after you drop a model. Or break its cycle, such as a hook that refers to "
    "its own module."
)


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    found = list(cycles.find_leaked(context, unexplained))
    for each in found:
        unexplained[each.rows] = False
    unexplained &= ~context.labelled(Category.OPTIMIZER_STATE)
    if len(context.iteration_ends) >= MIN_STEPS:
        found += _growing_holders(context, unexplained)
    for each in found:
        unexplained[each.rows] = False
    found += _rarely_growing_holders(context, unexplained)
    for each in found:
        unexplained[each.rows] = False
    found += _replaced_models(context, unexplained)
    yield from _one_for_each_container(context, found)
    yield from rare_growth.from_counters(context, sum(each.leaked_per_step for each in found))


def _replaced_models(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """Yields the weights that stay, unused, while the same line makes their successors. Such a
    script may have no steps to compare."""
    rows = context.rows
    is_weight = context.labelled(Category.PARAMETER) & (rows.maker >= 0) & context.at_peak
    is_weight &= context.run.usage.used_by(context.run.phases.runs_model)
    line, _ = group_ids(rows.frame, rows.bytes)
    newest = scatter_max(line[is_weight], rows.start[is_weight], len(rows))[line]
    is_replaced = unexplained & is_weight & (rows.last_use < newest)
    in_cycle = is_held_as(context, rows.hold, HoldKind.CYCLE)
    own = np.flatnonzero(is_replaced & (context.run.lifetimes.is_never_freed | in_cycle))
    models = len(np.unique(context.passes.start.searchsorted(rows.start[own])))
    if models >= MIN_STEPS - 1 and context.is_large(size := context.size(own)):
        growth = f"{format_size(size // models)} more with each model"
        found = _holder_leak(context, own, size, size // models, rows.hold, growth)
        if in_cycle[own].all():
            found = found._replace(message=_MODELS_IN_CYCLES.format(growth), fix=_COLLECT_MODELS)
        yield found._replace(release=None)


def _one_for_each_container(context: FindingContext, found: list[Finding]) -> Iterator[Finding]:
    """Joins the leaks of a model's many weights, which have one fix."""
    by_fix: dict[object, list[Finding]] = defaultdict(list)
    for number, each in enumerate(found):
        is_model = leak_fixes.is_model_state(context, each)
        by_fix[each.fix if is_model else number].append(each)
    for first, *rest in (sorted(own, key=lambda each: -each.bytes) for own in by_fix.values()):
        if not rest:
            yield first
            continue
        rows = np.concatenate([each.rows for each in (first, *rest)])
        gain = sum(each.leaked_per_step for each in (first, *rest))
        message = (
            f"Earlier models stay alive, {format_size(gain)} more of them each step, such "
            f"as {phrases.origin(context, context.representative(rows))}."
        )
        size = context.peak_of(rows)[0]
        yield first._replace(
            rows=rows, bytes=size, message=message, release=None, leaked_per_step=gain
        )


def is_trivial(context: FindingContext, found: Finding) -> bool:
    """Whether a finding is only a few numbers that each step keeps, with no autograd graph."""
    own = context.rows.take(found.rows)
    if not (0 < found.leaked_per_step <= _FEW_NUMBERS * BLOCK_UNIT and len(own)):
        return False
    may_have_graph = not is_held_as(context, own.hold, HoldKind.TENSOR).all()
    return (
        not may_have_graph
        and own.bytes.max() <= BLOCK_UNIT
        and not context.is_significant(found.bytes)
    )


def _rarely_growing_holders(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """Yields a leak for each holder that grows from window to window of a script's run."""
    hold = _blame_graph_carrier(context, context.rows.hold)
    is_bounded = is_held_via(context, hold, HeldThrough.BOUNDED_QUEUE)
    is_single, keys = _is_in_single_variable(context, hold), container_keys(context, hold)
    for rows, gained, since, until in (
        *rare_growth.growing_holders(context, unexplained & ~is_bounded & ~is_single, keys),
        *rare_growth.joined_tensors(context, unexplained & is_single, keys),
    ):
        size, _ = context.peak_of(rows)
        if context.trains or not _is_inference_output(context, rows, size):
            growth = f"{format_size(gained)} more from the script's step {since} to {until}"
            found = _holder_leak(
                context, rows, size, max(gained // (until - since), 1), hold, growth
            )
            yield found._replace(release=None)  # the steps that add to it cannot be replayed


def _growing_holders(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """Yields a leak for each holder that grows steadily, or for each line where no holder is known.
    The newest tensor may still be in the loop variable, and is grouped with the older ones."""
    rows, ends = context.rows, context.iteration_ends
    outlived = iterations_outlived(rows, ends)
    hold = holds_with_fallback(
        context, (outlived > 1) & ~_is_in_single_variable(context, rows.hold)
    )
    hold = _blame_graph_carrier(
        context, np.where(_is_in_single_variable(context, hold) & (outlived > 1), NONE, hold)
    )
    holder = container_keys(context, hold)
    key, _ = group_ids(holder, np.where(holder == NONE, rows.source, NONE))
    is_confirmed = (outlived > 0) | ((rows.hold >= 0) & context.run.lifetimes.is_never_freed)
    # Where a holder's tensors are mostly explained already, the rest would give a wrong rate.
    explained, left = (
        scatter_add(key, rows.bytes * is_confirmed * m, len(key))
        for m in (~unexplained, unexplained)
    )
    unexplained = (
        unexplained
        & ((explained < left)[key] | (holder == NONE))
        & ~is_held_via(context, hold, HeldThrough.BOUNDED_QUEUE)
    )
    persists = (outlived > 0) & ((rows.start > BEFORE) | (holder != NONE))
    by_holder = key, persists, is_confirmed & (holder != NONE)
    # A search may name one container differently from step to step, or find the newest tensor
    # only in the loop variable. That splits a leak among holders, so try the rest by line.
    line, _ = group_ids(rows.source, rows.category)
    by_line = line, persists & (rows.start > BEFORE), np.zeros(len(rows), bool)
    for keys, is_measured, is_also_held in (by_holder, by_line):
        measured = np.flatnonzero(unexplained & is_measured)
        group, first = group_ids(keys[measured])
        in_hook = is_held_via(context, hold[measured], HeldThrough.HOOK)
        gain = steady_growth(context.table, rows.take(measured), group, ends, in_hook)
        for each in np.flatnonzero(gain).tolist():
            made = measured[group == each]
            is_held = unexplained & is_also_held & (keys == keys[measured[first[each]]])
            members = np.union1d(made, np.flatnonzero(is_held))
            unexplained[members] = False
            size, _ = context.peak_of(members)
            if context.trains or not _is_inference_output(context, made, size):
                growth = f"{format_size(int(gain[each]))} more each step"
                total = context.size(made[rows.maker[made] >= 0])
                if total > _UNEVEN * gain[each] * len(ends):  # as when an evaluation adds to it
                    growth += f" and {format_size(total)} in all while it was recorded"
                yield _holder_leak(context, members, size, int(gain[each]), hold, growth)


def _is_in_single_variable(context: FindingContext, hold: Ints) -> Mask:
    """Marks holds by a plain variable, which has room for one tensor and so cannot be where they
    accumulate."""
    is_direct = is_held_as(context, hold, HoldKind.TENSOR) & ~is_added_attribute(context, hold)
    return is_direct & context.strings.where(
        pick(context.trace.holds.name, hold), _SINGLE_VARIABLE.fullmatch
    )


def _blame_graph_carrier(context: FindingContext, hold: Ints) -> Ints:
    """Many variables may lead to one long autograd graph. Returns `hold` with their holds replaced
    by that of the variable which carries the graph into the next step."""
    trace, holds, usage = context.trace, context.trace.holds, context.run.usage
    is_fed = usage.used_in(
        context.used_in_later_iteration & context.run.autograd.makes_node[trace.uses.op]
    )
    is_carrier = (
        (holds.grip == HoldKind.TENSOR_WITH_GRAPH) & is_fed[holds.allocation] & (holds.is_users > 0)
    )
    if not is_carrier.any():
        return hold
    is_blamed = np.isin(pick(holds.variable, hold), holds.variable[is_carrier])
    is_plain = context.strings.where(pick(holds.expression, hold), _SINGLE_VARIABLE.fullmatch)
    only_leads_to_graph = is_held_as(context, hold, HoldKind.GRAPH) & is_plain & ~is_blamed
    return np.where(only_leads_to_graph, np.flatnonzero(is_carrier)[-1], hold)


def _is_inference_output(context: FindingContext, made: Ints, size: int) -> bool:
    """Whether the rows `made` are outputs that inference collects on purpose: an operator other
    than their own concatenation reads most of them later, or they are all freed and are small or
    held by a library."""
    uses, own = context.trace.uses, context.rows.take(made)
    makes_next = np.isin(uses.op, own.maker)
    is_later = context.used_in_later_iteration | (context.trace.ops.call[uses.op] >= 0)
    is_read = context.run.usage.used_in(is_later & ~makes_next)[made]
    is_read &= context.is_read_in_later_pass[made] & ~context.run.is_saved[made]
    is_held_by_library = (pick(context.trace.holds.is_users, own.hold) == 0).any()
    is_released = not context.run.lifetimes.is_never_freed[made].any() and (
        is_held_by_library or not context.is_significant(size)
    )
    return is_released or bool(own.bytes[is_read].sum() * 2 > own.bytes.sum())


def _holder_leak(
    context: FindingContext, rows: Ints, size: int, gain: int, hold: Ints, growth: str
) -> Finding:
    """Builds the finding. Where autograd graphs are kept, its source is the line that makes the
    tensor at the graph's root, since that line needs the `detach()`."""
    shown, holder, own = (
        context.representative(rows),
        main_container(context, rows, hold),
        context.rows.take(rows),
    )
    in_graph = (
        is_held_as(context, own.hold, HoldKind.GRAPH) if holder else context.run.is_saved[rows]
    )
    is_mostly_graph = context.run.has_tensor_ids and bool(
        own.bytes[in_graph].sum() * 2 > own.bytes.sum()
    )
    graph_roots = rows[is_held_as(context, hold[rows], HoldKind.TENSOR_WITH_GRAPH) & ~in_graph]
    root = context.representative(graph_roots) if len(graph_roots) and is_mostly_graph else shown
    what = (
        "tensors with their autograd graphs" if is_mostly_graph or len(graph_roots) else "tensors"
    )
    message = (
        f"{holder.subject if holder else 'Something'} keeps {what}, {growth}: "
        f"{phrases.origin(context, shown)}."
    )
    if may_hide_kept_tensors(context.run):
        message += _PROFILER_CAVEAT
    # The recording may end before the last step's tensors are seen to persist, but they would.
    lifetimes = context.run.lifetimes
    stays = lifetimes.is_never_freed & (context.rows.maker >= 0)
    alike = np.union1d(rows, np.flatnonzero(np.isin(context.site, context.site[rows]) & stays))
    # `detach()` frees the graphs, and leaves the tensors at their roots in the container.
    has_graphs = is_mostly_graph or bool(len(graph_roots) and in_graph.any())
    if has_graphs and not is_mostly_graph:
        alike = alike[~np.isin(context.site[alike], context.site[graph_roots])]
    end = context.end_of_iteration(context.rows.start[alike])
    # What unrecorded steps left would not be there at all.
    release = Release(alike, np.where(lifetimes.is_preexisting[alike], BEFORE, end))
    source, name = phrases.source(context, root), holder and holder.name
    if context.rows.maker[root] == NONE and (filled := filling_line(context, holder)):
        source, message = source or filled, f"{message} It is filled at {filled}."
    found = Finding(rows, size, source, name, message, "", release=release, leaked_per_step=gain)
    if has_graphs:
        return leak_fixes.for_graphs(context, found, holder, graph_roots)
    is_cycled = holder is not None and holder.detail == CYCLED_ITEMS
    if not is_cycled and (since := level_since(context.table, context.peak.device, gain)):
        return leak_fixes.for_bounded(context, found, holder, since)
    return leak_fixes.for_tensors(context, found, holder)


KIND = FindingKind(
    "leak",
    find,
    needs=(),
    keeps_small=True,
    replay=Replay.RELEASE_FROM_CONTAINER,
    title="stop the leak in {holder}",
    unnamed_holder="what each step keeps",
)
