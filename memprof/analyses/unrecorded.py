"""Bounds on a test's peak, from its recording and from counters that see every thread."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memprof.analyses.devices import rows_on
from memprof.analyses.peak import find_peak
from memprof.inference import AllocationTable, Rows
from memprof.trace import BEFORE, Origin


class Counted(NamedTuple):
    """What all threads allocated on one device during a test, by its counter."""

    total: int  # freed or not
    peak: int | None  # None on an accelerator, whose own peak includes other tests


class Excess(NamedTuple):
    """Memory over a limit that only a counter saw, so that it has no categories or lines."""

    subject: str  # such as "The peak"
    device: str
    bytes: int
    limit: int


@dataclass(frozen=True)
class Unrecorded:
    """What a recording lacks on one device, in bytes."""

    total: int  # allocated without the profiler seeing it
    at_once: int  # the most of `total` that can have been alive together
    peak_bound: int  # the highest that the peak can be
    preexisting_used: int  # made before the test, or not by torch, and seen in use
    preexisting_reachable: int  # other preexisting tensors that unrecorded code could have used


def unrecorded(
    used: AllocationTable | None,
    device: str,
    counted: Counted,
    reachable: Mapping[tuple[str, int], int],
) -> Unrecorded:
    """Compares a counter with the recording `used`, which has only what the test allocated or used.

    `reachable` has the bytes of the preexisting storages that the test refers to, by device and
    address. The peak is at most the recorded peak plus all unrecorded allocations, and at most the
    counter's peak plus all the preexisting memory that was used.
    """
    made = recorded_peak = preexisting = mentioned = 0
    addresses: set[int] = set()
    if used is not None:
        rows, traced = rows_on(used, device), used.trace.allocations
        is_made = (traced.origin == Origin.REPORTED) & (traced.start != BEFORE)
        made = int(traced.bytes[is_made & (traced.device == used.strings.find(device))].sum())
        rest = rows.take(~np.isin(rows.id, np.flatnonzero(is_made)))
        preexisting = _peak(used, device, rest.take(rest.origin != Origin.SEEN))
        mentioned = _peak(used, device, rest.take(rest.origin == Origin.SEEN))
        recorded_peak, addresses = _peak(used, device, rows), set(rest.address.tolist())
    total = max(counted.total - made, 0)
    # A tensor that is seen only as an input may be another thread's, which the counter includes.
    preexisting += max(mentioned - total, 0)
    bound, at_once = recorded_peak + total, total
    if counted.peak is not None:
        bound, at_once = min(bound, counted.peak + preexisting), min(total, counted.peak)
    possible = sum(
        size
        for (own, address), size in reachable.items()
        if own == device and address not in addresses
    )
    return Unrecorded(total, at_once, bound, preexisting, possible)


def _peak(table: AllocationTable, device: str, rows: Rows) -> int:
    return find_peak(table, device, rows).bytes if len(rows) else 0
