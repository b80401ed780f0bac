"""Applying a user's edits to a table, and converting them to and from their saved form.

In memory, a `relabel` names rows by their ids. `trace/edits.py` has the saved form.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from memprof.analyses.windows import window
from memprof.inference import AllocationTable
from memprof.inference.preexisting.saved_rows import estimated_rows
from memprof.predict import Change, predict
from memprof.trace import NONE, Affects, Edit, Note
from memprof.trace.edits import (
    EstimatedRow,
    PredictedRow,
    SavedLabel,
    describe_label,
    describe_predicted,
    match_rows,
)
from memprof.units import format_size

_STEP_COUNT_BYTES = 4  # the scalar that an optimizer keeps beside a weight's other state
_MAX_BYTES = 1 << 60
# An edit that exists only in memory. A file has these sizes in the rows of its labels.
_SAVED_SIZES = "saved_sizes"


def apply_edits(table: AllocationTable, edits: Sequence[Edit]) -> AllocationTable:
    """A prediction needs the whole run with memprof's own labels, so it goes first."""
    table = _predicted(table, edits)
    for kind, arguments in edits:
        if kind not in ("what_if", _SAVED_SIZES):
            edit: Any = {"relabel": _relabel, "window": window}[kind]
            table = edit(table, **arguments)
    return replace(table, is_edited=True) if edits else table


def _predicted(table: AllocationTable, edits: Sequence[Edit]) -> AllocationTable:
    changes = [Change.of(**arguments) for kind, arguments in edits if kind == "what_if"]
    sizes = {k: v for kind, each in edits if kind == _SAVED_SIZES for k, v in each["sizes"].items()}
    return predict(table, Change.combine(changes), sizes) if changes else table


def _relabel(
    table: AllocationTable, ids: list[int], label: str, absent: Sequence[PredictedRow] = ()
) -> AllocationTable:
    """`absent` are labelled rows of an earlier prediction that this one does not have."""
    rows, code, notes = table.rows, table.strings.code, table.notes
    chosen = np.isin(rows.id, ids)
    rows = rows.replace(
        category=np.where(chosen, code(label), rows.category),
        reason=np.where(chosen, code("labelled by the user"), rows.reason),
    )
    if absent:
        size = format_size(sum(each.bytes for each in absent))
        text = f"{len(absent)} tensor(s) labelled `{label}`, {size}, are no longer predicted."
        notes += (Note(text, Affects.BREAKDOWN),)
    return replace(table, rows=rows, notes=notes)


def to_saved(table: AllocationTable, edits: Sequence[Edit]) -> list[Edit]:
    """`table` is the result of these edits."""
    if not any(kind == "relabel" for kind, _ in edits):
        return list(edits)
    estimated, predicted = estimated_rows(table.run_index, table.recorded), _predicted_rows(table)

    def saved(ids: list[int], label: str, absent: Sequence[PredictedRow] = ()) -> Any:
        found = describe_label(ids, label, estimated, predicted)
        found.predicted += absent
        return msgspec.to_builtins(found)

    edits = [each for each in edits if each[0] != _SAVED_SIZES]
    return [(kind, saved(**own) if kind == "relabel" else own) for kind, own in edits]


def labelled_estimates(saved: Sequence[Edit]) -> list[EstimatedRow]:
    """Returns the rows that `inference.build` must keep for these edits."""
    return [row for label in _labels(saved).values() for row in label.estimated]


def from_saved(whole: AllocationTable, saved: Sequence[Edit], keeps_sizes: bool) -> list[Edit]:
    """`whole` is the unedited table, built with `labelled_estimates(saved)`. With `keeps_sizes`, a
    labelled row that is now predicted with another size keeps the saved one."""
    labels, edits = _labels(saved), list(saved)
    ids: dict[EstimatedRow | PredictedRow, int] = {}
    if estimated := labelled_estimates(saved):
        ids.update(match_rows(estimated_rows(whole.run_index, whole.rows), estimated).items())
    if predicted := [row for label in labels.values() for row in label.predicted]:
        present = _predicted_rows(_predicted(whole, saved))
        ids.update((matched := _match_predicted(present, predicted)).items())
        if keeps_sizes and (sizes := _saved_sizes(present, matched)):
            edits.append((_SAVED_SIZES, {"sizes": sizes}))
    for at, each in labels.items():
        found = [ids[row] for row in (*each.estimated, *each.predicted) if row in ids]
        absent = [row for row in each.predicted if row not in ids]
        edits[at] = "relabel", {"ids": each.ids + found, "label": each.label, "absent": absent}
    return edits


def _labels(saved: Sequence[Edit]) -> dict[int, SavedLabel]:
    relabels = ((at, own) for at, (kind, own) in enumerate(saved) if kind == "relabel")
    return {at: msgspec.convert(own, SavedLabel) for at, own in relabels}


def _predicted_rows(table: AllocationTable) -> dict[int, PredictedRow]:
    rows = table.predicted_from
    columns = [rows.copy_of.tolist(), rows.owner.tolist()]
    columns += map(table.strings.decode, (rows.phase, rows.category, rows.module))
    columns += rows.step.tolist(), rows.bytes.tolist()
    return describe_predicted(dict(zip(rows.id.tolist(), zip(*columns, strict=True), strict=True)))


def _saved_sizes(
    present: dict[int, PredictedRow], matched: dict[PredictedRow, int]
) -> dict[int, int]:
    """Returns the saved size of each row that has another now. Rows with the same description get
    it too, labelled or not, so that saving again counts their occurrences as before."""
    saved = {
        present[number][:-1]: row.bytes
        for row, number in matched.items()
        if row.bytes != present[number].bytes
    }
    sizes = {number: saved[row[:-1]] for number, row in present.items() if row[:-1] in saved}
    if sum(sizes.values()) > _MAX_BYTES:
        raise ValueError("its labelled tensors are larger than any device")
    return sizes


def _match_predicted(
    present: dict[int, PredictedRow], wanted: list[PredictedRow]
) -> dict[PredictedRow, int]:
    """Returns the id of each wanted row that is present. A row whose predicted size has changed
    still matches, if the rows with the rest of its description had one size and have one now."""

    def group(row: PredictedRow) -> tuple[Any, ...]:
        is_step_count = row.owner != NONE and row.bytes <= _STEP_COUNT_BYTES
        return *row[:-2], is_step_count

    now, before = (defaultdict[tuple[Any, ...], set[int]](set) for _ in range(2))
    for sizes, rows in ((now, present.values()), (before, wanted)):
        for row in rows:
            sizes[group(row)].add(row.bytes)

    def resized(row: PredictedRow) -> PredictedRow:
        is_unambiguous = len(now[key := group(row)]) == len(before[key]) == 1
        return row._replace(bytes=min(now[key])) if is_unambiguous else row

    ids = {row: number for number, row in present.items()}
    return {row: ids[new] for row in wanted if (new := resized(row)) in ids}
