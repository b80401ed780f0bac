"""Measures memory that grows from step to step. `findings/leak.py` decides which growth is a
leak."""

from typing import NamedTuple

import numpy as np

from memprof.analyses.devices import rows_on
from memprof.analyses.timeline import levels
from memprof.inference import AllocationTable, Rows
from memprof.inference.kept_by_profiler import maybe_kept_by_profiler
from memprof.semantics.operators import CONCATENATE
from memprof.trace import BEFORE, NONE, Category, Ints, Mask, Origin, pick
from memprof.trace.columns import group_ids, mask_of, scatter_add, scatter_max
from memprof.trace.shapes import BLOCK_SLACK, BLOCK_UNIT, view_bytes

MIN_STEPS = 3  # the first step sets things up, and one gain after it is not yet a trend
_READ_DIVISOR = 3


class LineGrowth(NamedTuple):
    rows: Rows  # the allocations of the groups that grow
    group: Ints  # for each of `rows`
    bytes_per_step: Ints  # for each group


def iteration_ends(table: AllocationTable) -> Ints:
    """Returns the end times of the steps. If nothing trains and no steps are marked, returns those
    of the calls of the most frequently called outermost module."""
    calls = table.trace.calls
    trains = table.run_index.phases.trains()
    if table.has_steps or trains or not len(table.trace.uses) or not len(calls):
        return table.step_ends
    calls = calls.take(
        (calls.parent == NONE) & (calls.start >= table.start) & (calls.end <= table.end)
    )
    return calls.take(calls.label == np.bincount(calls.label, minlength=1).argmax()).end


def growth_by_line(table: AllocationTable, device: str, ends: Ints) -> LineGrowth:
    """Measures the growth of each source line and category, whether or not it is a leak.

    `ends` are the times to compare: the same point in each iteration of a loop.
    """
    rows = rows_on(table, device)
    crosses = iterations_outlived(rows, ends) > 0
    rows = rows.take(crosses & (rows.start > BEFORE) & (rows.origin != Origin.INFERRED))
    group, _ = group_ids(rows.source, rows.category)
    per_step = steady_growth(table, rows, group, ends)
    grows = per_step[group] > 0
    return LineGrowth(rows.take(grows), group[grows], per_step)


def iterations_outlived(rows: Rows, ends: Ints) -> Ints:
    return np.searchsorted(ends, rows.end) - np.searchsorted(ends, rows.start)


def steady_growth(
    table: AllocationTable, rows: Rows, group: Ints, ends: Ints, is_in_hook: Mask | bool = False
) -> Ints:
    """Returns the bytes per step of each group of one device's rows, or 0 if it does not grow
    steadily.

    More bytes or more tensors alone prove nothing, since batches vary in length. A group grows if
    it adds to the tensors that it keeps, or builds each tensor from the previous one, as
    `torch.cat` does. Rows that are `is_in_hook` need not persist, because the hooks themselves
    accumulate.
    """
    groups = int(group.max(initial=NONE)) + 1
    size = _size_changes(table, rows, group, groups, ends)
    count = np.diff(levels(rows.replace(bytes=1), group, groups, ends))
    # A DataLoader's prefetched batches also last a step or two, but are then freed.
    lasts, stays = iterations_outlived(rows, ends) > 1, rows.end > ends[-1]
    keeps = scatter_add(group, lasts & stays, groups) > scatter_add(group, lasts & ~stays, groups)
    accumulates = _keeps_growing(count) & (keeps | (scatter_add(group, is_in_hook, groups) > 0))
    # A gradient's line is inferred, and may differ between steps. So their number must grow too.
    is_gradient = ~mask_of(group[rows.category != table.strings.find(Category.GRADIENT)], groups)
    accumulates &= ~is_gradient | (count[is_gradient].sum() > 0)
    is_concatenated = (size > 0).all(axis=1)
    if is_concatenated.any():
        is_concatenated &= _is_built_from_previous(table, rows, group, groups, ends)
    return np.where(accumulates | is_concatenated, _typical_gain(size), 0)


