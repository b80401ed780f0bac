"""Decoding the event list a megabyte at a time.

A chunk is split where one event seems to end and the next to begin. A wrong guess is harmless: a
split inside a string or a nested value leaves invalid JSON, and an earlier point is then tried.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import BinaryIO

import msgspec

from memprof.errors import FileError
from memprof.readers.chrome.repair import repair
from memprof.readers.limits import EVENT_BYTES, MemoryBudget

MAX_EVENT_BYTES = 32 << 20  # of one event, or of the text before or after the events
_CHUNK = 1 << 20
_TRIES = 6
_OPENING = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(rb"\}\s*,\s*\{")
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")
_LAST_COMMA = re.compile(rb"(?<=\})\s*,(?=\s*\])")


class Args(msgspec.Struct, gc=False):
    size: int | None = msgspec.field(default=None, name="Bytes")
    address: int = msgspec.field(default=-1, name="Addr")
    allocated: int = msgspec.field(default=-1, name="Total Allocated")
    reserved: int = msgspec.field(default=-1, name="Total Reserved")
    device_type: int = msgspec.field(default=0, name="Device Type")
    device_index: int = msgspec.field(default=-1, name="Device Id")
    sequence: int = msgspec.field(default=-1, name="Sequence number")
    forward_thread: int = msgspec.field(default=0, name="Fwd thread id")
    shapes: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input Dims")
    dtypes: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Input type")
    hierarchy: str | None = msgspec.field(default=None, name="Module Hierarchy")
    stack: str | None = msgspec.field(default=None, name="Call stack")
    backend: str | None = msgspec.field(default=None, name="Backend")


class Event(msgspec.Struct, gc=False):
    name: str | int | None = None
    cat: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: int | float = 0
    dur: float | None = 0.0
    args: Args | None = None


class _ExactTime(msgspec.Struct, gc=False):
    ts: Decimal = Decimal(0)


_EVENTS = msgspec.json.Decoder(list[Event], strict=False)
_EXACT_TIMES = msgspec.json.Decoder(list[_ExactTime])


class Chunk(msgspec.Struct):
    events: list[Event]
    text: bytes

    def exact_times(self) -> list[int]:
        """Returns the times in nanoseconds, for a file whose times have more digits than a
        float."""
        return [int(each.ts * 1000) for each in _EXACT_TIMES.decode(self.text)]


class EventStream:
    """An iterable of chunks. After iteration, `outside` holds the text around the event list."""

    def __init__(self, stream: BinaryIO, budget: MemoryBudget) -> None:
        self._stream, self._budget = stream, budget
        self._failure = ""
        self.outside = b""
        self.is_truncated = False

    def __iter__(self) -> Iterator[Chunk]:
        buffer = self._skip_header()
        while more := self._stream.read(max(_CHUNK, len(buffer))):
            buffer += more
            for end, resume in islice(_split_points(buffer), _TRIES):
                if decoded := self._decode(b"[%b]" % buffer[:end]):
                    chunk, rest = decoded
                    yield chunk
                    if rest is not None:  # the list ended before the cut
                        self.outside += rest[:-1] + buffer[end:]
                        self.outside += self._stream.read(MAX_EVENT_BYTES)
                        return
                    buffer = buffer[resume:]
                    break
            if len(buffer) > MAX_EVENT_BYTES:
                limit = f"one event is over {MAX_EVENT_BYTES >> 20} MiB"
                raise _damaged(self._failure or limit)
        yield from self._finish(buffer)

    def _skip_header(self) -> bytes:
        buffer = b""
        while not (opening := _OPENING.search(buffer)):
            more = self._stream.read(max(_CHUNK // 16, len(buffer)))
            if not more or len(buffer) > MAX_EVENT_BYTES:
                raise FileError(
                    'it is JSON without a "traceEvents" list, so not a Chrome trace. '
                    "Write one with prof.export_chrome_trace(path)."
                )
            buffer += more
        self.outside = buffer[: opening.start()]
        return buffer[opening.end() :]

    def _finish(self, buffer: bytes) -> Iterator[Chunk]:
        if decoded := self._decode(b"[" + buffer):
            self.outside += decoded[1] or b""
            yield decoded[0]
            return
        self.is_truncated = True
        whole = buffer.rstrip(b", \t\r\n\0")  # a crash can leave a file padded with zeros
        if decoded := self._decode(b"[%b]" % whole):
            yield decoded[0]
            return
        for end, resume in [*islice(_split_points(whole), _TRIES), (0, 0)]:
            if decoded := self._decode(b"[%b]" % whole[:end]):
                # What is left must be the start of an event, not a complete but broken ending.
                if re.search(rb'\}\s*\]\s*(,\s*"\w+"\s*:|\}?\Z)', whole[resume:]):
                    break
                yield decoded[0]
                return
        raise _damaged(self._failure)

    def _decode(self, text: bytes) -> tuple[Chunk, bytes | None] | None:
        """Returns the event list at the start of `text` and any text after it, or None if
        invalid."""
        if len(text) > 4 * _CHUNK:  # as it is after a very long event or header
            self._budget.require(text.count(b"{") * EVENT_BYTES, "its events")
        for fix in (bytes, repair, lambda raw: _LAST_COMMA.sub(b"", raw)):
            text = fix(text)
            try:
                return Chunk(_EVENTS.decode(text), text), None
            except RecursionError:
                raise _damaged("its values are nested hundreds of levels deep") from None
            except msgspec.ValidationError as error:
                self._failure = re.sub(r"\$\[\d+\]\.?", "", str(error))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if trailing := _TRAILING.search(str(error)):
                    end = text.rindex(b"]", 0, int(trailing[1])) + 1
                    return Chunk(_EVENTS.decode(text[:end]), text[:end]), text[end:]
                self._failure = re.sub(r" \(byte \d+\)", "", str(error))
        return None


def _split_points(buffer: bytes) -> Iterator[tuple[int, int]]:
    """Yields, last first, the positions where an event seems to end and the next to start."""
    at = len(buffer)
    while (at := buffer.rfind(b"}", 0, at)) >= 0:
        if between := _BETWEEN.match(buffer, at):
            yield at + 1, between.end() - 1


def _damaged(cause: str) -> FileError:
    return FileError(f"this Chrome trace is damaged ({cause}). Copy or export it again.")
