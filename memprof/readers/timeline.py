"""The files of PyTorch's `export_memory_timeline`, raw and coalesced."""

import msgspec
import numpy as np

from memprof.errors import FileError
from memprof.readers.events import MemoryEvents, check_range, pair
from memprof.readers.limits import MemoryBudget, decoded_json_size
from memprof.trace import (
    BEFORE,
    NEVER,
    NONE,
    Affects,
    Allocations,
    Evidence,
    Ints,
    Note,
    Origin,
    Roles,
    RoleSource,
    Strings,
    Trace,
)
from memprof.trace.columns import run_starts
from memprof.trace.names import DESTROY, NEW_VERSION, PREEXISTING, TIMELINE_FILE_CATEGORIES

_DEVICE = "unknown"
_NOTE = Note(
    "This export_memory_timeline file has its own categories, and no device name, operators, "
    "modules or source lines.",
    Affects.BREAKDOWN,
)
_TOTALS_ONLY = Note(
    "This file has totals only: each row of `allocations` is one level of one category.",
    Affects.NOTHING,
)


def read(content: bytes, budget: MemoryBudget) -> Trace:
    budget.charge(decoded_json_size(content), "its rows")
    try:
        document = msgspec.json.decode(content)
        if len(document) == 2 and all(isinstance(row, list) for row in document[1]):
            return _coalesced(*msgspec.convert(document, tuple[list[int], list[list[int]]]))
        return _raw(msgspec.convert(document, list[tuple[int, int, int, int]]))
    except (msgspec.MsgspecError, RecursionError, TypeError, ValueError) as error:
        raise FileError(
            f"it starts like an export_memory_timeline file, but is damaged or in another format "
            f"({error}). Export it again."
        ) from error


def _raw(rows: list[tuple[int, int, int, int]]) -> Trace:
    time, action, size, category = np.array(rows, np.int64).T
    is_known = np.isin(action, range(PREEXISTING, DESTROY + 1))
    if not (is_known & np.isin(category, range(len(TIMELINE_FILE_CATEGORIES)))).all():
        raise ValueError("an action or a category is unknown")
    # A new version is written as a free and an allocation. Most do not change the category.
    same = (action[:-1] == NEW_VERSION) & (action[1:] == NEW_VERSION) & (size[:-1] < 0)
    same &= (size[:-1] == -size[1:]) & (category[:-1] == category[1:])
    kept = ~(np.append(same, False) | np.append(False, same))
    is_preexisting = (action == PREEXISTING) | (time < 0)
    start = int(time[~is_preexisting].min()) - 1 if not is_preexisting.all() else 0
    # The tensor column carries the category through the sort.
    time = np.where(is_preexisting, start - len(time), time)
    events = MemoryEvents.of(time=time, bytes=size, device=0, tensor=category).take(kept).in_order()
    allocations, _ = pair(events, events.tensor)
    allocations = allocations.replace(
        start=np.where(allocations.start <= start, BEFORE, allocations.start)
    )
    return _trace(allocations, start, int(events.time.max(initial=start)) + 1, (_NOTE,))


def _coalesced(times: list[int], rows: list[list[int]]) -> Trace:
    if not times:
        raise FileError(
            "this export_memory_timeline file holds no memory. It was probably exported for the "
            "wrong device; export it again with the device that ran the model."
        )
    time = np.array([microseconds * 1000 for microseconds in times], np.int64)
    levels = np.array(rows, np.int64).reshape(len(times), len(TIMELINE_FILE_CATEGORIES) + 1)[:, 1:]
    if (levels < 0).any():
        raise ValueError("a total is negative")
    check_range(time, levels.max(axis=0))
    # PyTorch gives memory from before the window the time -1, or repeats the first time for it.
    time = np.maximum.accumulate(np.where(time < 0, time[time >= 0].min(initial=NEVER) - 1, time))
    time = np.where(time >= NEVER - 1, 0, time)
    parts = []
    for category, level in enumerate(levels.T):
        changes = np.flatnonzero(run_starts(level))
        parts.append(
            Allocations.of(
                device=0,
                bytes=level[changes],
                start=np.where(changes == 0, BEFORE, time[changes]),
                end=np.append(time[changes[1:]], NEVER),
                origin=Origin.REPORTED,
                tensor=category,
            )
        )
    allocations = Allocations.of().concat(*parts)
    allocations = allocations.take((allocations.bytes > 0) & (allocations.end > allocations.start))
    return _trace(allocations, int(time[0]), int(time[-1]) + 1, (_NOTE, _TOTALS_ONLY))


def _trace(allocations: Allocations, start: int, end: int, notes: tuple[Note, ...]) -> Trace:
    if not len(allocations):
        raise ValueError("it holds no memory")
    strings = Strings([_DEVICE])
    category: Ints = strings.codes(TIMELINE_FILE_CATEGORIES)[allocations.tensor]
    roles = Roles.of(allocation=np.arange(len(allocations)), role=category, witness=RoleSource.FILE)
    evidence = frozenset({Evidence.TIMES})
    allocations = allocations.replace(tensor=NONE)
    return Trace("timeline", evidence, start, end, strings, allocations, roles=roles, notes=notes)
