"""Carrying one TCP connection between the script and a server, through the outgoing filter."""

import socket
import threading
from contextlib import suppress
from typing import Any

from memprof.simulation.isolation import outgoing
from memprof.simulation.isolation.outgoing import Action, OutgoingFilter
from memprof.simulation.result_files import ResultFiles

_BUFFER = 1 << 20
_CONNECT_SECONDS = 10
_GREETING_SECONDS = 10  # a client that is silent for so long waits for the server to speak first


class Relay:
    """Listens on a loopback port of its own, to which the script is connected in the server's
    place. Raises OSError if the server cannot be reached.

    Once there are placeholders, the server is contacted only when there is something to send."""

    def __init__(self, family: int, address: tuple[Any, ...], files: ResultFiles) -> None:
        self._family, self._address, self._files = family, address, files
        self._server: socket.socket | None = None
        self._filter = OutgoingFilter(files)
        if not files.placeholders.exists():
            self._server = self._connect()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(_CONNECT_SECONDS)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._run, daemon=True).start()

    def _connect(self) -> socket.socket:
        server = socket.socket(self._family)
        try:
            server.settimeout(_CONNECT_SECONDS)
            server.connect(self._address)
        except OSError:
            server.close()
            raise
        server.settimeout(None)
        return server

    def _run(self) -> None:
        with suppress(OSError):  # either side may hang up at any time
            with self._listener:
                client, (_, port) = self._listener.accept()
            with client:
                self._upload(client, port)
        if self._server:
            self._server.close()

    def _upload(self, client: socket.socket, port: int) -> None:
        download = self._start_download(client) if self._server else None
        mark, is_filtered = self._files.filtered_port(port), False
        while data := self._receive(client):
            if not is_filtered and mark.exists():
                mark.unlink()  # another connection may get the same port
                is_filtered = True
            action = Action.SEND if is_filtered else self._filter.decide(data)
            if action is Action.SEND:
                self._server = self._server or self._connect()
                download = download or self._start_download(client)
                self._server.sendall(data)
                continue
            with suppress(OSError):  # this has been done before
                client.sendall(outgoing.EMPTY_RESPONSE * (action is Action.ANSWER))
                client.shutdown(socket.SHUT_WR)
        if self._server and download:
            self._server.shutdown(socket.SHUT_RDWR if self._filter.is_closed else socket.SHUT_WR)
            download.join()

    def _receive(self, client: socket.socket) -> bytes:
        if self._server is None and not self._filter.is_closed:
            client.settimeout(_GREETING_SECONDS)
            try:
                client.recv(1, socket.MSG_PEEK)
            except TimeoutError:
                client.shutdown(socket.SHUT_WR)
            client.settimeout(None)
        data = client.recv(_BUFFER)
        while outgoing.is_incomplete_request(data) and (more := client.recv(_BUFFER)):
            data += more
        return data

    def _start_download(self, client: socket.socket) -> threading.Thread:
        def download(server: socket.socket) -> None:
            with suppress(OSError):
                while data := server.recv(_BUFFER):
                    client.sendall(data)
            with suppress(OSError):
                client.shutdown(socket.SHUT_WR)

        thread = threading.Thread(target=download, args=[self._server], daemon=True)
        thread.start()
        return thread
