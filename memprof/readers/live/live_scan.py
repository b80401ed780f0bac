"""Merges a live-tensor scan, or the tensors of `model=`, into the trace's tables."""

from operator import attrgetter

import numpy as np

from memprof.readers.live.models import ModuleKey, qualified
from memprof.readers.live.objects import LiveScan, StorageRecord
from memprof.readers.live.parts import Location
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
    sizes = _sizes(live_scan.opening)
    counted = _counted(sizes, strings)
    end = np.array([freed.get(location, NEVER) for location in sizes], np.int64)
    return add_counted(allocations, counted.replace(end=end), counted.device == strings.find("cpu"))


def add_model(
    allocations: Allocations, records: list[StorageRecord], end: int, strings: Strings
) -> Allocations:
    """Corrects the sizes of a model's tensors, and adds those that no event refers to."""
    counted = _counted(_sizes(records), strings)
    now = np.full(len(counted), end)
    live = allocation_at(allocations, counted.address, now)
    unmentioned = latest(allocations.address, allocations.start, counted.address, now) == NONE
    # A model that has moved since the recording matches nothing there, and must add nothing.
    unmentioned &= np.isin(counted.device, counted.device[live >= 0])
    counted = counted.take(unmentioned | (pick(allocations.start, live, 0) == BEFORE))
    return add_counted(allocations, counted, counted.device == strings.find("cpu"))


def roles(
    allocations: Allocations,
    records: list[StorageRecord],
    time: int,
    prefixes: dict[ModuleKey, str],
    strings: Strings,
) -> Roles:
    def at(addresses: list[int]) -> Ints:
        return allocation_at(
            allocations, np.array(addresses, np.int64), np.full(len(addresses), time)
        )

    def name_of(record: StorageRecord) -> str | None:
        prefix = prefixes.get(record.root) if record.root else None
        return qualified(prefix, record.name) if prefix and record.name else None

    rank: dict[ModuleKey | None, int] = {root: index for index, root in enumerate(prefixes)}
    named = sorted((each for each in records if each.root in rank), key=lambda e: rank[e.root])
    records = named + [each for each in records if each.root not in rank]
    table = Roles.of(
        allocation=at([each.location[1] for each in records]),
        role=strings.codes(map(attrgetter("role"), records)),
        witness=RoleSource.LIVE,
        time=time,
        name=np.append(
            strings.codes(map(name_of, named)), np.full(len(records) - len(named), NONE)
        ),
        owner=at([each.owner[1] if each.owner else NONE for each in records]),
        shape=strings.codes(map(attrgetter("shape"), records)),
        dtype=strings.codes(map(attrgetter("dtype"), records)),
    )
    return table.take(table.allocation >= 0)


def _sizes(records: list[StorageRecord]) -> dict[Location, int]:
    """Two storages may wrap the same foreign memory. The larger one counts."""
    sizes: dict[Location, int] = {}
    for each in records:
        if sizes.setdefault(each.location, each.bytes) < each.bytes:
            sizes[each.location] = each.bytes
    return sizes


def _counted(sizes: dict[Location, int], strings: Strings) -> Allocations:
    return Allocations.of(
        device=strings.codes([device for device, _ in sizes]),
        bytes=list(sizes.values()),
        start=BEFORE,
        end=NEVER,
        address=[address for _, address in sizes],
        origin=Origin.COUNTED,
    )
