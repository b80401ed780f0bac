"""The last step's gradients, alive through a forward pass that has no use for them."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, Release, Scene
from memprof.graph.matching import ops_named, scopes_named
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.semantics.operators import ZEROES
from memprof.semantics.optimizers import STEP
from memprof.trace import BEFORE, NEVER, Category, Ints, Mask, pick
from memprof.trace.columns import total
from memprof.trace.nesting import latest

_MESSAGE = "The last step's gradients stay alive through the forward pass"


def find(scene: Scene, free: Mask) -> Iterator[Finding]:
    rows, run = scene.rows, scene.run
    is_gradient = free & scene.labelled(Category.GRADIENT)
    is_gradient &= (rows.hold < 0) | scene.strings.where(rows.holder, lambda name: ".grad" in name)
    zeroes = ops_named(scene.trace, ZEROES) & (run.autograd.node < 0)
    is_zeroed = run.usage.written_by(zeroes)
    yield from _dropped_late(scene, is_gradient & ~is_zeroed)
    own = np.flatnonzero(is_gradient & is_zeroed)
    if len(own) and not _accumulates(scene):
        size, _ = scene.highest(own)
        fix = "Call `optimizer.zero_grad(set_to_none=True)`."
        line = scene.strings.text(run.places.op_source[zeroes][-1])
        yield Finding(
            own,
            size,
            line,
            None,
            f"{_MESSAGE}, filled with zeros.",
            fix,
            words.bound(scene, own, size),
            _unzeroed(scene, own, zeroes),
        )


def _unzeroed(scene: Scene, own: Ints, zeroes: Mask) -> Release:
    """They go when they are first zeroed. What backward would add to one then takes its place."""
    uses, ops = scene.trace.uses, scene.trace.ops
    uses = uses.take(zeroes[uses.op] & (uses.writes > 0))
    added, gradient, node = scene.run.arrivals
    is_added = np.isin(gradient, own) & (added != gradient)
    asked = np.append(own, gradient[is_added])
    since = np.append(np.zeros_like(own), node[is_added])
    zeroing = pick(uses.op, latest(uses.allocation, -uses.op, asked, -since))
    return Release(np.append(own, added[is_added]), pick(ops.start, zeroing, NEVER))


def _dropped_late(scene: Scene, is_gradient: Mask) -> Iterator[Finding]:
    """Gradients that accumulate go on to a backward pass or an update. These go ahead of both."""
    rows, lives, stretches = scene.rows, scene.run.lives, scene.run.phases.stretches
    forward = stretches.take(stretches.name == FORWARD)
    busy = stretches.take(np.isin(stretches.name, (BACKWARD, OPTIMIZER)))
    last_forward, last_busy = (each.start.searchsorted(rows.end) - 1 for each in (forward, busy))
    since, until = pick(forward.start, last_forward, BEFORE), pick(forward.end, last_forward)
    is_spent = is_gradient & (pick(busy.start, last_busy, BEFORE) < since)
    is_spent &= scene.done_at < since
    # One that is never freed must have had its update, and not have outlived the rest of its pass.
    had_update = (pick(busy.name, last_busy) == OPTIMIZER) & (lives.phase == BACKWARD)
    had_update &= ~np.isin(lives.stretch, lives.stretch[is_gradient & ~scene.at_peak])
    is_at_peak = scene.at_peak & (since <= scene.peak.time_ns)
    is_kept = np.where(lives.is_open, had_update & is_at_peak, is_at_peak | (rows.end >= until))
    own = np.flatnonzero(is_spent & is_kept)
    if len(own):
        size = int(total(last_forward[own], rows.bytes[own], len(forward)).max())
        release = Release(own, since[own])
        effect = words.effect(scene.drop(release))
        fix = "Call `optimizer.zero_grad()` right after `optimizer.step()`."
        if not len(scopes_named(scene.trace, STEP)) and scene.trace.source != "snapshot":
            fix = "Drop them once they have served, with `model.zero_grad()` or `del`."
        yield Finding(
            own,
            size,
            _line(scene, int(until[own].max())),
            None,
            f"{_MESSAGE}.",
            fix,
            effect,
            release,
        )


def _accumulates(scene: Scene) -> bool:
    """Then a step's later passes have gradients beside them in any case."""
    phases = scene.run.phases
    return bool((phases.stretches.name == BACKWARD).sum() >= 2 * max(len(phases.updates), 1))


def _line(scene: Scene, time: int) -> str | None:
    """Of the forward pass that ends then. No operator shows where `zero_grad` is."""
    ops, places = scene.trace.ops, scene.run.places
    frame = pick(ops.frame, np.searchsorted(ops.start, [time], "right") - 1)
    caller, source = pick(places.frame_caller, frame)[0], pick(places.frame_source, frame)[0]
    return scene.strings.text(caller if caller >= 0 else source)
