"""Opening a file as plain bytes: unpacked, without a byte-order mark, and within limits."""

import bz2
import codecs
import gzip
import io
import lzma
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from memprof.errors import FileError
from memprof.readers.limits import MemoryBudget

Progress = Callable[[int, int], None]  # bytes of the file read so far, and its size

MAX_WHOLE_BYTES = 8 << 30  # for the formats that cannot be streamed
MAX_PACKING_RATIO = 500  # real traces unpack to between 10 and 100 times their size
_ALWAYS_UNPACKED = 64 << 20
_CHUNK = 1 << 20
UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh": bz2.open,
}


class _Counted:
    """Counts the bytes read from a file, since a pipe cannot tell its position."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.position = 0

    def read(self, size: int) -> bytes:
        chunk = self._file.read(size)
        self.position += len(chunk)
        return chunk

    read1 = read


class _Plain(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, progress: Progress | None) -> None:
        self._file, self._progress = _Counted(file), progress
        self._size = os.fstat(file.fileno()).st_size
        self.budget = MemoryBudget(self._size)
        head = file.peek(8)
        unpack = next((each for mark, each in UNPACKERS.items() if head.startswith(mark)), None)
        self._source: Any = unpack(self._file) if unpack else self._file
        self._unpacked = 0
        self._utf16: codecs.IncrementalDecoder | None = None
        first = self._next()
        if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell writes it
            self._utf16 = codecs.getincrementaldecoder("utf-16")(errors="replace")
            first = self._utf16.decode(first).encode()
        self._ready = memoryview(first.removeprefix(codecs.BOM_UTF8))

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._ready:
            self._ready = memoryview(self._next())
        count = min(len(target), len(self._ready))
        target[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _next(self) -> bytes:
        try:
            chunk: bytes = self._source.read1(_CHUNK)
        except EOFError:  # the packer was killed; the reader will find its input cut short
            return b""
        self._unpacked += len(chunk)
        position = self._file.position
        self.budget.file_size = max(self._size, position)
        if self._unpacked > max(_ALWAYS_UNPACKED, MAX_PACKING_RATIO * position):
            raise FileError(
                f"it unpacks to over {MAX_PACKING_RATIO} times its size, which no real trace "
                "does. If you trust it, unpack it first."
            )
        if self._progress:
            self._progress(position, self._size)
        return self._utf16.decode(chunk).encode() if self._utf16 else chunk


@contextmanager
def open_plain(path: Path, progress: Progress | None = None) -> Iterator[tuple[Any, MemoryBudget]]:
    """The file's plain bytes, and the memory that its content may take."""
    with path.open("rb") as file, io.BufferedReader(_Plain(file, progress), 1 << 16) as stream:
        yield stream, stream.raw.budget


def read_whole(stream: BinaryIO) -> bytes:
    whole = io.BytesIO()
    while chunk := stream.read(_CHUNK):
        if whole.write(chunk) and whole.tell() > MAX_WHOLE_BYTES:
            raise FileError(
                f"it unpacks to over {MAX_WHOLE_BYTES >> 30} GiB, the limit for its format. "
                "Record fewer steps."
            )
    return whole.getvalue()
