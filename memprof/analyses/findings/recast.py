"""One weight cast again and again, with every copy kept."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, Release, Scene
from memprof.analyses.findings.holding import name_of
from memprof.graph.matching import ops_named
from memprof.graph.phases import FORWARD
from memprof.inference import alive_at
from memprof.semantics.operators import CASTS
from memprof.trace import Category, Ints, Mask
from memprof.trace.columns import group_ids, join, marked, rank_in_group, total
from memprof.trace.shapes import BLOCK_UNIT, item_size

_HALF = 2  # bytes of an element that autocast makes


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    copy, weight = _copies(scene, free)
    if not len(copy):
        return
    _, time = scene.highest(copy)
    is_alive = alive_at(scene.rows.take(copy), time)
    is_spare = rank_in_group(weight[is_alive]) > 0
    spare, spare_of = copy[is_alive][is_spare], weight[is_alive][is_spare]
    if not len(spare):
        return
    size = scene.size(spare)
    worst = int(total(spare_of, scene.rows.bytes[spare], len(scene.rows)).argmax())
    shown = int(spare[spare_of == worst][-1])
    name = scene.strings.text(scene.rows.name[worst]) or "a weight"
    message = (
        f"Weights are cast at each use, and backward keeps every copy: "
        f"{(spare_of == worst).sum() + 1:,} of {name}, {words.tensor(scene, worst)}, at "
        f"{words.line(scene, int(scene.rows.frame[shown]))}."
    )
    fix = "Pass `cache_enabled=True` to `torch.autocast`, and keep one such block around the loop."
    if ops_named(scene.trace, CASTS)[scene.rows.maker[shown]]:
        fix = f"Cast {name} once, ahead of the loop."
    elif _is_frozen(scene)[worst]:
        fix = "Store frozen weights in the lower precision: autocast caches only those that train."
    effect = words.bound(scene, spare, size)
    freed_in = scene.run.phases.stretches.start.searchsorted(scene.rows.end[copy])
    again = copy[rank_in_group(group_ids(weight, freed_in)[0]) > 0]
    release, holder = Release(again, scene.rows.start[again]), name_of(scene, spare)
    yield Finding(copy, size, words.source(scene, shown), holder, message, fix, effect, release)


def cached_casts(scene: Scene) -> tuple[Ints, Ints]:
    """The saved copies that autocast keeps too, each with its weight."""
    copy, weight = _copies(scene, np.ones(len(scene.rows), bool))
    is_cached = ~ops_named(scene.trace, CASTS)[scene.rows.maker[copy]] & ~_is_frozen(scene)[weight]
    return copy[is_cached], weight[is_cached]


def _copies(scene: Scene, free: Mask) -> tuple[Ints, Ints]:
    """Casts, each with its weight. Autocast makes one inside the layer's operator: it has the
    weight's elements at half their size, and only backward sees it."""
    trace, rows, run, elements = scene.trace, scene.rows, scene.run, scene.elements
    uses = trace.uses.take(run.phases.of_op[trace.uses.op] == FORWARD)
    is_weight = scene.labelled(Category.PARAMETER)
    weights = uses.take(is_weight[uses.allocation])
    made = np.flatnonzero(free & run.is_saved & (rows.maker >= 0))
    at, use = join(rows.maker[made], weights.op)
    copy, weight, op = made[at], weights.allocation[use], weights.op[use]
    width = scene.strings.map(rows.dtype, item_size, 0)
    has_its_size = (rows.bytes[copy] - _HALF * elements[weight]) // BLOCK_UNIT == 0
    is_like = np.where(elements[copy] > 0, elements[copy] == elements[weight], has_its_size)
    is_explicit = ops_named(trace, CASTS)[op] & (weights.position[use] == 0)
    is_hidden = ~run.usage.in_forward[copy] & (width[weight] > _HALF) & (width[copy] <= _HALF)
    chosen = is_like & (is_explicit | is_hidden)
    copy, weight, op = copy[chosen], weight[chosen], op[chosen]
    # An input of the same size is cast next, and kept for the weight's gradient, if it has one.
    data = uses.take(~is_weight[uses.allocation] & (width[uses.allocation] > _HALF))
    data = data.take(marked(op, len(trace.ops))[data.op])
    pair, use = join(op, data.op)
    rivals = total(pair, elements[data.allocation[use]] == elements[weight[pair]], len(op))
    rivals *= ~_is_frozen(scene)[weight]
    alike, first = group_ids(op, weight)
    is_cast = (rank_in_group(alike) == 0) & (total(alike, 1, len(first))[alike] > rivals)
    copy, first = np.unique(copy[is_cast], return_index=True)
    return copy, weight[is_cast][first]


def _is_frozen(scene: Scene) -> Mask:
    return ~marked(scene.ledger.pairs.parameter, len(scene.rows)) & scene.trains
