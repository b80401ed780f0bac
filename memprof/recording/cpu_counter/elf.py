"""Redirects a loaded library's calls to a function, through its global offset table."""

import ctypes
import mmap
import os
from functools import cache
from pathlib import Path

import numpy as np

_RTLD_DI_LINKMAP = 2
_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_JMPREL = 2, 5, 6, 7, 8, 23
_SYMBOL_BYTES = 24
_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])


class _LinkMap(ctypes.Structure):
    _fields_ = (("base", ctypes.c_size_t), ("name", ctypes.c_char_p), ("dynamic", ctypes.c_size_t))


class LoadedLibrary:
    """A 64-bit ELF library of this process. Raises OSError if `name` is not loaded."""

    def __init__(self, name: str) -> None:
        self._library = ctypes.CDLL(name, os.RTLD_NOLOAD)
        found = ctypes.POINTER(_LinkMap)()
        handle = ctypes.c_void_p(self._library._handle)
        if _process().dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(found)):
            raise OSError(f"{name} has no link map")
        self._base: int = found.contents.base
        entries = ctypes.cast(found.contents.dynamic, ctypes.POINTER(ctypes.c_uint64 * 2))
        self._dynamic: dict[int, int] = {}
        for tag, value in entries:  # type: ignore[attr-defined]
            if not tag:
                break
            self._dynamic[tag] = value

    def address_of(self, symbol: str) -> int:
        """Raises ValueError if the library lacks the symbol."""
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))

    def call_slot(self, symbol: str) -> int:
        """The address of the pointer through which the library calls `symbol`.

        Raises ValueError if there is no such pointer, as when the linker bound the calls directly.
        """
        wanted = symbol.encode() + b"\0"
        symbols, names = self._table(_DT_SYMTAB), self._table(_DT_STRTAB)
        # The second table, which is far longer, has the calls of a build without a PLT.
        for table, size in ((_DT_JMPREL, _DT_PLTRELSZ), (_DT_RELA, _DT_RELASZ)):
            if table not in self._dynamic:
                continue
            rows = np.frombuffer(_memory(self._table(table), self._dynamic[size]), _RELOCATION)
            rows = rows[rows["symbol"] > 0]
            if not len(rows):
                continue
            count = int(rows["symbol"].max()) + 1
            fields = np.frombuffer(_memory(symbols, count * _SYMBOL_BYTES), "<u4")
            starts = fields.reshape(count, -1)[rows["symbol"], 0]
            text = np.frombuffer(_memory(names, int(starts.max()) + len(wanted)), np.uint8)
            for position, character in enumerate(wanted):
                matches = text[starts + position] == character
                rows, starts = rows[matches], starts[matches]
            if len(rows) == 1:
                return self._base + int(rows["offset"][0])
        raise ValueError(f"{self._library._name} has no entry for {symbol}")

    def _table(self, tag: int) -> int:
        """Returns a table's address. glibc has already added the library's base, and musl has
        not."""
        address = self._dynamic[tag]
        return address if address >= self._base else self._base + address


def write_pointer(slot: int, target: int) -> None:
    """Writes `target` to `slot`, even in a read-only page. Raises OSError if that is refused."""
    is_writable = _is_writable(slot)
    if not is_writable:
        _protect(slot, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.c_size_t.from_address(slot).value = target
    if not is_writable:
        _protect(slot, mmap.PROT_READ)


def _is_writable(address: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(maxsplit=2)
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return b"w" in permissions
    raise OSError(f"{address:#x} is not mapped")


def _protect(address: int, protection: int) -> None:
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    if _process().mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), protection):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
