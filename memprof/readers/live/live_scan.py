"""Merges a live-tensor scan, or the tensors of `model=`, into the trace's tables."""

from itertools import repeat

import numpy as np

from memprof.readers.live.models import ModuleKey, qualified
from memprof.readers.live.objects import LiveScan, StorageColumns, StorageRecord
from memprof.readers.live.storages import add_counted, allocation_at
from memprof.trace import (
    BEFORE,
    NEVER,
    NONE,
    Allocations,
    Ints,
    Origin,
    Roles,
    RoleSource,
    Strings,
    pick,
)
from memprof.trace.columns import mask_of
from memprof.trace.nesting import latest


def add_opening(
    allocations: Allocations,
    live_scan: LiveScan,
    marks: dict[int, int],
    window: tuple[int, int],
    strings: Strings,
) -> Allocations:
    """Adds the allocations that were alive when the window opened, with the times of their
    frees."""
    frees = [each for each in (live_scan.frees | marks).items() if each[0] < len(live_scan.watched)]
    freed = {
        live_scan.watched[at]: min(max(time, window[0] + 1), window[1] - 1) for at, time in frees
    }
    scanned = live_scan.opening_columns
    counted = _counted(scanned, strings)
    end = np.fromiter(map(freed.get, scanned.sizes, repeat(NEVER)), np.int64, len(counted))
    return add_counted(allocations, counted.replace(end=end), counted.device == strings.find("cpu"))


def add_model(
    allocations: Allocations, scanned: StorageColumns, end: int, strings: Strings
) -> Allocations:
    """Corrects the sizes of a model's tensors, and adds those that no event refers to."""
    counted = _counted(scanned, strings)
    now = np.full(len(counted), end)
    live = allocation_at(allocations, counted.address, now)
    unmentioned = latest(allocations.address, allocations.start, counted.address, now) == NONE
    # A model that has moved since the recording matches nothing there, and must add nothing.
    unmentioned &= np.isin(counted.device, counted.device[live >= 0])
    counted = counted.take(unmentioned | (pick(allocations.start, live, 0) == BEFORE))
    return add_counted(allocations, counted, counted.device == strings.find("cpu"))


def roles(
    allocations: Allocations,
    scanned: StorageColumns,
    time: int,
    prefixes: dict[ModuleKey, str],
    strings: Strings,
) -> Roles:
    def at(address: Ints) -> Ints:
        return allocation_at(allocations, address, np.full(len(address), time))

    def name_of(record: StorageRecord) -> str | None:
        prefix = prefixes.get(record.root) if record.root else None
        return qualified(prefix, record.name) if prefix and record.name else None

    rank: dict[ModuleKey | None, int] = {root: index for index, root in enumerate(prefixes)}
    named = [item for item in scanned.in_modules.items() if item[1].root in rank]
    named.sort(key=lambda item: rank[item[1].root])
    first = np.array([row for row, _ in named], np.int64)
    rest = np.flatnonzero(~mask_of(first, len(scanned.roles)))
    own, code = scanned.roles.take(np.append(first, rest)), strings.codes(scanned.strings.texts)
    table = own.replace(
        allocation=at(own.allocation),
        owner=at(own.owner),
        witness=RoleSource.LIVE,
        time=time,
        name=np.append(strings.codes(name_of(each) for _, each in named), np.full(len(rest), NONE)),
        **{name: pick(code, getattr(own, name)) for name in ("role", "shape", "dtype")},
    )
    return table.take(table.allocation >= 0)


def _counted(scanned: StorageColumns, strings: Strings) -> Allocations:
    return Allocations.of(
        device=strings.codes(scanned.strings.texts)[scanned.device],
        bytes=list(scanned.sizes.values()),
        start=BEFORE,
        end=NEVER,
        address=scanned.address,
        origin=Origin.COUNTED,
    )
