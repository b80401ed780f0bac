"""The entries and the final blocks of an unpickled snapshot, as columns."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import index, itemgetter
from typing import Any

import numpy as np

from memprof.readers.events import check_range
from memprof.readers.snapshot.stacks import SnapshotStacks
from memprof.trace import NEVER, NONE, Ints, Table, progress

ALLOC, FREE, RESERVE, RELEASE, OOM, _IGNORED = range(6)
_ACTIONS = {
    "alloc": ALLOC,
    "free": FREE,
    "free_requested": FREE,
    "segment_alloc": RESERVE,
    "segment_map": RESERVE,
    "segment_free": RELEASE,
    "segment_unmap": RELEASE,
    "oom": OOM,
}
# Tables for `bytes.translate`, which turn action codes into masks.
_IS_READ = bytes(code != _IGNORED for code in range(256))
_IS_REQUEST = bytes(code in (ALLOC, OOM) for code in range(256))
_NUMBERS = {"time_us": 0, "size": None, "addr": NONE}  # with the value of a missing one
_BATCH = 1024  # entries; few enough to stay in the CPU cache while each field is read


@dataclass(frozen=True, eq=False)
class Entries(Table):
    action: Ints
    device: Ints
    time: Ints
    size: Ints
    address: Ints
    frame: Ints
    operator: Ints
    free: Ints


@dataclass(frozen=True, eq=False)
class FinalBlocks(Table):
    device: Ints
    segment: Ints
    address: Ints
    size: Ints
    requested: Ints  # 0 for a free block
    is_private: Ints
    frame: Ints


def read_history(history: list[dict[str, Any]], device: int, stacks: SnapshotStacks) -> Entries:
    """Empties `history`: its entries are freed fastest while they are still in the CPU cache."""
    # `memory_allocated` drops at the request, but `skip_actions` may have left only the completion.
    has_requests = "free_requested" in map(dict.get, history, repeat("action"))
    actions = _ACTIONS if has_requests else _ACTIONS | {"free_completed": FREE}
    parts, length = [], len(history)
    history.reverse()
    while batch := history[: -_BATCH - 1 : -1]:
        progress.report("reading its history", length - len(history), length)
        del history[-_BATCH:]
        codes = bytes(map(actions.get, _field(batch, "action", ""), repeat(_IGNORED)))
        frames = _field(compress(batch, codes.translate(_IS_REQUEST)), "frames", ())
        stack = stacks.number(list(frames))
        action = np.frombuffer(codes, np.uint8).astype(np.int64)
        batch, action = list(compress(batch, codes.translate(_IS_READ))), action[action != _IGNORED]
        free = np.full(len(batch), NONE)
        for at in np.flatnonzero(action == OOM).tolist() if OOM in codes else ():
            free[at] = index(batch[at].get("device_free", NONE))
        parts.append([action, stack, free, *_numbers(batch)])
    action, stack, free, microseconds, size, address = map(np.concatenate, zip(*parts, strict=True))
    if (size < 0).any() or (np.abs(microseconds) > NEVER // 1000).any():
        raise ValueError("a size or a time is impossible")
    frame, operator = np.full((2, len(action)), NONE)
    requests = np.flatnonzero((action == ALLOC) | (action == OOM))
    frame[requests], operator[requests] = stacks.places(stack)
    time = np.maximum.accumulate(microseconds * 1000)  # the order is more reliable than the clock
    return Entries(action, np.full(len(action), device), time, size, address, frame, operator, free)


def _numbers(entries: list[dict[str, Any]]) -> Iterable[Ints]:
    """Returns the times, the sizes and the addresses."""
    try:
        values = chain.from_iterable(map(itemgetter(*_NUMBERS), entries))
        return _integers(list(values)).reshape(-1, len(_NUMBERS)).T
    except KeyError:
        return [_integers(list(_field(entries, *each))) for each in _NUMBERS.items()]


def _field(entries: Iterable[dict[str, Any]], key: str, missing: object) -> Iterator[Any]:
    return map(dict.get, entries, repeat(key), repeat(missing))


def read_segments(segments: Iterable[tuple[int, Any]], stacks: SnapshotStacks) -> FinalBlocks:
    """Each segment comes with the code of its device's name."""
    rows: list[Any] = []
    frames = []
    for device, segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            address = block.get("address", address)
            details = (block.get("history") or [block])[0]  # torch 2.0 nests these in a history
            requested = block.get("requested_size") or details.get("real_size", block["size"])
            is_live = block["state"] == "active_allocated"
            frames.append(details.get("frames") if is_live else None)
            rows += (
                device,
                segment["address"],
                address,
                block["size"],
                requested if is_live else 0,
                any(segment.get("segment_pool_id") or ()),
            )
            address = (index(address) + index(block["size"])) % 2**64
    frame, _ = stacks.places(stacks.number(frames))
    final = FinalBlocks(*[*(_integers(rows[at::6]) for at in range(6)), frame])
    if (final.size < 0).any() or (final.requested < 0).any():
        raise ValueError("a size is negative")
    check_range(final.device, np.append(final.size, final.requested))
    return final


def _integers(values: list[Any]) -> Ints:
    try:
        return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)
    except struct.error:  # some accelerators use the top bit of an address
        return np.array([index(value) % 2**64 for value in values], np.uint64).view(np.int64)
