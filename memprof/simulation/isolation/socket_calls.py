"""Handling the system calls by which a script reaches another program.

Its own processes talk to each other freely, and host names are looked up as usual. Other TCP
connections go through a relay, other datagrams are dropped, and other Unix sockets refuse.
"""

import errno
import os
import re
import socket
import struct
from contextlib import suppress
from pathlib import Path

from memprof.simulation.isolation.file_calls import FileCalls
from memprof.simulation.isolation.overlay import Overlay
from memprof.simulation.isolation.ptrace import Call, Rule
from memprof.simulation.isolation.relay import Relay
from memprof.simulation.result_files import ResultFiles

_CONNECT, _SENDTO, _SENDMSG, _BIND, _LISTEN, _SENDMMSG = 42, 44, 46, 49, 50, 307
_DNS_PORT, _LONGEST_PATH, _LISTENING = 53, 107, "0A"
_NAME_SERVICES = re.compile(r"/run/(nscd|\.nscd|systemd/(resolve|userdb))|/var/lib/sss/")
_ADDRESS_BYTES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


class SocketCalls:
    def __init__(self, overlay: Overlay, file_calls: FileCalls, files: ResultFiles) -> None:
        self._overlay, self._file_calls, self._files = overlay, file_calls, files
        self._own_listeners: set[int] = set()  # by inode
        self._own_names: set[bytes] = set()  # of abstract Unix sockets
        self._open_folders: dict[str, int] = {}
        self._discarding: socket.socket | None = None

    def rules(self) -> dict[int, Rule]:
        return {
            _BIND: Rule(self._bind),
            _LISTEN: Rule(self._listen),
            _CONNECT: Rule(self._connect),
            _SENDTO: Rule(self._send_to, 4),
            _SENDMSG: Rule(self._send_message),
            _SENDMMSG: Rule(self._send_message),
        }

    def _listen(self, call: Call) -> None:
        self._own_listeners.add(os.stat(call.descriptor(0)).st_ino)

    def _bind(self, call: Call) -> None:
        address = call.read(call.arguments[1], call.integer(2))
        if _family(address) != socket.AF_UNIX:
            return
        if path := _path(address):
            entry, _ = self._file_calls.find(call, path, follows_link=False)
            if not entry.is_direct:
                self._use_path(call, 1, self._overlay.writable(entry, keeps_content=False))
        else:
            self._own_names.add(address)

    def _connect(self, call: Call) -> None:
        address = call.read(call.arguments[1], call.integer(2))
        family = _family(address)
        if family == socket.AF_UNIX:
            self._reach_unix(call, 1, address)
        elif family in _ADDRESS_BYTES and _port(address) != _DNS_PORT:
            host = socket.inet_ntop(family, address[_ADDRESS_BYTES[family]])
            target = host, _port(address)
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(target)  # sends nothing, and fails if there is no route
                is_local = route.getsockname()[0] == route.getpeername()[0]
            if not os.getxattr(call.descriptor(0), "system.sockprotoname").startswith(b"TCP"):
                self._use_loopback(call, family, self._discarding_port())
            elif not ((is_local or host.startswith("127.")) and self._is_own_port(target[1])):
                self._use_loopback(call, family, Relay(family, target, self._files).port)

    def _send_to(self, call: Call) -> None:
        address = call.read(call.arguments[4], call.integer(5))
        if _family(address) == socket.AF_UNIX:
            self._reach_unix(call, 4, address)
        elif self._withholds(address):
            call.answer(call.arguments[2])

    def _send_message(self, call: Call) -> None:
        name, size, parts, count = struct.unpack("QI4xQQ", call.read(call.arguments[1], 32))
        if name and self._withholds(call.read(name, size)):
            sizes = [size for _, size in struct.iter_unpack("QQ", call.read(parts, 16 * count))]
            call.answer(sum(sizes) if call.number == _SENDMSG else call.integer(2))

    def _withholds(self, address: bytes) -> bool:
        family = _family(address)
        if family == socket.AF_UNIX or (family in _ADDRESS_BYTES and _port(address) != _DNS_PORT):
            self._files.withheld.touch()
            return True
        return False

    def _is_own_port(self, port: int) -> bool:
        """Raises ConnectionRefusedError if nothing on this machine listens there yet."""
        rows: list[list[str]] = []
        for table in ("tcp", "tcp6"):
            with suppress(FileNotFoundError):
                rows += map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
        ending = f":{port:04X}"
        inodes = {int(row[9]) for row in rows if row[1].endswith(ending) and row[3] == _LISTENING}
        if not inodes:
            raise OSError(errno.ECONNREFUSED, "")
        return inodes <= self._own_listeners

    def _discarding_port(self) -> int:
        if self._discarding is None:
            self._discarding = socket.socket(type=socket.SOCK_DGRAM)
            self._discarding.bind(("127.0.0.1", 0))
        return int(self._discarding.getsockname()[1])

    def _use_loopback(self, call: Call, family: int, port: int) -> None:
        address = struct.pack("H", family) + struct.pack("!H", port)
        if family == socket.AF_INET:
            address += socket.inet_pton(family, "127.0.0.1") + bytes(8)
        else:
            address += bytes(4) + socket.inet_pton(family, "::ffff:127.0.0.1") + bytes(4)
        call.point_at(1, address)
        call.arguments[2] = len(address)

    def _reach_unix(self, call: Call, index: int, address: bytes) -> None:
        if path := _path(address):
            entry, _ = self._file_calls.find(call, path)
            place = os.path.realpath(entry.content) if entry.is_direct else entry.content
            if place.startswith(self._overlay.scratch):
                self._use_path(call, index, place)
                return
            if not os.path.exists(place) or _NAME_SERVICES.search(place):
                return
        elif address in self._own_names:
            return
        self._files.withheld.touch()
        raise OSError(errno.ECONNREFUSED, "")

    def _use_path(self, call: Call, index: int, path: str) -> None:
        """A path that is too long for a socket is given through an open descriptor."""
        if len(os.fsencode(path)) > _LONGEST_PATH:
            folder, name = os.path.split(path)
            if folder not in self._open_folders:
                self._open_folders[folder] = os.open(folder, os.O_PATH)
            path = f"/proc/{os.getpid()}/fd/{self._open_folders[folder]}/{name}"
        address = struct.pack("H", socket.AF_UNIX) + os.fsencode(path)
        call.point_at(index, address)
        call.arguments[index + 1] = len(address) + 1


def _family(address: bytes) -> socket.AddressFamily | None:
    known = (socket.AF_UNIX, *_ADDRESS_BYTES)
    return next((each for each in known if address[:2] == struct.pack("H", each)), None)


def _port(address: bytes) -> int:
    return int.from_bytes(address[2:4])


def _path(address: bytes) -> str:
    return os.fsdecode(address[2:].partition(b"\0")[0])
