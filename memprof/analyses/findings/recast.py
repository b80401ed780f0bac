"""One weight cast again and again, with every copy kept."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holding import name_of
from memprof.graph.matching import ops_named
from memprof.graph.phases import FORWARD
from memprof.inference import alive_at
from memprof.semantics.operators import CASTS
from memprof.trace import Category, Ints, Mask
from memprof.trace.columns import group_ids, join, mask_of, rank_in_group, scatter_add
from memprof.trace.shapes import BLOCK_UNIT, item_size

_HALF = 2  # bytes of an element that autocast makes


def find(context: FindingContext, free: Mask) -> Iterator[Finding]:
    copy, weight = _copies(context, free)
    if not len(copy):
        return
    _, time = context.highest(copy)
    is_alive = alive_at(context.rows.take(copy), time)
    is_spare = rank_in_group(weight[is_alive]) > 0
    spare, spare_of = copy[is_alive][is_spare], weight[is_alive][is_spare]
    if not len(spare):
        return
    size = context.size(spare)
    worst = int(scatter_add(spare_of, context.rows.bytes[spare], len(context.rows)).argmax())
    shown = int(spare[spare_of == worst][-1])
    name = context.strings.text(context.rows.name[worst]) or "a weight"
    message = (
        f"Weights are cast at each use, and backward keeps every copy: "
        f"{(spare_of == worst).sum() + 1:,} of {name}, {words.tensor(context, worst)}, at "
        f"{words.line(context, int(context.rows.frame[shown]))}."
    )
    fix = "Pass `cache_enabled=True` to `torch.autocast`, and keep one such block around the loop."
    if ops_named(context.trace, CASTS)[context.rows.maker[shown]]:
        fix = f"Cast {name} once, ahead of the loop."
    elif _is_frozen(context)[worst]:
        fix = "Store frozen weights in the lower precision: autocast caches only those that train."
    effect = words.bound(context, spare, size)
    freed_in = context.run.phases.spans.start.searchsorted(context.rows.end[copy])
    again = copy[rank_in_group(group_ids(weight, freed_in)[0]) > 0]
    release, holder = Release(again, context.rows.start[again]), name_of(context, spare)
    yield Finding(copy, size, words.source(context, shown), holder, message, fix, effect, release)


def cached_casts(context: FindingContext) -> tuple[Ints, Ints]:
    """The saved copies that autocast keeps too, each with its weight."""
    copy, weight = _copies(context, np.ones(len(context.rows), bool))
    is_cached = (
        ~ops_named(context.trace, CASTS)[context.rows.maker[copy]] & ~_is_frozen(context)[weight]
    )
    return copy[is_cached], weight[is_cached]


def _copies(context: FindingContext, free: Mask) -> tuple[Ints, Ints]:
    """Casts, each with its weight. Autocast makes one inside the layer's operator: it has the
    weight's elements at half their size, and only backward sees it."""
    trace, rows, run, elements = context.trace, context.rows, context.run, context.elements
    uses = trace.uses.take(run.phases.of_op[trace.uses.op] == FORWARD)
    is_weight = context.labelled(Category.PARAMETER)
    weights = uses.take(is_weight[uses.allocation])
    made = np.flatnonzero(free & run.is_saved & (rows.maker >= 0))
    at, use = join(rows.maker[made], weights.op)
    copy, weight, op = made[at], weights.allocation[use], weights.op[use]
    width = context.strings.map(rows.dtype, item_size, 0)
    has_its_size = (rows.bytes[copy] - _HALF * elements[weight]) // BLOCK_UNIT == 0
    is_like = np.where(elements[copy] > 0, elements[copy] == elements[weight], has_its_size)
    is_explicit = ops_named(trace, CASTS)[op] & (weights.position[use] == 0)
    is_hidden = ~run.usage.in_forward[copy] & (width[weight] > _HALF) & (width[copy] <= _HALF)
    chosen = is_like & (is_explicit | is_hidden)
    copy, weight, op = copy[chosen], weight[chosen], op[chosen]
    # An input of the same size is cast next, and kept for the weight's gradient, if it has one.
    data = uses.take(~is_weight[uses.allocation] & (width[uses.allocation] > _HALF))
    data = data.take(mask_of(op, len(trace.ops))[data.op])
    pair, use = join(op, data.op)
    rivals = scatter_add(pair, elements[data.allocation[use]] == elements[weight[pair]], len(op))
    rivals *= ~_is_frozen(context)[weight]
    alike, first = group_ids(op, weight)
    is_cast = (rank_in_group(alike) == 0) & (scatter_add(alike, 1, len(first))[alike] > rivals)
    copy, first = np.unique(copy[is_cast], return_index=True)
    return copy, weight[is_cast][first]


def _is_frozen(context: FindingContext) -> Mask:
    return ~mask_of(context.table.pairs.parameter, len(context.rows)) & context.trains
