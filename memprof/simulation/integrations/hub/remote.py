"""Reading parts of a file on the Hub, with the session and the retries of `huggingface_hub`."""

import importlib
import io
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from memprof.simulation.isolation.outgoing import OWN_DOWNLOAD_HEADER

Span = tuple[int, int]  # its first byte, and the one after its last

_CHUNK = 1 << 16
_MAX_GAP = 1 << 12  # spans that are so close share a request
_MAX_WITHOUT_RANGES = 1 << 24
_PARTIAL_CONTENT = 206
_THREADS = 8


class NeedsWholeFile(Exception):
    """No placeholder can stand for this file. The message says why."""


def merged(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1] + gap:
            found[-1] = found[-1][0], max(end, found[-1][1])
        elif start < end:
            found.append((start, end))
    return found


class RemoteFile(io.RawIOBase):
    """`parts` has all that was read, by offset."""

    def __init__(self, url: str, headers: Mapping[str, str], size: int) -> None:
        self._url, self._headers, self.size = url, headers, size
        self._position = 0
        self._has_ranges = True
        self.parts: dict[int, bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self.size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._fetch((self._position, min(self._position + len(buffer), self.size)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def fetch(self, spans: Iterable[Span]) -> None:
        wanted = merged(spans, _MAX_GAP)
        if wanted and not self._has_ranges:
            wanted = [(0, wanted[-1][1])]
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._fetch, wanted))

    def _fetch(self, span: Span) -> bytes:
        start, end = span
        if start >= end:
            return b""
        if not self._has_ranges and end > _MAX_WITHOUT_RANGES:
            raise NeedsWholeFile("the server does not send parts of files")
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers[OWN_DOWNLOAD_HEADER] = "part"
        data = bytearray()
        with _get(self._url, {**self._headers, **headers}) as (status, chunks):
            if status != _PARTIAL_CONTENT and self._has_ranges:
                self._has_ranges = False
                if end > _MAX_WITHOUT_RANGES:
                    return self._fetch(span)
            first = start if status == _PARTIAL_CONTENT else 0
            for chunk in chunks:
                data += chunk
                if status != _PARTIAL_CONTENT and len(data) >= end:
                    break
        if len(data) < end - first:
            raise NeedsWholeFile("the server sent less of it than was asked for")
        part = bytes(data[start - first : end - first])
        self.parts[start] = max(part, self.parts.get(start, b""), key=len)
        return part


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Gives the status and the body. Version 1 of the library went from requests to httpx."""
    utils = importlib.import_module("huggingface_hub.utils")
    timeout = importlib.import_module("huggingface_hub.constants").HF_HUB_DOWNLOAD_TIMEOUT
    if is_httpx := hasattr(utils, "http_stream_backoff"):
        request = utils.http_stream_backoff("GET", url, headers=headers, timeout=timeout)
    else:
        request = utils.http_backoff("GET", url, headers=headers, timeout=timeout, stream=True)
    with request as response:
        utils.hf_raise_for_status(response)
        body = response.iter_bytes if is_httpx else response.iter_content
        yield response.status_code, body(_CHUNK)
