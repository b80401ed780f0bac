"""Checking what a pickle would allocate, before it is loaded.

The unpickler trusts a pickle's lengths and memo indices, and allocates by them. The bytes of those
opcodes occur inside numbers and text as well, so only a walk over all opcodes can find them.
A regular expression does that walk, and stops at each opcode that needs a check.
"""

import pickletools
import re
from functools import cache

import numpy as np

from memprof.readers.limits import MemoryBudget

_MEMO_ENTRY_BYTES = 16  # the memo is an array of pointers, twice as long as its highest index
_LARGEST_MEMO = _MEMO_ENTRY_BYTES << 32  # unless an index is written as text
_LONG_TEXT_INDEX = re.compile(rb"p[\s\d+_]{10}")
_CHECKED = ("STOP", "LONG_BINPUT", "FRAME")  # as well as opcodes with a length or a line of text
_CHECKED_OPCODE_BYTES = 512  # this bounds their number, and so the time that the checks take
_CHUNK = 1 << 18

_OPCODES = {ord(each.code): each for each in pickletools.opcodes}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# What the unpickler allocates for an opcode, by the first key that occurs in the opcode's name.
_OBJECT_BYTES = {
    "SETITEM": 0,
    "EMPTY_SET": 230,
    "FROZENSET": 230,
    "BUFFER": 200,
    "EMPTY_DICT": 200,
    "EMPTY_LIST": 72,
    "MARK": 72,  # with the list, tuple or dictionary that ends it
    "TUPLE1": 56,
    "TUPLE2": 56,
    "TUPLE3": 56,
    "SHORT_": 64,
    "MEMOIZE": 16,
    "BININT1": 8,
    "BININT": 40,
    "LONG1": 40,
    "BINFLOAT": 32,
    "APPEND": 0,
    "": 12,
}
_COSTS = np.zeros(256, np.int64)
_COSTS[list(_OPCODES)] = [
    next(size for part, size in _OBJECT_BYTES.items() if part in each.name)
    for each in _OPCODES.values()
]


def check_pickle(content: bytes, budget: MemoryBudget) -> None:
    """Raises `FileError` if loading would exceed the budget, and `ValueError` for a damaged pickle.

    A check is skipped if its worst case fits in the budget.
    """
    if not budget.has_room(len(content) * int(_COSTS.max())):
        _require_objects(content, budget)
    if budget.has_room(_LARGEST_MEMO) and not _LONG_TEXT_INDEX.search(content):
        return
    at = 0
    while (harmless := _harmless_opcodes().match(content, at)) and harmless.end() < len(content):
        at = harmless.end() + _checked_size(content, harmless.end(), budget)
        budget.charge(_CHECKED_OPCODE_BYTES, "the objects in its pickle")


@cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    """Matches a run of opcodes that allocate little more than their own bytes."""

    def codes(argument_size: int) -> bytes:
        return re.escape(
            bytes(
                code
                for code, each in _OPCODES.items()
                if (each.arg.n if each.arg else 0) == argument_size and each.name not in _CHECKED
            )
        )

    def text(length_padding: bytes) -> bytes:
        return b"|".join(rb"\x%02x%b.{%d}" % (size, length_padding, size) for size in range(256))

    choices = [b"[%b]%b" % (codes(size), b"." * size) for size in (1, 4, 0, 2, 8)]
    choices += [
        b"[%b](?:%b)" % (codes(pickletools.TAKEN_FROM_ARGUMENT1), text(b"")),
        rb"r...\0",  # a memo index below 2**24
        rb"X(?:%b)" % text(rb"\0\0\0"),  # short text before protocol 4
    ]
    return re.compile(b"(?:%b)*+" % b"|".join(choices), re.DOTALL)


def _require_objects(content: bytes, budget: MemoryBudget) -> None:
    """Requires room for an upper bound on the objects, counting every byte as an opcode."""
    data = np.frombuffer(content, np.uint8)
    parts = (data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK))
    size = sum(int(_COSTS @ np.bincount(part, minlength=256)) for part in parts)
    budget.require(len(content) + size, "the objects in its pickle")


def _checked_size(content: bytes, at: int, budget: MemoryBudget) -> int:
    """Checks the opcode at `at`, and returns its length in bytes including its argument."""
    opcode = _OPCODES.get(content[at])
    if opcode is None or opcode.name in ("STOP", "GLOBAL", "INST"):  # loading goes no further
        return len(content)
    if opcode.name == "LONG_BINPUT":
        _check_memo_index(int.from_bytes(content[at + 1 : at + 5], "little"), content, budget)
        return 5
    if opcode.name == "PUT":
        end = content.index(b"\n", at)
        _check_memo_index(int(content[at + 1 : end]), content, budget)
        return end + 1 - at
    is_frame = opcode.name == "FRAME"
    width = 8 if is_frame else _LENGTH_BYTES.get(opcode.arg.n if opcode.arg else 0)
    if width is None:
        raise ValueError(f"its opcode {opcode.name} is incomplete, or not used by snapshots")
    length = int.from_bytes(content[at + 1 : at + 1 + width], "little")
    if length > len(content) - at:
        budget.require(length, "a length that its pickle declares")
        raise ValueError("it declares more bytes than it has")
    return 1 + width + (0 if is_frame else length)


def _check_memo_index(index: int, content: bytes, budget: MemoryBudget) -> None:
    if index > len(content):
        budget.require(index * _MEMO_ENTRY_BYTES, f"the memo index {index:,} in its pickle")
        raise ValueError("a memo index is higher than its size in bytes")
