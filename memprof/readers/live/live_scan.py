"""Merging what live objects said, through `record()` or `model=`, into the tables."""

import numpy as np

from memprof.readers.live.objects import LiveScan, Place, Sighting, qualified
from memprof.readers.live.storages import add_counted, allocation_at
from memprof.trace import (
    BEFORE,
    NEVER,
    NONE,
    Allocations,
    Ints,
    Origin,
    Roles,
    Strings,
    Witness,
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
    """Adds what was alive when the window opened, each allocation with the moment it died."""
    deaths = [
        each for each in (live_scan.deaths | marks).items() if each[0] < len(live_scan.watched)
    ]
    died = {
        live_scan.watched[at]: min(max(time, window[0] + 1), window[1] - 1) for at, time in deaths
    }
    sizes = _sizes(live_scan.opening)
    counted = _counted(sizes, strings)
    end = np.array([died.get(place, NEVER) for place in sizes], np.int64)
    return add_counted(allocations, counted.replace(end=end), counted.device == strings.find("cpu"))


def add_model(
    allocations: Allocations, sightings: list[Sighting], end: int, strings: Strings
) -> Allocations:
    """Gives a model's tensors their true sizes, and adds those that no event mentions."""
    counted = _counted(_sizes(sightings), strings)
    now = np.full(len(counted), end)
    live = allocation_at(allocations, counted.address, now)
    unmentioned = latest(allocations.address, allocations.start, counted.address, now) == NONE
    # A model that has moved since the recording matches nothing there, and must add nothing.
    unmentioned &= np.isin(counted.device, counted.device[live >= 0])
    counted = counted.take(unmentioned | (pick(allocations.start, live, 0) == BEFORE))
    return add_counted(allocations, counted, counted.device == strings.find("cpu"))


def roles(
    allocations: Allocations,
    sightings: list[Sighting],
    time: int,
    prefixes: dict[int, str],
    strings: Strings,
) -> Roles:
    def at(addresses: list[int]) -> Ints:
        return allocation_at(
            allocations, np.array(addresses, np.int64), np.full(len(addresses), time)
        )

    rank = {root: index for index, root in enumerate(prefixes)}
    sightings = sorted(sightings, key=lambda each: rank.get(each.root or 0, len(rank)))
    table = Roles.of(
        allocation=at([each.place[1] for each in sightings]),
        role=strings.codes(each.role for each in sightings),
        witness=Witness.LIVE,
        time=time,
        name=strings.codes(
            each.name and qualified(prefixes.get(each.root or 0, ""), each.name)
            for each in sightings
        ),
        owner=at([each.owner[1] if each.owner else NONE for each in sightings]),
        shape=strings.codes(each.shape for each in sightings),
        dtype=strings.codes(each.dtype for each in sightings),
    )
    return table.take(table.allocation >= 0)


def _sizes(sightings: list[Sighting]) -> dict[Place, int]:
    sizes = {each.place: each.bytes for each in sightings}
    # Two storages may wrap the same foreign memory.
    for each in sightings if len(sizes) < len(sightings) else ():
        sizes[each.place] = max(each.bytes, sizes[each.place])
    return sizes


def _counted(sizes: dict[Place, int], strings: Strings) -> Allocations:
    return Allocations.of(
        device=strings.codes(device for device, _ in sizes),
        bytes=list(sizes.values()),
        start=BEFORE,
        end=NEVER,
        address=[address for _, address in sizes],
        origin=Origin.COUNTED,
    )
