"""Turns an allocation table and a change into the predicted allocation table."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from memprof.analyses.devices import devices
from memprof.analyses.evidence import require_flow
from memprof.inference import AllocationTable, Rows
from memprof.inference.pairs import Pairs
from memprof.inference.table import PredictedFrom
from memprof.predict.change import Change
from memprof.predict.changes.first_step import late_optimizer_state
from memprof.predict.left_out_workspaces import workspace_notes
from memprof.predict.step import Step, build_step, caveats
from memprof.predict.step.allocators import AllocatorReplay
from memprof.trace import NONE, Affects, Note, Ooms, pick
from memprof.trace.clock import retimed
from memprof.trace.columns import scatter_max
from memprof.units import format_size

_OUT_OF_MEMORY = "The recording ran out of memory, so the rest of its step is not predicted."
_FIRST_STEP = (
    "The optimizer allocates {size} of state only after the last recorded pass. Later steps hold "
    "that state throughout, so record two steps."
)
_SAVED_SIZES = (
    "Labelled tensors and their repeats keep the size that they were saved with. This release "
    "predicts up to {size} more or less for each, and a further what_if() uses its sizes."
)


def predict(
    table: AllocationTable, change: Change, saved_sizes: Mapping[int, int] | None = None
) -> AllocationTable:
    """`saved_sizes` are the requested bytes, by id, that a file has for its labelled tensors."""
    require_flow(table, "A prediction")
    recorded = build_step(table)
    step = change.apply(recorded.with_caveat(late_optimizer_state(recorded), _FIRST_STEP))
    if saved_sizes:
        step = _with_saved_sizes(step, saved_sizes)
    rows, totals = AllocatorReplay(recorded).run(step)
    notes = [Note(f"Predicted, not measured: the recording was replayed with {change}.")]
    notes += [*step.notes, *workspace_notes(table)]
    for at, device in enumerate(devices(table)):
        lead = f"On {device}: " if at else ""
        found = caveats([step], table.strings.find(device))
        notes += [Note(lead + text, device=device) for text in found]
    notes += [Note(_OUT_OF_MEMORY)] * table.has_failed
    return replace(
        table,
        rows=rows,
        pairs=_pairs(step, rows),
        end=int(step.clock(np.array([table.end]))[0]),
        phases=step.phases,
        steps=retimed(table.steps, step.clock),
        step_ends=step.clock(table.step_ends + 1) - 1,
        scopes=retimed(table.scopes, step.clock),
        gaps=retimed(table.gaps, step.clock),
        totals=totals,
        ooms=Ooms.of(),
        notes=(*notes, *table.notes),
        prediction=str(change),
        predicted_from=_predicted_from(step),
    )


def _with_saved_sizes(step: Step, sizes: Mapping[int, int]) -> Step:
    ids, size = list(sizes), step.tensors.bytes.copy()
    difference = np.abs(size[ids] - list(sizes.values())).max()
    size[ids] = list(sizes.values())
    note = _SAVED_SIZES.format(size=format_size(int(difference)))
    resized = replace(step, tensors=step.tensors.replace(bytes=size))
    return resized.with_note(note, Affects.BREAKDOWN)


def _predicted_from(step: Step) -> PredictedFrom:
    table = step.facts.table
    ids = np.flatnonzero(step.exists & (step.tensors.id >= len(table.rows)))
    ids = ids[np.argsort(step.tensors.start[ids], kind="stable")]
    copy_of, owner = (
        np.where(each[ids] < len(table.trace.allocations), each[ids], NONE)
        for each in (step.copy_of, step.owner)
    )
    own = step.tensors.take(ids)
    return PredictedFrom(
        ids, copy_of, owner, own.phase, own.category, own.module, own.step, own.bytes
    )


def _pairs(step: Step, rows: Rows) -> Pairs:
    """Returns the pairs of weights with their gradients and state. Where several weights share one
    storage, each share scales with that storage."""
    table, pairs = step.facts.table, step.facts.table.pairs
    now = step.tensors.bytes[pairs.other] / step.facts.requested[pairs.other].clip(1)
    size = scatter_max(rows.id, rows.bytes, len(step.tensors))
    added = np.flatnonzero((step.owner >= 0) & step.exists)
    is_whole = pairs.bytes == table.rows.bytes[pairs.other]
    shares = np.where(is_whole, pick(size, pairs.other), pairs.bytes * now)
    kept = pairs.replace(bytes=shares).take(step.exists[pairs.other])
    return kept.concat(Pairs(step.owner[added], added, size[added]))
