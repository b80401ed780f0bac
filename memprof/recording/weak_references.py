"""Makes a tensor free its memory when it dies, although the profiler has a weak reference to it.

The profiler keeps a weak reference to the `TensorImpl` of each operator's inputs. When a tensor
with such a reference dies, torch calls its virtual `release_resources()`, but runs the destructor
only when the last weak reference goes.

The classes below hold other tensors as members, and do not override that method. So their
members stay allocated for as long as the profiler's result exists.

This module gives them the missing override, in their virtual tables. It runs the destructor, as
torch does at that moment when there is no weak reference, and leaves only the object's own bytes to
be deleted later. It cannot be a Python callback: tensors die on threads without the GIL, and while
an exception is being raised, which a callback would lose.

The override stays for the life of the process, since a result keeps its weak references after the
profiler has stopped. Torch never calls it for a tensor without a weak reference.
"""

import ctypes
import mmap
import platform
import struct
import sys
from functools import cache
from pathlib import Path

import torch

from memprof.readers.live import wrappers

_CLASSES = (
    "N2at9functorch17BatchedTensorImplE",  # vmap
    "N2at9functorch13TensorWrapperE",  # grad, vjp and jvp
    "N2at17BatchedTensorImplE",  # is_grads_batched=True and vectorize=True
    "N2at23FunctionalTensorWrapperE",  # functionalize
    "N2at19SparseCsrTensorImplE",  # CSR, CSC, BSR and BSC
    "N2at6native16NestedTensorImplE",  # its sizes, strides and offsets
    "N2at11QTensorImplE",  # its scales and zero points
)
_BASE_CLASS = "N3c1010TensorImplE"
# The first entries of the base class's table, which every subclass has in the same order.
_BASE_METHODS = (
    "_ZN3c1010TensorImplD1Ev",  # the destructor
    "_ZN3c1010TensorImplD0Ev",  # the destructor, and then operator delete
    "_ZN3c1010TensorImpl17release_resourcesEv",
)
_OPERATOR_DELETE = "_ZdlPv"
_RELEASE_ENTRY = 2
_TABLE_HEADER = 16  # the bytes between a table's symbol and its first entry
_DESTROYED_TABLE = 64  # the offset of the destroyed objects' table in the override's page
_Entries = ctypes.c_uint64 * len(_BASE_METHODS)


@cache
def install_release_override() -> None:
    """Installs the override, once for the process.

    On an unknown system or build of torch this does nothing, and `readers.live.wrappers` estimates
    the lifetimes when the result is read.
    """
    # A debug build asserts in the destructor that no weak reference is left.
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or torch.version.debug:
        return
    library = ctypes.CDLL(torch._C.__file__)
    expected = [_address(library, name) for name in _BASE_METHODS]
    base = _virtual_table(library, _BASE_CLASS)
    # As the dynamic linker does, prefer the operator of a preloaded allocator.
    delete = _address(ctypes.CDLL(None), _OPERATOR_DELETE) or _address(library, _OPERATOR_DELETE)
    if base is None or list(base) != expected or delete is None:
        return
    if (override := _load_override(delete)) is None:
        return
    wrappers.destroyed_tables.add(override + _DESTROYED_TABLE)
    for name in _CLASSES:
        table = _virtual_table(library, name)
        # A version of torch that has an override of its own keeps it.
        if table is not None and table[_RELEASE_ENTRY] == base[_RELEASE_ENTRY]:
            _overwrite(ctypes.addressof(table) + 8 * _RELEASE_ENTRY, override)


def _override_code(destroyed_table: int) -> bytes:
    """`this->~TensorImpl(); this->vptr = destroyed_table;` for x86-64, with `this` in rdi."""
    instructions = (
        b"\xf3\x0f\x1e\xfa",  # endbr64
        b"\x57",  # push rdi
        b"\x48\x8b\x07",  # mov rax, [rdi]
        b"\xff\x10",  # call [rax]
        b"\x5f",  # pop rdi
        b"\x48\xb8" + struct.pack("Q", destroyed_table),  # mov rax, destroyed_table
        b"\x48\x89\x07",  # mov [rdi], rax
        b"\xc3",  # ret
    )
    return b"".join(instructions)


def _load_override(delete: int) -> int | None:
    """Returns the address of the override, or None if the system forbids new executable memory.

    The same page has the virtual table of destroyed objects. Their only remaining call is the
    deleting destructor, which is plain `operator delete` there. The page is not a Python object,
    because a profiler's result may be freed after the interpreter has freed its objects.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    page: int = _libc().mmap(None, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    if page == -1:
        return None
    code = _override_code(page + _DESTROYED_TABLE)
    content = code.ljust(_DESTROYED_TABLE, b"\0") + bytes(_Entries(0, delete, 0))
    ctypes.memmove(page, content, len(content))
    return page if _protect(page, mmap.PROT_READ | mmap.PROT_EXEC) else None


def _overwrite(address: int, value: int) -> None:
    """Stores one word in a page that may be read-only. The page stays readable for other
    threads."""
    protection = _protection_at(address)
    if protection is not None and _protect(address, protection | mmap.PROT_WRITE):
        ctypes.c_uint64.from_address(address).value = value
        _protect(address, protection)


def _protection_at(address: int) -> int | None:
    try:
        mappings = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return None
    bits = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
    for mapping in mappings:
        span, permissions, _ = mapping.split(maxsplit=2)
        start, end = (int(edge, 16) for edge in span.split(b"-"))
        if start <= address < end:
            return sum(bits.get(letter, 0) for letter in permissions.decode())
    return None


def _protect(address: int, protection: int) -> bool:
    return bool(_libc().mprotect(address - address % mmap.PAGESIZE, mmap.PAGESIZE, protection) == 0)


def _virtual_table(
    library: ctypes.CDLL, mangled_class: str
) -> ctypes.Array[ctypes.c_uint64] | None:
    address = _address(library, f"_ZTV{mangled_class}")
    return None if address is None else _Entries.from_address(address + _TABLE_HEADER)


def _address(library: ctypes.CDLL, symbol: str) -> int | None:
    try:
        return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))
    except ValueError:
        return None


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    region = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mprotect.argtypes = region
    libc.mmap.argtypes = [*region, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_ssize_t
    return libc
