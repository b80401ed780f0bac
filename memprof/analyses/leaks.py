"""Memory that grows from step to step."""

import numpy as np
import pandas as pd

from memprof.analyses.dataframes import TEXT
from memprof.analyses.devices import choose, rows_on
from memprof.analyses.evidence import require_times
from memprof.analyses.timeline import levels
from memprof.errors import EvidenceError
from memprof.graph.kept import maybe_kept_by_profiler
from memprof.inference import AllocationTable, Rows
from memprof.inference.notes import kept_by_profiler, notes_on_labels
from memprof.semantics.operators import CONCATENATE
from memprof.trace import BEFORE, NONE, Category, Ints, Mask, Origin, pick
from memprof.trace.columns import group_ids, mask_of, scatter_add, scatter_max
from memprof.trace.names import MISSING
from memprof.trace.shapes import BLOCK_SLACK, BLOCK_UNIT, view_bytes

FEWEST_STEPS = 3  # the first step sets things up, and one gain after it is not yet a trend


def leaks(table: AllocationTable, device: object = None) -> pd.DataFrame:
    require_times(table)
    ends = turn_ends(table)
    if len(ends) < FEWEST_STEPS:
        raise EvidenceError(
            f"Too few steps to find leaks: at least {FEWEST_STEPS} are needed, and this profile "
            f"has {len(ends)}. Record more, or mark steps with prof.step() under memprof.record() "
            "or a schedule."
        )
    return gains(table, choose(table, device), ends)


def leak_notes(table: AllocationTable) -> list[str]:
    """The notes that qualify `leaks`, which leaves out what the profiler itself may have kept."""
    run, rows = table.run_index, table.recorded
    unrelated = set(notes_on_labels(run, rows))
    notes = dict.fromkeys([*table.notes, *kept_by_profiler(run, rows, any_size=True)])
    return [note for note in notes if note not in unrelated]


def turn_ends(table: AllocationTable) -> Ints:
    """The ends of steps. Where nothing trains, those of the outermost module's repeated calls."""
    calls = table.trace.calls
    trains = table.run_index.phases.trains()
    if table.has_steps or trains or not len(table.trace.uses) or not len(calls):
        return table.step_ends
    calls = calls.take(
        (calls.parent == NONE) & (calls.start >= table.start) & (calls.end <= table.end)
    )
    return calls.take(calls.label == np.bincount(calls.label, minlength=1).argmax()).end


def gains(table: AllocationTable, device: str, ends: Ints) -> pd.DataFrame:
    """Compares what each line has alive at `ends`, the same point in each turn of a loop."""
    rows = rows_on(table, device)
    crosses = turns_outlived(rows, ends) > 0
    rows = rows.take(crosses & (rows.start > BEFORE) & (rows.origin != Origin.INFERRED))
    group, first = group_ids(rows.source, rows.category)
    per_step = gain_per_step(table, rows, group, ends)
    found = np.flatnonzero(per_step)
    found = found[np.argsort(-per_step[found], kind="stable")]

    def names(column: Ints) -> list[str]:
        return [text or MISSING for text in table.strings.decode(column[first[found]])]

    return pd.DataFrame(
        {
            "source": pd.array(names(rows.source), TEXT),
            "category": pd.array(names(rows.category), TEXT),
            "bytes_per_step": per_step[found],
            "op": pd.array(names(rows.op), TEXT),
        }
    )


def turns_outlived(rows: Rows, ends: Ints) -> Ints:
    return np.searchsorted(ends, rows.end) - np.searchsorted(ends, rows.start)


def gain_per_step(
    table: AllocationTable, rows: Rows, group: Ints, ends: Ints, is_refilled: Mask | bool = False
) -> Ints:
    """For each group of one device's rows, or 0 if it does not leak.

    More bytes alone prove nothing, and nor do more tensors, since batches change in length. A group
    leaks if it adds to what it keeps, or builds each tensor from the last, as `torch.cat` does.
    Rows that are `is_refilled` lie in places that pile up, such as hooks, and need not last.
    """
    groups = int(group.max(initial=NONE)) + 1
    if (rows.device != table.strings.find("cpu")).any():
        rows = rows.replace(bytes=_requested(table, rows))
    is_real = ~np.isin(rows.id, np.flatnonzero(maybe_kept_by_profiler(table.run_index)))
    rows = rows.replace(bytes=rows.bytes * is_real)
    size = np.diff(levels(rows, group, groups, ends))
    count = np.diff(levels(rows.replace(bytes=1), group, groups, ends))
    # A loader's batches last a step or two as well, but then they go.
    lasts, stays = turns_outlived(rows, ends) > 1, rows.end > ends[-1]
    keeps = scatter_add(group, lasts & stays, groups) > scatter_add(group, lasts & ~stays, groups)
    piles_up = _keeps_gaining(count) & (keeps | (scatter_add(group, is_refilled, groups) > 0))
    # A gradient's line is inferred, and may differ between steps. So their number must grow too.
    is_gradient = ~mask_of(group[rows.category != table.strings.find(Category.GRADIENT)], groups)
    piles_up &= ~is_gradient | (count[is_gradient].sum() > 0)
    swells = (size > 0).all(axis=1) & _feeds_itself(table, rows, group, groups, ends)
    # The median is exact for a steady leak, even if the last step was cut short.
    steady = np.sort(size, axis=1)[:, (size.shape[1] - 1) // 2]
    per_step = np.where((size > 0).all(axis=1), steady, size.sum(axis=1) // size.shape[1])
    return np.where(piles_up | swells, per_step.clip(0), 0)


def _requested(table: AllocationTable, rows: Rows) -> Ints:
    """A caching allocator may serve one request with a larger block in each step, or a growing one
    with the same block. The tensor's own size tells, where it is known and is not a view's."""
    size = view_bytes(table.strings, rows.shape, rows.dtype)
    is_whole = (size > 0) & (size <= rows.bytes) & (rows.bytes - size <= BLOCK_SLACK)
    return np.where(is_whole & (rows.bytes <= 2 * size + BLOCK_UNIT), size, rows.bytes)


def _keeps_gaining(change: Ints) -> Mask:
    """Twice or more, without a loss, and still at its usual pace when the recording ends.
    What stops gaining was warming up, or filling a history of fixed length."""
    gains = change > 0
    count = gains.sum(axis=1)
    since_last = np.argmax(gains[:, ::-1], axis=1)
    span = gains.shape[1] - 1 - since_last - np.argmax(gains, axis=1)
    keeps: Mask = (change >= 0).all(axis=1) & (count >= 2) & (since_last * (count - 1) <= span)
    return keeps


def _feeds_itself(table: AllocationTable, rows: Rows, group: Ints, count: int, ends: Ints) -> Mask:
    """From one turn to the next, and not within a line that makes two tensors."""
    uses, ops = table.trace.uses, table.trace.ops
    if not len(uses):  # without data flow, the operator's name is the only sign
        return mask_of(group[rows.op == table.strings.find(CONCATENATE)], count)
    most = int(np.append(rows.id, uses.allocation).max()) + 1
    row = scatter_max(rows.id, np.arange(len(rows)), most)[uses.allocation]
    given, made = pick(group, row), scatter_max(rows.maker, group, len(ops))[uses.op]
    is_earlier = ends.searchsorted(pick(rows.start, row)) < ends.searchsorted(ops.start[uses.op])
    return mask_of(given[(given == made) & is_earlier], count)
