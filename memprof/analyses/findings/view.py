"""A small view that keeps a large storage."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, Release, Scene
from memprof.analyses.findings.holding import holder_keys, holder_of, is_in_users_hands
from memprof.analyses.timeline import totals
from memprof.trace import BEFORE, NONE, Category, Grip, Ints, Mask, Via, pick
from memprof.trace.columns import greatest, group_ids, marked
from memprof.trace.names import ANY_ITEM
from memprof.trace.nesting import covered
from memprof.trace.shapes import BLOCK_UNIT, view_bytes
from memprof.units import format_size

_SMALL = 3  # times smaller than its storage


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    """The last search found only small views of it, and no operator was given more of it later."""
    rows, holds, uses, ops = scene.rows, scene.trace.holds, scene.trace.uses, scene.trace.ops
    viewed, seen = pick(holds.viewed, rows.hold), pick(holds.time, rows.hold)
    is_view = (
        free & is_in_users_hands(scene, rows.hold) & (viewed * _SMALL <= rows.bytes - BLOCK_UNIT)
    )
    is_view &= ~scene.labelled(Category.PARAMETER, Category.COMMUNICATION, Category.GRADIENT)
    if not is_view.any():
        return
    wide = uses.take(view_bytes(scene.strings, uses.shape, uses.dtype) > viewed[uses.allocation])
    since = greatest(wide.allocation, ops.end[wide.op], len(rows), BEFORE).clip(rows.start)
    is_view &= (since < seen) & ~_has_other_holders(scene, seen) & ~_is_loop_variable(scene)
    wide = wide.take(scene.run.autograd.node[wide.op] < 0)
    cut_by = greatest(wide.allocation, wide.op, len(rows))
    for own in scene.groups(is_view, holder_keys(scene, rows.hold)):
        unseen = rows.take(own).replace(start=since[own], bytes=rows.bytes[own] - viewed[own])
        size = int(totals(unseen, scene.ledger.start)[1].max())
        # A loop's variable may have the view until the next one is taken.
        taken = np.sort(since[own])
        replaced = np.append(taken, taken[-1])[taken.searchsorted(since[own], "right")]
        yield from _finding(scene, Release(own, replaced + 1, viewed[own]), size, cut_by)


def _has_other_holders(scene: Scene, seen: Ints) -> Mask:
    """A graph, or any frame but the one that a search inside a model reads."""
    holds, calls = scene.trace.holds, scene.trace.calls
    by_graph = (holds.grip == Grip.GRAPH) & (holds.time == seen[holds.allocation])
    return marked(holds.allocation[by_graph], len(seen)) | covered(calls.start, calls.end, seen)


def _is_loop_variable(scene: Scene) -> Mask:
    """Each turn replaces it without having used it again. That wants a `del`, and no copy."""
    name, _ = group_ids(scene.rows.holder)
    holds_one = ~scene.strings.where(scene.rows.holder, lambda text: ANY_ITEM in text)
    is_replaced = holds_one & (np.bincount(name)[name] > 1) & (scene.rows.maker >= 0)
    is_carried = marked(name[scene.is_reused], len(name))[name]
    found: Mask = is_replaced & ~is_carried & (scene.passes_outlived < _SMALL)
    return found


def _finding(scene: Scene, release: Release, size: int, cut_by: Ints) -> Iterator[Finding]:
    own = release.rows
    shown, holder = scene.largest(own), holder_of(scene, own)
    if holder is None:
        return
    frame, whole = int(scene.rows.frame[shown]), format_size(int(scene.rows.bytes[shown]))
    if cut_by[shown] != NONE:
        frame, whole = int(scene.trace.ops.frame[cut_by[shown]]), words.tensor(scene, shown)
    shape = scene.strings.text(scene.trace.holds.shape[scene.rows.hold[shown]])
    place = words.line(scene, frame)
    message = (
        f"{holder.subject} is a {shape} view{f' from {place}' if place else ''}, which keeps all "
        f"of its {whole} alive."
    )
    copy = "copy" if holder.via == Via.ARRAY else "clone"
    fix = f"Call `.{copy}()` on the view that goes into {holder.container}."
    source = words.source_at(scene, frame)
    effect = words.bound(scene, own, size)
    yield Finding(own, size, source, holder.name, message, fix, effect, release)
