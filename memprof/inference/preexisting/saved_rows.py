"""Keeps the estimated rows that a user labelled, even if the current estimate lacks them."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from memprof.graph.run_index import RunIndex
from memprof.inference.preexisting.rows import inferred_rows, untraced_rows
from memprof.inference.table import Rows, level_at
from memprof.trace import Category, Mask
from memprof.trace.columns import mask_of
from memprof.trace.edits import EstimatedRow, match_rows, with_occurrences


def estimated_rows(run: RunIndex, rows: Rows) -> dict[int, EstimatedRow]:
    """Describes each row that follows the recorded allocations, by its id."""
    ids, decode = np.arange(len(run.trace.allocations), len(rows)), run.strings.decode
    own = rows.take(ids)
    columns = [decode(own.device), own.bytes.tolist(), own.start.tolist(), own.end.tolist()]
    columns += map(decode, (own.category, own.module, own.shape, own.dtype))
    fields = zip(ids.tolist(), zip(*columns, strict=True), strict=True)
    return with_occurrences(EstimatedRow, dict(fields))


def with_saved_rows(run: RunIndex, rows: Rows, saved: Collection[EstimatedRow]) -> Rows:
    """Adds each saved row that `rows` lacks. It replaces an unlabelled estimate of the same size
    and lifetime, or else takes its bytes from the others, so that the device's total holds."""
    if not saved:
        return rows
    present = estimated_rows(run, rows)
    found = match_rows(present, saved)
    if not (missing := [each for each in dict.fromkeys(saved) if each not in found]):
        return rows
    labelled = set(found.values())
    alike = defaultdict(list)
    for number, row in present.items():
        if number not in labelled:
            alike[row[:4]].append(number)
    is_unlabelled = mask_of(
        np.array([n for each in alike.values() for n in each], np.int64), len(rows)
    )
    is_dropped = np.zeros(len(rows), bool)
    for row in missing:
        if candidates := alike[row[:4]]:
            best = next((n for n in candidates if present[n].module == row.module), candidates[0])
            candidates.remove(best)
            is_dropped[best] = True
    columns = dict(zip(EstimatedRow._fields, zip(*missing, strict=True), strict=True))
    texts = ("device", "category", "module", "shape", "dtype")
    added = inferred_rows(
        **{name: columns[name] for name in ("bytes", "start", "end")},
        **{name: run.strings.codes(columns[name]) for name in texts},
        reason=run.strings.code("inferred: by the release that saved this file"),
    )
    for device in np.unique(added.device).tolist():
        added = added.concat(_make_room(run, device, rows, added, is_unlabelled, is_dropped))
    return rows.take(~is_dropped).concat(added)


def _make_room(
    run: RunIndex, device: int, rows: Rows, added: Rows, is_unlabelled: Mask, is_dropped: Mask
) -> Rows:
    """Marks in `is_dropped` the unlabelled rows that no longer fit. Returns new `untraced` rows."""
    totals = run.trace.totals
    time = totals.time[(totals.device == device) & (totals.allocated >= 0)]
    if not len(time) or run.strings.texts[device] == "cpu":
        return Rows.of()
    is_unlabelled = is_unlabelled & (rows.device == device)
    room = level_at(rows.take(is_unlabelled), time) - level_at(
        added.take(added.device == device), time
    )
    is_dropped |= is_unlabelled & (rows.category == run.strings.find(Category.UNTRACED))
    left = int(room.min())
    for number in np.flatnonzero(is_unlabelled & ~is_dropped).tolist():
        is_dropped[number] = rows.bytes[number] > left
        left -= 0 if is_dropped[number] else int(rows.bytes[number])
    room -= level_at(rows.take(is_unlabelled & ~is_dropped), time)
    return untraced_rows(run, device, time, room.clip(0))
