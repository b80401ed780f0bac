"""Logits and their loss, making much of the peak."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import chains, words
from memprof.analyses.findings.context import Finding, Scene
from memprof.semantics.operators import OVER_CLASSES
from memprof.trace import Category, Mask

_MUCH = 3  # a third of the peak
_WIDENS = 2


def find(scene: Scene, _: Mask) -> Iterator[Finding]:
    """From the head to the loss and back, each operator makes another tensor of that size."""
    rows, is_part, heads = scene.rows, np.zeros(len(scene.rows), bool), []
    for loss in chains.around_the_peak(scene, OVER_CLASSES):
        given = chains.first_input(scene, loss)
        if given is None or not (elements := int(scene.elements[given])):
            continue
        carries, stops = scene.elements >= elements, scene.reads_weight
        before = chains.earlier(scene, loss, carries, stops)
        own = [op for op in before if chains.widens(scene, op, elements, _WIDENS)]
        if own:
            ops = [loss, *before, *chains.later(scene, loss, carries, stops)]
            readers = np.flatnonzero(
                scene.run.flow.readers_of(chains.made_by(scene, ops, []) & carries)
            )
            undone = [op for op in [*ops, *readers.tolist()] if not stops[op]]
            is_part |= chains.made_by(scene, ops, undone) & (rows.bytes >= 2 * elements)
            heads += own
    members = np.flatnonzero(is_part & scene.at_peak & ~scene.labelled(Category.GRADIENT))
    size = scene.size(members)
    if size * _MUCH < scene.peak.bytes or not len(members):
        return
    shown = scene.largest(np.flatnonzero(np.isin(rows.maker, heads) & is_part))
    message = (
        f"The logits and their loss make {size / scene.peak.bytes:.0%} of the peak: "
        f"{words.several(scene, members, shown)}."
    )
    fix = (
        "Run the head and the loss on a chunk of rows at a time, each under `checkpoint`, or use "
        "a fused linear cross-entropy."
    )
    effect = words.bound(scene, members, size)
    yield Finding(members, size, words.source(scene, shown), None, message, fix, effect)
