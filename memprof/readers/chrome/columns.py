"""Turning decoded events into columns, keeping only the events that are relevant to memory."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from memprof.errors import FileError
from memprof.readers.chrome.chunks import Args, Chunk
from memprof.readers.events import MAX_TIME
from memprof.semantics.trace_patterns import FAILURE_EVENT, GRAPH_LAUNCH, MEMORY_EVENT, TORCH_SCOPES
from memprof.trace import Ints, Mask, Table

_EXACT_BELOW = 2**43  # microseconds; up to here a float keeps every nanosecond
_NO_ARGS = Args()


class Kind(IntEnum):
    IGNORED = 0
    OPERATOR = 1
    SCOPE = 2
    PYTHON = 3
    KERNEL = 4
    MEMORY = 5
    OUT_OF_MEMORY = 6
    GRAPH_LAUNCH = 7


_BY_CATEGORY = {
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "user_annotation": Kind.SCOPE,
    "python_function": Kind.PYTHON,
    "kernel": Kind.KERNEL,
}


class Pool(dict[Any, int]):
    """Numbers values in order of first appearance. Looking up a known value runs no Python code."""

    def __init__(self) -> None:
        self.items_seen: list[Any] = []

    def __missing__(self, value: Hashable) -> int:
        self[value] = len(self.items_seen)
        self.items_seen.append(value)
        return self[value]

    def codes(self, values: Iterable[Hashable]) -> Ints:
        return np.fromiter(map(self.__getitem__, values), np.int64)


@dataclass(frozen=True, eq=False)
class Timed(Table):
    name: Ints
    start: Ints
    end: Ints
    process: Ints
    thread: Ints


@dataclass(frozen=True, eq=False)
class Operators(Timed):
    sequence: Ints
    forward_thread: Ints
    shapes: Ints
    dtypes: Ints
    origin: Ints  # hierarchy, stack and backend, as one pooled value


@dataclass(frozen=True, eq=False)
class Requests(Timed):
    size: Ints
    address: Ints
    allocated: Ints
    reserved: Ints
    device_type: Ints
    device_index: Ints


class Columns:
    """Collects chunks. Text columns hold codes of `names` and `values`."""

    def __init__(self) -> None:
        self.names, self.values = Pool(), Pool()
        self.has_kernels = False
        self._categories, self._ids = Pool(), Pool()
        self._name_kinds: list[int] = []
        self._parts: dict[Kind, list[Any]] = {kind: [] for kind in Kind}

    @property
    def has_annotations(self) -> bool:
        return "user_annotation" in self._categories

    def add(self, chunk: Chunk) -> None:
        events = chunk.events
        name = self.names.codes(map(attrgetter("name"), events))
        kind = self._kinds(name, self._categories.codes(map(attrgetter("cat"), events)))
        self.has_kernels |= bool((kind == Kind.KERNEL).any())
        kept = (kind != Kind.IGNORED) & (kind != Kind.KERNEL)
        events, kind = list(compress(events, kept.tolist())), kind[kept]
        start = _start_times(chunk, events, kept)
        duration = np.array(list(map(attrgetter("dur"), events)), float)
        process, thread = (self._id_codes(events, field) for field in ("pid", "tid"))
        end = start + _nanoseconds(np.nan_to_num(duration).clip(0))
        timed = Timed(name[kept], start, end, process, (process << 24) + thread)
        for each in map(Kind, np.unique(kind).tolist()):
            part = timed.take(kind == each)
            if each not in (Kind.SCOPE, Kind.PYTHON):
                args = [e.args or _NO_ARGS for e in compress(events, (kind == each).tolist())]
                part = (self._operators if each == Kind.OPERATOR else _requests)(part, args)
            self._parts[each].append(part)

    def take(self, kind: Kind, empty: Any) -> Any:
        """Removes and returns all events of a kind, by start time with enclosing events first.
        Removing them keeps memory low."""
        table = empty.of().concat(*self._parts.pop(kind))
        return table.take(np.lexsort((-table.end, table.start)))

    def _kinds(self, name: Ints, category: Ints) -> Ints:
        self._name_kinds += map(_kind_by_name, self.names.items_seen[len(self._name_kinds) :])
        by_category = [
            _BY_CATEGORY.get(str(each).lower(), Kind.IGNORED)
            for each in self._categories.items_seen
        ]
        kind = np.array(by_category, np.int64)[category]
        by_name = np.fromiter(map(self._name_kinds.__getitem__, name.tolist()), np.int64)
        # Old traces list torch's own scopes as operators. Their copies on GPU tracks are ignored.
        applies = (by_name >= 0) & ((by_name != Kind.SCOPE) | (kind == Kind.OPERATOR))
        kind = np.where(applies, by_name, kind)
        return np.where(kind == Kind.GRAPH_LAUNCH, Kind.SCOPE, kind)

    def _id_codes(self, events: list[Any], field: str) -> Ints:
        codes = self._ids.codes(map(attrgetter(field), events))
        # One file may spell the same id as 5 and as "5".
        same = [self._ids[str(each)] for each in list(self._ids.items_seen)]
        return np.array(same, np.int64)[codes]

    def _operators(self, timed: Timed, args: list[Args]) -> Operators:
        return Operators(
            **timed.columns(),
            sequence=_column(args, "sequence"),
            forward_thread=_column(args, "forward_thread"),
            shapes=self.values.codes(map(bytes, map(attrgetter("shapes"), args))),
            dtypes=self.values.codes(map(bytes, map(attrgetter("dtypes"), args))),
            origin=self.values.codes(map(attrgetter("hierarchy", "stack", "backend"), args)),
        )


def _kind_by_name(name: object) -> int:
    if not isinstance(name, str) or name.startswith("<built-in"):
        return Kind.IGNORED
    if name in (MEMORY_EVENT, FAILURE_EVENT):
        return Kind.MEMORY if name == MEMORY_EVENT else Kind.OUT_OF_MEMORY
    if GRAPH_LAUNCH.match(name):
        return Kind.GRAPH_LAUNCH
    return Kind.SCOPE if TORCH_SCOPES.match(name) else -1


def _requests(timed: Timed, args: list[Args]) -> Requests:
    if any(each.size is None for each in args):
        raise FileError('a memory event has no "Bytes", so it is damaged. Export it again.')
    names = Requests.names()[len(Timed.names()) :]
    instants = timed.replace(end=timed.start)  # so that sorting keeps ties in the file's order
    return Requests(**instants.columns(), **{name: _column(args, name) for name in names})


def _column(args: list[Args], field: str) -> Ints:
    try:
        return np.fromiter(map(attrgetter(field), args), np.int64, len(args))
    except OverflowError:
        if field != "address":
            raise
        return np.array([each.address % 2**64 for each in args], np.uint64).view(np.int64)


def _start_times(chunk: Chunk, events: list[Any], kept: Mask) -> Ints:
    times = list(map(attrgetter("ts"), events))
    microseconds = np.array(times, float)
    start = _nanoseconds(microseconds)
    if np.abs(microseconds).max(initial=0) >= _EXACT_BELOW and float in set(map(type, times)):
        return np.array(list(compress(chunk.exact_times(), kept.tolist())), np.int64)
    return start


def _nanoseconds(microseconds: Any) -> Ints:
    if not (np.abs(microseconds) < MAX_TIME // 2000).all():
        raise OverflowError("its times are beyond any real clock")
    whole = np.floor(microseconds)
    fraction = np.rint((microseconds - whole) * 1000)
    nanoseconds: Ints = whole.astype(np.int64) * 1000 + fraction.astype(np.int64)
    return nanoseconds
