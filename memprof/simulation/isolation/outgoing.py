"""Deciding which of the bytes that a script sends may reach a server.

An HTTP request may if it is a download. Anything else cannot be read here, so it may only while
the script has no placeholder values.
"""

import re
from enum import Enum, auto

from memprof.simulation.result_files import ResultFiles

EMPTY_RESPONSE = (
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n"
    b"Connection: close\r\n\r\n{}"
)
_REQUEST = re.compile(rb"([A-Z]{3,10}) (\S+) HTTP/1\.[01]\r\n")
_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)
_CHUNKED = re.compile(rb"\ntransfer-encoding:", re.IGNORECASE)
# Marks memprof's own requests for parts of a Hub file, which may be redirected to any address.
OWN_DOWNLOAD_HEADER = "X-Memprof-Download"
_OWN_DOWNLOAD = re.compile(rf"\n{OWN_DOWNLOAD_HEADER}:".encode(), re.IGNORECASE)
_PROXIED_HOST = re.compile(rb"^\w+://[^/]*")
# A file's name with no number in the query, the Hub's addresses, or a signed link.
_DOWNLOAD = re.compile(
    rb"^[^?]*\.[A-Za-z]\w*(\?\D*)?$|/resolve(-cache)?/|/api/(models|datasets)/"
    rb"|[?&](X-Amz-|X-Goog-)?(Signature|sig)="
)
# Requests with a body that downloads need: the Hub's list of files, and signing in to storage.
_QUERY = re.compile(rb"/api/(models|datasets)/.*/paths-info/|/token$")


class Action(Enum):
    SEND = auto()
    ANSWER = auto()  # with `EMPTY_RESPONSE`, in the server's place
    DROP = auto()


def is_incomplete_request(data: bytes) -> bool:
    return bool(_REQUEST.match(data)) and b"\r\n\r\n" not in data


class OutgoingFilter:
    """For one connection. Once it has withheld something, it drops all that follows."""

    def __init__(self, files: ResultFiles) -> None:
        self._files = files
        self._body_left = 0
        self.is_closed = False

    def decide(self, data: bytes) -> Action:
        if self.is_closed:
            return Action.DROP
        if len(data) <= self._body_left:
            self._body_left -= len(data)
            return Action.SEND
        request, has_placeholders = _REQUEST.match(data), self._files.placeholders.exists()
        if self._admits(request, data, has_placeholders) if request else not has_placeholders:
            return Action.SEND
        self.is_closed = True
        self._files.withheld.touch()
        return Action.ANSWER if request else Action.DROP

    def _admits(self, request: re.Match[bytes], data: bytes, has_placeholders: bool) -> bool:
        method, target = request[1], _PROXIED_HOST.sub(b"", request[2])
        head, end_of_head, body = data.partition(b"\r\n\r\n")
        length = int(found[1]) if (found := _LENGTH.search(head)) else 0
        if not end_of_head or _CHUNKED.search(head) or len(body) > length:
            return False
        if method in (b"POST", b"PUT") and _QUERY.search(target):
            self._body_left = length - len(body)
            return True
        if method not in (b"GET", b"HEAD", b"CONNECT") or length:
            return False
        is_of_a_file = bool(_DOWNLOAD.search(target) or _OWN_DOWNLOAD.search(head))
        return not has_placeholders or method == b"CONNECT" or is_of_a_file
