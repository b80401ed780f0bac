"""The limit on the memory that a file's content may take, in proportion to the file's size.

Compression and references let a few bytes describe gigabytes. So each reader estimates what it is
about to build, and charges that to one `MemoryBudget` before building it.
"""

import os
from dataclasses import fields

import numpy as np

from memprof.errors import FileError, InputError
from memprof.trace import Ints, Trace, pick
from memprof.trace.columns import mask_of
from memprof.trace.nesting import depths
from memprof.units import format_size, parse_size

LIMIT_VARIABLE = "MEMPROF_READ_LIMIT"
ALWAYS_ALLOWED = 512 << 20
MAX_EXPANSION = 2000  # real files expand 2 to 200 times
EVENT_BYTES = 400  # for an event or a stack frame, from its decoding to its row in a table
_DEVICE_BYTES = 1 << 18  # per device, since each is analysed over all the rows
_SHORT_TEXT = 1024  # characters; a text up to this length counts as part of its row


class MemoryBudget:
    """The unused part of one file's memory limit. `file_size` may grow while a pipe is being
    read."""

    def __init__(self, file_size: int) -> None:
        self.file_size = file_size
        self._charged = 0
        override = os.environ.get(LIMIT_VARIABLE)
        try:
            self._override = parse_size(override) if override else None
        except InputError as error:
            raise InputError(f"{LIMIT_VARIABLE}: {error}") from error

    @property
    def limit(self) -> int:
        if self._override is not None:
            return self._override
        return max(ALWAYS_ALLOWED, MAX_EXPANSION * self.file_size)

    def has_room(self, size: int) -> bool:
        return self._charged + size <= self.limit

    def require(self, size: int, what: str) -> None:
        """Raises `FileError` unless `size` more bytes fit. `what` describes them in the message."""
        if self.has_room(size):
            return
        rule = f"{MAX_EXPANSION:,} times the file's size, and at least {ALWAYS_ALLOWED >> 20} MiB"
        raise FileError(
            f"reading stopped at {what}, which would take its memory over the limit of "
            f"{format_size(self.limit)} "
            f"({rule if self._override is None else f'set by {LIMIT_VARIABLE}'}). "
            "The whole file may need far more, and may be damaged. "
            f"If you trust it, set {LIMIT_VARIABLE} to a larger size, such as 16GiB."
        )

    def charge(self, size: int, what: str) -> None:
        """Like `require`, and also deducts the bytes, for memory that stays in use."""
        self.require(size, what)
        self._charged += max(size, 0)


def decoded_json_size(text: bytes) -> int:
    """Estimates the bytes of the Python objects that a JSON text decodes to."""
    containers = 120 * text.count(b"[") + 200 * text.count(b"{")
    return len(text) + containers + 60 * text.count(b",")


def charge_analysis(trace: Trace, budget: MemoryBudget) -> None:
    """Charges for the parts of a trace that are small in the file but large once analysed."""
    devices = int(mask_of(trace.allocations.device, len(trace.strings.texts)).sum())
    budget.charge(devices * _DEVICE_BYTES, f"its {devices:,} devices")
    _charge_repeated_text(trace, budget)


def _charge_repeated_text(trace: Trace, budget: MemoryBudget) -> None:
    """Charges for long strings: a trace stores each once, but result tables repeat it in each
    row."""
    length = np.fromiter(map(len, trace.strings.texts), np.int64, len(trace.strings.texts))
    allocations, ops, calls = trace.allocations, trace.ops, trace.calls

    def longest(codes: Ints) -> int:
        return int(pick(length, codes, 0).max(initial=0))

    def charge(lengths: Ints, copies: int = 1) -> None:
        excess = (lengths - _SHORT_TEXT).clip(0).sum(dtype=float)
        budget.charge(int(excess) * copies, "the long names that its rows repeat")

    # A module's name joins the labels of all the enclosing calls.
    paths = (depths(calls.parent) + 1) * (longest(calls.label) + 1)
    charge(paths)
    charge(paths.max(initial=0, keepdims=True), len(allocations))
    if length.max(initial=0) <= _SHORT_TEXT:
        return
    for name in Trace.table_types():
        table = getattr(trace, name)
        for column in fields(table):
            if "strings" in getattr(column.type, "__metadata__", ()) and column.name != "outline":
                charge(pick(length, getattr(table, column.name), 0))
    for codes in (ops.name, ops.shapes, ops.hierarchy, ops.backend):
        charge(pick(length, pick(codes, allocations.op), 0))
    inherited = (trace.scopes.name, trace.frames.file, calls.name)
    charge(np.array([longest(codes) for codes in inherited]), len(allocations))
