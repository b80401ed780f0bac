"""Per-batch results that a loop keeps in full, and reads only partly or only at the end."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import phrases
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import main_holder
from memprof.analyses.findings.kind import FindingKind, Replay
from memprof.analyses.growth import MIN_STEPS, iterations_outlived
from memprof.graph.matching import ops_named
from memprof.inference import alive_at
from memprof.semantics.operators import ARGMAX_LIKE, ATEN, CONCATENATIONS, MOVES
from memprof.semantics.trace_patterns import TRAINER_EVALUATION
from memprof.trace import Category, Ints, Mask
from memprof.trace.columns import mask_of

_LARGE_DIVISOR = 4  # a quarter of the peak is reported even if all of it is read


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    rows, flow, joins = context.rows, context.run.flow, ops_named(context.trace, CONCATENATIONS)
    for pieces in context.groups(unexplained & _awaits_end_of_loop(context), rows.frame, rows.op):
        joined = flow.results_of(flow.readers_of(mask_of(pieces, len(rows))) & joins)
        is_growing = (np.diff(rows.bytes[pieces[joined[pieces]]]) > 0).any()
        if is_growing or _spans_several_passes(context, pieces):
            members = np.flatnonzero(
                unexplained & (np.isin(context.site, context.site[pieces]) | joined)
            )
            for each in _finding(context, pieces, members, joined) if len(members) else ():
                unexplained[each.rows] = False
                yield each


def _awaits_end_of_loop(context: FindingContext) -> Mask:
    """Marks results that stay alive through later forward passes which do not read them. A result
    that outlives training steps, or is never read, is left to `leak`."""
    rows, uses, ops, starts = (
        context.rows,
        context.trace.uses,
        context.trace.ops,
        context.passes.start,
    )
    is_result = context.labelled(Category.ACTIVATION, Category.UNKNOWN, Category.TEMPORARY)
    waits = is_result & (rows.maker >= 0) & ~context.run.is_saved & (context.passes_outlived > 0)
    is_later = (
        starts.searchsorted(ops.start[uses.op]) > starts.searchsorted(rows.start)[uses.allocation]
    )
    waits &= ~context.run.usage.used_in(is_later & (ops.call[uses.op] >= 0))
    if len(context.iteration_ends) < MIN_STEPS:
        return waits
    outlived = iterations_outlived(rows, context.iteration_ends)
    found: Mask = waits & ((outlived == 0) if context.trains else context.is_read_in_later_pass)
    return found


def _spans_several_passes(context: FindingContext, pieces: Ints) -> bool:
    """Whether `pieces` from more than one earlier forward pass are alive together. A loop variable
    holds those of only one."""
    own = context.rows.take(pieces)
    last_pass = context.passes.start[
        context.passes.start < own.end[context.passes_outlived[pieces].argmax()]
    ][-1]
    return (
        len(np.unique(context.passes.start.searchsorted(own.start[alive_at(own, last_pass)]))) > 1
    )


def _finding(
    context: FindingContext, pieces: Ints, members: Ints, joined: Mask
) -> Iterator[Finding]:
    size, ranking = context.peak_of(members)[0], _only_ranking_op(context, pieces, members)
    is_cut_short = np.isin(context.rows.end[pieces], context.trace.gaps.start).any()
    if not (ranking or is_cut_short or size * _LARGE_DIVISOR >= context.peak.bytes):
        return
    shown, holder = context.representative(pieces), main_holder(context, pieces)
    message = (
        f"{holder.subject if holder else 'A loop'} gathers the results of every batch: "
        f"{phrases.origin(context, shown)}.{f' Only their {ranking} is used.' if ranking else ''}"
    )
    where = holder.container if holder else "the collection"
    name = (ranking or "").removeprefix(ATEN)
    fix = f"Reduce each batch to its `{name}` before it goes into {where}."
    if not ranking:
        whole = "write them into one tensor" if context.peak.device == "cpu" else "use `.cpu()`"
        fix = (
            f"If you need the results whole, {whole}, which may save less than the figure here. If "
            "a metric or an `argmax` is enough, reduce each batch to that before it goes into "
            f"{where}."
        )
    if context.run.usage.made_under(TRAINER_EVALUATION)[shown]:
        fix = (
            "If `compute_metrics` needs only the `argmax` of the logits, move that out of it, into "
            "a `preprocess_logits_for_metrics` for `Trainer`."
        )
    release = Release(members, context.rows.start[members] + ~joined[members], is_replaced=True)
    source = phrases.source(context, shown)
    yield Finding(members, size, source, holder and holder.name, message, fix, release=release)


def _only_ranking_op(context: FindingContext, pieces: Ints, members: Ints) -> str | None:
    """Returns the name of an operator such as `argmax`, if only such operators read the gathered
    results once they are complete."""
    flow, ops, moves = context.run.flow, context.trace.ops, ops_named(context.trace, MOVES)
    own = mask_of(members, len(context.rows))
    own |= flow.results_of(flow.downstream(flow.readers_of(own) & moves, moves))
    readers = flow.readers_of(own) & ~moves & (ops.start > context.rows.start[pieces].max())
    is_only_ranked = readers.any() and ops_named(context.trace, ARGMAX_LIKE)[readers].all()
    return context.strings.text(ops.name[readers][0]) if is_only_ranked else None


KIND = FindingKind(
    "gathered",
    find,
    replay=Replay.RELEASE_FROM_CONTAINER,
    title="reduce each result before it goes into {holder}",
    unnamed_holder="the list that gathers them",
)