def gain_per_step(table: AllocationTable, rows: Rows, group: Ints, ends: Ints) -> Ints:
    """Returns the bytes that each group gains per step, without testing that the gain is steady."""
    return _typical_gain(_size_changes(table, rows, group, int(group.max()) + 1, ends))


def _size_changes(table: AllocationTable, rows: Rows, group: Ints, groups: int, ends: Ints) -> Ints:
    """Returns the change in each group's bytes (rows) between consecutive `ends` (columns)."""
    if (rows.device != table.strings.find("cpu")).any():
        rows = rows.replace(bytes=_requested_bytes(table, rows))
    is_real = ~np.isin(rows.id, np.flatnonzero(maybe_kept_by_profiler(table.run_index)))
    return np.diff(levels(rows.replace(bytes=rows.bytes * is_real), group, groups, ends))


def _typical_gain(change: Ints) -> Ints:
    """Returns the median of each row whose changes are all gains, and otherwise the mean. The
    median is exact for a steady leak, even if the last step was cut short."""
    median = np.sort(change, axis=1)[:, (change.shape[1] - 1) // 2]
    mean = change.sum(axis=1) // change.shape[1]
    return np.where((change > 0).all(axis=1), median, mean).clip(0)


def _requested_bytes(table: AllocationTable, rows: Rows) -> Ints:
    """Returns each tensor's own size where that is known and is not a view's, and otherwise its
    block's. A caching allocator may serve the same request with a larger block in each step, or a
    growing request with the same block."""
    size = view_bytes(table.strings, rows.shape, rows.dtype)
    is_whole = (size > 0) & (size <= rows.bytes) & (rows.bytes - size <= BLOCK_SLACK)
    return np.where(is_whole & (rows.bytes <= 2 * size + BLOCK_UNIT), size, rows.bytes)


def _keeps_growing(change: Ints) -> Mask:
    """Marks the rows of `change` that gain at least twice, never lose, and are still gaining at
    their usual interval when the recording ends. Growth that stops was a warm-up, or a history of
    fixed length filling up."""
    gains = change > 0
    count = gains.sum(axis=1)
    since_last = np.argmax(gains[:, ::-1], axis=1)
    span = gains.shape[1] - 1 - since_last - np.argmax(gains, axis=1)
    keeps: Mask = (change >= 0).all(axis=1) & (count >= 2) & (since_last * (count - 1) <= span)
    return keeps


def _is_built_from_previous(
    table: AllocationTable, rows: Rows, group: Ints, count: int, ends: Ints
) -> Mask:
    """Marks the groups whose tensors are computed from the group's own tensor of an earlier
    iteration. Two tensors that one line makes in the same iteration do not count.

    What is read must be most of what the group keeps. A recurrent state is also computed from the
    last one, but is a small part of the outputs, which grow with the sequence length.
    """
    uses, ops = table.trace.uses, table.trace.ops
    if not len(uses):  # without data flow, the operator's name is the only sign
        return mask_of(group[rows.op == table.strings.find(CONCATENATE)], count)
    most = int(np.append(rows.id, uses.allocation).max()) + 1
    row = scatter_max(rows.id, np.arange(len(rows)), most)[uses.allocation]
    given, made = pick(group, row), scatter_max(rows.maker, group, len(ops))[uses.op]
    is_earlier = ends.searchsorted(pick(rows.start, row)) < ends.searchsorted(ops.start[uses.op])
    carried = np.flatnonzero((given == made) & (given >= 0) & is_earlier)
    viewed = view_bytes(table.strings, uses.shape[carried], uses.dtype[carried])
    read = scatter_max(row[carried], viewed, len(rows), 0)
    size = _requested_bytes(table, rows) * (rows.start <= ends[-2]) * (rows.end > ends[0])
    found: Mask = scatter_add(group, read, count) * _READ_DIVISOR > scatter_add(group, size, count)
    return found
