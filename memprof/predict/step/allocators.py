"""Replays a step's requests through the caching allocator, for block sizes and reserved memory."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memprof.allocator import Allocator, Block, ExpandableAllocator
from memprof.allocator.caching import SMALL_SEGMENT
from memprof.allocator.configurable import rising_addresses
from memprof.inference import Rows
from memprof.predict.step.history import find_untraced, warm_up_events
from memprof.predict.step.model import Step, Stream
from memprof.trace import BEFORE, NEVER, NONE, Ints, Mask, Origin, Totals, pick
from memprof.trace.columns import group_ids, mask_of, scatter_add, scatter_max
from memprof.trace.shapes import BLOCK_UNIT
from memprof.units import round_up

_AllocatorClass = Callable[[], Allocator]


class ReplayResult(NamedTuple):
    rows: Rows  # the tensors that exist, with the sizes of their blocks
    totals: Totals


class _Replayed(NamedTuple):
    allocator_class: _AllocatorClass
    blocks: Ints  # each row's size
    addresses: Ints
    totals: Totals
    untraced: int  # the bytes of its blocks that a recording would count as untraced


class AllocatorReplay:
    """Replays each device that has a caching allocator, with the allocator class that best matches
    the recording."""

    def __init__(self, recorded: Step) -> None:
        totals = recorded.facts.table.totals
        caching = np.unique(totals.device[totals.reserved > 0]).tolist()
        self._devices = {each: _DeviceReplay(recorded, each) for each in caching}

    def run(self, step: Step) -> ReplayResult:
        """Replays a changed step. An unchanged device keeps its recorded blocks and totals."""
        table, rows = step.facts.table, step.rows()
        is_same = _has_recorded_size(step, rows)
        on_cpu = rows.device == table.strings.find("cpu")
        size = np.where(on_cpu, rows.bytes, -(-rows.bytes // BLOCK_UNIT) * BLOCK_UNIT)
        size = np.where(is_same, pick(table.rows.bytes, step.copy_of), size)
        is_untouched = is_same & (rows.end == rows.start.clip(step.tensors.end))
        is_untouched &= (rows.start == BEFORE) == (pick(table.rows.start, step.copy_of) == BEFORE)
        is_given = is_same & ((rows.start == BEFORE) | (rows.origin == Origin.INFERRED))
        totals = Totals.of()
        for device, replay in self._devices.items():
            own = rows.device == device
            if is_untouched[own].all() and not step.expands_segments:
                recorded = table.totals.take(table.totals.device == device)
                totals = totals.concat(recorded.replace(time=step.clock(recorded.time)))
                continue
            replayed = replay.changed(step, rows)
            size = np.where(own & ~is_given, replayed.blocks, size)
            size[replay.untraced.row] = replayed.untraced
            totals = totals.concat(replayed.totals.replace(device=device))
        in_order = totals.take(np.argsort(totals.time, kind="stable"))
        return ReplayResult(rows.replace(bytes=size).take(step.exists), in_order)

    def has_fixed_segments(self, device: int) -> bool:
        """Returns whether the device has a caching allocator, without expandable segments."""
        replay = self._devices.get(device)
        return replay is not None and replay.unchanged.allocator_class is not ExpandableAllocator

    def reserved_from_empty(self, step: Step, device: int) -> int:
        """Returns the most that a replay reserves, even where `run` keeps the recorded totals."""
        return int(self._devices[device].changed(step, step.rows()).totals.reserved.max())


class _DeviceReplay:
    def __init__(self, recorded: Step, device: int) -> None:
        self._recorded, self._device = recorded, device
        self.untraced = find_untraced(recorded, device)

    def changed(self, step: Step, rows: Rows) -> _Replayed:
        """The untraced bytes that the unchanged replay does not explain are added as they are."""
        kind = ExpandableAllocator if step.expands_segments else self.unchanged.allocator_class
        replayed = self._replay(step, rows, kind)
        rest = max(self.untraced.bytes - self.unchanged.untraced, -replayed.untraced)
        totals = replayed.totals.replace(
            allocated=replayed.totals.allocated + rest,
            reserved=replayed.totals.reserved + round_up(max(rest, 0), SMALL_SEGMENT),
        )
        return replayed._replace(totals=totals, untraced=replayed.untraced + rest)

    @cached_property
    def unchanged(self) -> _Replayed:
        """The replay with the allocator that is most like the recording's.

        Releases of torch differ in which of two equal free blocks they take, and the recorded
        addresses show that. If they do not, the newer way is assumed. Where the source does not say
        whether segments are expandable, the reserved total decides. Padding of 512 bytes or more
        rules those out, since they never give that much.
        """
        step, table = self._recorded, self._recorded.facts.table
        rows = step.rows()
        if table.trace.is_expandable:
            return self._replay(step, rows, ExpandableAllocator)
        own = (rows.device == self._device) & (rows.bytes > 0)
        made = np.flatnonzero(own & (rows.start > BEFORE))
        made = made[np.argsort(rows.start[made], kind="stable")]
        reused = _last_at_same_address(rows.address[made])
        reserved = table.totals.reserved[table.totals.device == self._device].max()

        def agreement(replayed: _Replayed) -> int:
            return int((_last_at_same_address(replayed.addresses[made]) == reused).sum())

        def error(replayed: _Replayed) -> int:
            rest = max(self.untraced.bytes - replayed.untraced, 0)
            return int(abs(replayed.totals.reserved.max() + rest - reserved))

        kinds = _oldest_segment_first, Allocator
        fixed = max((self._replay(step, rows, each) for each in kinds), key=agreement)
        has_slack = (table.rows.bytes - rows.bytes >= BLOCK_UNIT)[own].any()
        if table.trace.is_expandable is not None or has_slack:
            return fixed
        return min(fixed, self._replay(step, rows, ExpandableAllocator), key=error)

    def _replay(self, step: Step, rows: Rows, kind: _AllocatorClass) -> _Replayed:
        table, untraced, count = step.facts.table, self.untraced, len(rows)
        requested, rows = rows.bytes, _as_storages(step, rows)
        own = (rows.device == self._device) & (rows.bytes > 0) & ~mask_of(untraced.row, count)
        size = rows.bytes.tolist() + [untraced.workspace] * len(untraced.first_products)
        stream = step.stream.tolist() + [0] * len(untraced.first_products)
        blocks, addresses = np.zeros((2, len(size)), np.int64)
        allocator, held = kind(), dict[int, Block]()

        def play(events: Ints) -> list[tuple[int, int]]:
            levels = []
            for row in events.tolist():
                if row in held:
                    allocator.free(held.pop(row))
                elif block := allocator.allocate(size[row], stream[row]):
                    held[row], blocks[row], addresses[row] = block, block.size, block.address
                levels.append((allocator.allocated, allocator.reserved))
            return levels

        is_preexisting = own & (rows.start == BEFORE)
        play(warm_up_events(step, rows, own, untraced))
        play(np.setdiff1d(np.flatnonzero(is_preexisting), list(held)))
        first = [(allocator.allocated, allocator.reserved)]
        time, events = _events(rows, own & ~is_preexisting, own & (rows.end < NEVER))
        allocated, reserved = np.array(first + play(events)).T
        totals = Totals.of(
            time=np.append(table.start, time), allocated=allocated, reserved=reserved
        )
        # Only a free reports the size of a preexisting block.
        padded = np.flatnonzero(
            is_preexisting & (rows.end == NEVER) & _has_recorded_size(step, rows)
        )
        unreported = (blocks[padded] - table.rows.bytes[padded]).sum() + blocks[count:].sum()
        sizes = blocks[:count] + requested - rows.bytes  # a storage's first view gets its padding
        return _Replayed(kind, sizes, addresses[:count], totals, int(unreported))


def _oldest_segment_first() -> Allocator:
    """The default allocator from torch 2.13 on."""
    return Allocator(place=rising_addresses())


def _as_storages(step: Step, rows: Rows) -> Rows:
    """Returns the rows with each reduce-scatter's output as its first view, and its other views
    empty."""
    views = np.flatnonzero((step.stream == Stream.REDUCE_SCATTER) & (rows.start > BEFORE))
    output, first = group_ids(rows.start[views])
    size, end = rows.bytes.copy(), rows.end.copy()
    size[views] = 0
    size[views[first]] = scatter_add(output, rows.bytes[views], len(first))
    end[views[first]] = scatter_max(output, rows.end[views], len(first))
    return rows.replace(bytes=size, end=end)


def _has_recorded_size(step: Step, rows: Rows) -> Mask:
    requested = pick(step.facts.requested, step.copy_of)
    found: Mask = (rows.id == step.copy_of) & (rows.bytes == requested)
    return found


def _last_at_same_address(addresses: Ints) -> Ints:
    """Returns for each of a series of allocations the latest earlier one at its address."""
    order, found = np.argsort(addresses, kind="stable"), np.full(len(addresses), NONE)
    is_reused = addresses[order[1:]] == addresses[order[:-1]]
    found[order[1:][is_reused]] = order[:-1][is_reused]
    return found


def _events(rows: Rows, is_allocated: Mask, is_freed: Mask) -> tuple[Ints, Ints]:
    """Returns the times and rows of the events. A row occurs once for its allocation, and again for
    its free."""
    row = np.append(np.flatnonzero(is_freed), np.flatnonzero(is_allocated))
    time = np.append(np.maximum(rows.end, rows.start + 1)[is_freed], rows.start[is_allocated])
    order = np.argsort(time, kind="stable")
    return time[order], row[order]
