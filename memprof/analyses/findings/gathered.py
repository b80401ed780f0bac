"""Results that a loop gathers whole, to read little of them or to read them only at the end."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, Release, Scene
from memprof.analyses.findings.holding import holder_of
from memprof.analyses.leaks import FEWEST_STEPS, turns_outlived
from memprof.graph.matching import ops_named
from memprof.inference import alive_at
from memprof.semantics.marks import TRAINER_EVALUATION
from memprof.semantics.operators import JOINS, MOVES, RANKS
from memprof.trace import Category, Ints, Mask
from memprof.trace.columns import marked

_LARGE = 4  # a quarter of the peak, which is worth a word even if all of it is read


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    rows, flow, joins = scene.rows, scene.run.flow, ops_named(scene.trace, JOINS)
    for pieces in scene.groups(free & _waits(scene), rows.frame, rows.op):
        joined = flow.results_of(flow.readers_of(marked(pieces, len(rows))) & joins)
        swells = (np.diff(rows.bytes[pieces[joined[pieces]]]) > 0).any()
        if swells or _piles_up(scene, pieces):
            members = np.flatnonzero(free & (np.isin(scene.site, scene.site[pieces]) | joined))
            yield from _finding(scene, pieces, members, joined)


def _waits(scene: Scene) -> Mask:
    """Through later passes of a model that has no use for it. What waits through training steps,
    or is never read, is a leak."""
    rows, uses, ops, starts = scene.rows, scene.trace.uses, scene.trace.ops, scene.passes.start
    is_result = scene.labelled(Category.ACTIVATION, Category.UNKNOWN, Category.TEMPORARY)
    waits = is_result & (rows.maker >= 0) & ~scene.run.is_saved & (scene.passes_outlived > 0)
    is_later = (
        starts.searchsorted(ops.start[uses.op]) > starts.searchsorted(rows.start)[uses.allocation]
    )
    waits &= ~scene.run.usage.used_in(is_later & (ops.call[uses.op] >= 0))
    if len(scene.turn_ends) < FEWEST_STEPS:
        return waits
    outlived = turns_outlived(rows, scene.turn_ends)
    found: Mask = waits & ((outlived == 0) if scene.trains else scene.is_reused)
    return found


def _piles_up(scene: Scene, pieces: Ints) -> bool:
    """They come from more than one earlier pass, unlike what a loop's variable has."""
    own = scene.rows.take(pieces)
    last_pass = scene.passes.start[
        scene.passes.start < own.end[scene.passes_outlived[pieces].argmax()]
    ][-1]
    return len(np.unique(scene.passes.start.searchsorted(own.start[alive_at(own, last_pass)]))) > 1


def _finding(scene: Scene, pieces: Ints, members: Ints, joined: Mask) -> Iterator[Finding]:
    size, ranking = scene.highest(members)[0], _ranking(scene, pieces, members)
    is_cut_short = np.isin(scene.rows.end[pieces], scene.trace.gaps.start).any()
    if not (ranking or is_cut_short or size * _LARGE >= scene.peak.bytes):
        return
    shown, holder = scene.largest(pieces), holder_of(scene, pieces)
    message = (
        f"{holder.subject if holder else 'A loop'} gathers the results of every batch: "
        f"{words.origin(scene, shown)}.{f' Only their {ranking} is used.' if ranking else ''}"
    )
    where = holder.container if holder else "the collection"
    elsewhere = ", or move it with `.cpu()`" if scene.peak.device != "cpu" else ""
    fix = f"Reduce each batch to its `argmax` or a metric before it goes into {where}{elsewhere}."
    if scene.run.usage.made_under(TRAINER_EVALUATION)[shown]:
        fix = "Give `Trainer` a `preprocess_logits_for_metrics` that returns the `argmax`."
    effect = words.bound(scene, members, size)
    release = Release(members, scene.rows.start[members] + ~joined[members])
    source = words.source(scene, shown)
    yield Finding(members, size, source, holder and holder.name, message, fix, effect, release)


def _ranking(scene: Scene, pieces: Ints, members: Ints) -> str | None:
    """The operator that keeps only the best of them, once they are all there."""
    flow, ops, moves = scene.run.flow, scene.trace.ops, ops_named(scene.trace, MOVES)
    own = marked(members, len(scene.rows))
    own |= flow.results_of(flow.downstream(flow.readers_of(own) & moves, moves))
    readers = flow.readers_of(own) & ~moves & (ops.start > scene.rows.start[pieces].max())
    is_only_ranked = readers.any() and ops_named(scene.trace, RANKS)[readers].all()
    return scene.strings.text(ops.name[readers][0]) if is_only_ranked else None
