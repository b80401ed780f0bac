"""Filtering what Python sends over TLS before it is encrypted. This runs in the script's process.

The relay cannot read TLS, so it drops it once there are placeholders. A connection that is filtered
here is marked, and the relay then lets it through. That keeps HTTPS downloads working.
"""

import io
import ssl
from typing import Any
from weakref import WeakKeyDictionary

from memprof.simulation.isolation.outgoing import EMPTY_RESPONSE, Action, OutgoingFilter
from memprof.simulation.result_files import ResultFiles


def install(files: ResultFiles) -> None:
    filters: WeakKeyDictionary[ssl.SSLSocket, OutgoingFilter] = WeakKeyDictionary()
    responses: WeakKeyDictionary[ssl.SSLSocket, io.BytesIO] = WeakKeyDictionary()
    usual: dict[str, Any] = dict(vars(ssl.SSLSocket))

    def do_handshake(self: ssl.SSLSocket, *arguments: Any, **options: Any) -> None:
        if not self.server_side and self not in filters:
            filters[self] = OutgoingFilter(files)
            files.filtered_port(self.getsockname()[1]).touch()
        usual["do_handshake"](self, *arguments, **options)

    def filtered(name: str) -> Any:
        def send(self: ssl.SSLSocket, data: Any, *arguments: Any) -> Any:
            action = filters[self].decide(bytes(data)) if self in filters else Action.SEND
            if action is Action.SEND:
                return usual[name](self, data, *arguments)
            responses.setdefault(self, io.BytesIO(EMPTY_RESPONSE * (action is Action.ANSWER)))
            return len(data)

        return send

    def read(self: ssl.SSLSocket, len: int = 1024, buffer: Any = None) -> Any:
        if (response := responses.get(self)) is None:
            return usual["read"](self, len, buffer)
        if buffer is None:
            return response.read(len)
        return response.readinto(memoryview(buffer)[: len or None])

    methods = {"do_handshake": do_handshake, "send": filtered("send"), "write": filtered("write")}
    for name, method in (methods | {"read": read}).items():
        setattr(ssl.SSLSocket, name, method)
