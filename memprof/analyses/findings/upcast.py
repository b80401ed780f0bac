"""Logits or an upcast of every position, of which little is read."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import chains, words
from memprof.analyses.findings.context import Finding, Release, Scene
from memprof.analyses.findings.holding import name_of
from memprof.graph.matching import ops_named
from memprof.semantics.operators import CASTS, PICKS
from memprof.trace import Category, Ints, Mask
from memprof.trace.columns import marked, total
from memprof.trace.shapes import item_size, view_bytes
from memprof.units import format_size

_LITTLE = 8  # an eighth
_WIDENS = 4  # a head's result is this many times its input, or cutting earlier would gain little


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    rows, run = scene.rows, scene.run
    read, readers = _reading(scene)
    is_wasted = free & (read > 0) & (read * _LITTLE <= rows.bytes) & (rows.maker >= 0)
    is_wasted &= scene.labelled(Category.ACTIVATION) & ~run.is_saved & (scene.elements > 0)
    is_wasted &= ~(run.lives.is_open & scene.is_reused)  # a table, of which more is read later
    for own in scene.groups(is_wasted, rows.frame, rows.op):
        shown = int(own[np.abs(rows.start[own] - scene.peak.time_ns).argmin()])
        elements, ops = int(scene.elements[shown]), [int(rows.maker[shown])]
        if not scene.reads_weight[ops[0]]:  # what leads to it goes too, if nothing else reads that
            carries = (scene.elements == elements) & (readers == 1)
            ops += chains.earlier(scene, ops[0], carries, scene.reads_weight)
        heads = [op for op in ops if chains.widens(scene, op, elements, _WIDENS)]
        casts = [op for op in ops if _upcasts(scene, op)]
        if heads or casts:
            chain = np.flatnonzero(free & chains.made_by(scene, ops, []) & (rows.bytes >= elements))
            size, verb = scene.highest(chain)[0] - int(read[shown]), "upcast" if casts else "made"
            message = (
                f"{words.origin(scene, shown)} is {verb} whole, and only "
                f"{format_size(int(read[shown]))} of it is read."
            )
            fix, effect = _fix(scene, heads, casts), words.bound(scene, chain, size)
            source = words.source(scene, shown)
            alike = np.isin(scene.site, scene.site[chain]) & (rows.bytes >= elements)
            cut = np.flatnonzero(alike)
            kept = np.ceil(rows.bytes[cut] * (read[shown] / rows.bytes[shown])).astype(np.int64)
            release, holder = Release(cut, rows.start[cut], kept), name_of(scene, own)
            yield Finding(
                np.union1d(own, chain), size, source, holder, message, fix, effect, release
            )


def _fix(scene: Scene, heads: list[int], casts: list[int]) -> str:
    frame = int(scene.trace.ops.frame[(heads or casts)[-1]])
    step = "the head" if heads else "the cast"
    place = f" at {source}" if (source := words.source_at(scene, frame)) else ""
    hint = (
        " (in transformers, `logits_to_keep=1`)"
        if heads and words.is_in_library(scene, frame)
        else ""
    )
    return f"Take the slice before {step}{place}{hint}."


def _reading(scene: Scene) -> tuple[Ints, Ints]:
    """How many bytes of each allocation are read, and by how many operators. One that makes and
    writes nothing only takes a view, and one that picks elements reads as much as it gives."""
    trace, uses, count = scene.trace, scene.trace.uses, len(scene.rows)
    results = total(
        trace.allocations.op, trace.allocations.bytes * ~scene.run.lives.is_scratch, len(trace.ops)
    )
    computes = marked(np.append(trace.allocations.op, uses.op[uses.writes > 0]), len(trace.ops))
    given = view_bytes(scene.strings, uses.shape, uses.dtype)
    given = np.where(ops_named(trace, PICKS)[uses.op], np.minimum(given, results[uses.op]), given)
    counts = computes[uses.op] & (uses.writes == 0)
    return total(uses.allocation, given * counts, count), total(uses.allocation, counts, count)


def _upcasts(scene: Scene, op: int) -> bool:
    given, text = chains.first_input(scene, op), scene.strings.text
    if given is None or not CASTS.match(text(scene.trace.ops.name[op]) or ""):
        return False
    made = scene.rows.bytes[scene.rows.maker == op].max(initial=0)
    return bool(made >= 2 * scene.elements[given] * item_size(text(scene.rows.dtype[given]) or ""))
