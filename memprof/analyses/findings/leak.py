"""Memory that each step adds to a holder, or leaves in a reference cycle."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.holding import (
    Holder,
    has_grip,
    holder_keys,
    holder_of,
    with_siblings,
)
from memprof.analyses.findings.scene import Finding, Scene
from memprof.analyses.leaks import FEWEST_STEPS, gain_per_step, turns_outlived
from memprof.trace import BEFORE, NONE, Category, Grip, Ints, Mask, pick
from memprof.trace.columns import group_ids
from memprof.units import format_size

_FEWEST_CYCLES = 2  # one may come of an import, or of setting up


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    for found in list(_cycles(scene, free)):
        free[found.rows] = False
        yield found
    if len(scene.turn_ends) >= FEWEST_STEPS:
        yield from _growth(scene, free & ~scene.labelled(Category.OPTIMIZER_STATE))


def _growth(scene: Scene, free: Mask) -> Iterator[Finding]:
    """The newest tensor may still be in the loop's own variable. It goes with the older ones."""
    rows, ends = scene.rows, scene.turn_ends
    outlived = turns_outlived(rows, ends)
    hold = with_siblings(scene, outlived > 1)
    holder = holder_keys(scene, hold)
    key, _ = group_ids(holder, np.where(holder == NONE, rows.source, NONE))
    is_sure = (outlived > 0) | (rows.hold >= 0) & scene.run.lives.is_open
    lasting = np.flatnonzero(free & (outlived > 0) & (rows.start > BEFORE))
    group, first = group_ids(key[lasting])
    gain = gain_per_step(scene.ledger, rows.take(lasting), group, ends)
    for each in np.flatnonzero(gain).tolist():
        made = lasting[group == each]
        is_held = free & (key == key[lasting[first[each]]]) & (holder != NONE) & is_sure
        members = np.union1d(made, np.flatnonzero(is_held))
        size, _ = scene.highest(members)
        if scene.trains or not _is_the_loops_result(scene, made, size):
            yield _gaining(scene, members, size, int(gain[each]), holder_of(scene, members, hold))


def _is_the_loops_result(scene: Scene, made: Ints, size: int) -> bool:
    """Inference collects its answers: more than a join reads them, or they are small and let go."""
    uses, own = scene.trace.uses, scene.rows.take(made)
    makes_next = np.isin(uses.op, own.maker)
    is_later = (
        scene.turn_of(scene.trace.ops.start[uses.op])
        > scene.turn_of(scene.rows.start)[uses.allocation]
    )
    is_later |= scene.trace.ops.call[uses.op] >= 0
    is_read = scene.run.usage.used_in(is_later & ~makes_next)[made]
    is_read &= scene.is_reused[made] & ~scene.run.is_saved[made]
    is_let_go = not scene.run.lives.is_open[made].any() and not scene.matters(size)
    return is_let_go or bool(own.bytes[is_read].sum() * 2 > own.bytes.sum())


def _gaining(scene: Scene, rows: Ints, size: int, gain: int, holder: Holder | None) -> Finding:
    """Where graphs are kept, the line to change is the one that makes the tensor in front."""
    shown, hold = scene.largest(rows), scene.rows.hold[rows]
    fronts = rows[has_grip(scene, hold, Grip.TENSOR_WITH_GRAPH)]
    has_graphs = bool(len(fronts) or has_grip(scene, hold, Grip.GRAPH).any())
    has_graphs |= holder is None and scene.run.has_flow and bool(scene.run.is_saved[shown])
    source = words.source(scene, scene.largest(fronts)) if len(fronts) else None
    message = (
        f"{holder.subject if holder else 'Something'} keeps "
        f"{'tensors with their autograd graphs' if has_graphs else 'tensors'}, "
        f"{format_size(gain)} more each step: {words.origin(scene, shown)}."
    )
    fix = _fix(holder, has_graphs, source)
    return Finding(
        rows, size, source or words.source(scene, shown), holder and holder.name, message, fix
    )


def _fix(holder: Holder | None, has_graphs: bool, source: str | None) -> str:
    where = holder.container if holder else "the list or the variable that keeps them"
    if holder and "in the traceback of" in holder.name:
        return f"Keep `str(error)` in `{holder.variable}`, and not the exception with its frames."
    if holder and holder.is_cache:
        return f"Call `{holder.detail}`, or give that cache a small `maxsize`."
    if has_graphs:
        made = f", made at {source}" if source else ""
        return f"Call `.detach()` or `.item()` on what goes into {where}{made}."
    return (
        f"Keep less in {where}: a number from `.item()`, or only the latest. Or clear it each step."
    )


def _cycles(scene: Scene, free: Mask) -> Iterator[Finding]:
    """The collector may come at any time, so they need not pile up while anyone is looking."""
    rows, holds = scene.rows, scene.trace.holds
    in_cycle = free & has_grip(scene, rows.hold, Grip.CYCLE)
    hold = with_siblings(scene, in_cycle & (pick(holds.expression, rows.hold) >= 0))
    name = pick(holds.variable, hold)
    chosen = np.flatnonzero(in_cycle)
    group, first = group_ids(name[chosen], np.where(name == NONE, rows.source, NONE)[chosen])
    for own in (chosen[group == each] for each in range(len(first))):
        made = rows.take(own[rows.maker[own] >= 0])
        turns = len(np.unique(scene.turn_of(made.start)))
        if turns >= _FEWEST_CYCLES and (holder := holder_of(scene, own, hold)):
            lingers = np.isin(scene.site, scene.site[own[rows.maker[own] >= 0]])
            lingers &= free & (turns_outlived(rows, scene.turn_ends) > 0)
            members = np.union1d(own, np.flatnonzero(lingers))
            yield _in_a_cycle(scene, members, int(made.bytes.sum()) // turns, holder)


def _in_a_cycle(scene: Scene, rows: Ints, gain: int, holder: Holder) -> Finding:
    shown, holds = scene.largest(rows), scene.trace.holds
    message = (
        f"Each step leaves {format_size(gain)} that only a reference cycle holds, until the "
        f"garbage collector comes: {words.origin(scene, shown)}."
    )
    cycle = "An object that held it refers to itself"
    earlier = holds.name[
        np.isin(holds.allocation, rows) & (holds.grip < Grip.GRAPH) & (holds.is_users > 0)
    ]
    if holder.detail:
        cycle = f"`{holder.detail}` leads back to {holder.variable}"
    elif len(earlier):
        cycle = f"It was last seen as {scene.strings.text(earlier[-1])}, which is in a cycle"
    fix = f"{cycle}. Use a weak reference, or clear it after use. Or call `gc.collect()`."
    return Finding(
        rows, scene.highest(rows)[0], words.source(scene, shown), holder.name, message, fix
    )
