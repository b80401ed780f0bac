"""Making the kernel refuse writes outside one folder, for this process and all that it starts."""

import os
import stat
import struct
from contextlib import suppress

from memprof.simulation.isolation import libc
from memprof.simulation.isolation.libc import syscall

_MOUNT, _UNSHARE, _MOUNT_SETATTR = 165, 272, 442
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
# Landlock's rights. The third is to write, remove and make each kind of file.
_WRITE_FILE, _TRUNCATE, _CHANGE_FOLDER, _MOVE = 1 << 1, 1 << 14, 0b1_1111_1111_0010, 1 << 13
_SCOPE_SIGNALS = 1 << 1
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _PRIVATE, _RECURSIVE, _READ_ONLY, _AT_CWD = 1 << 12, 1 << 18, 0x8000, 1, -100


def allow_writes_only_in(folder: str) -> None:
    """Uses Landlock, or else a mount namespace. Raises OSError if the machine allows neither.
    The process must have one thread."""
    libc.prctl(libc.SET_NO_NEW_PRIVILEGES, 1)
    try:
        _use_landlock(folder)
    except OSError as without_landlock:
        try:
            _use_mount_namespace(folder)
        except OSError as error:
            raise OSError(
                error.errno, f"Landlock: {without_landlock.strerror}; unshare: {error.strerror}"
            ) from error


def _use_landlock(folder: str) -> None:
    version = syscall(_CREATE_RULESET, None, 0, 1)
    if version < 2:
        raise OSError(0, "its first version cannot move files between folders")
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _CHANGE_FOLDER | _MOVE
    attributes = struct.pack("QQQ", on_folders, 0, _SCOPE_SIGNALS if version >= 6 else 0)
    rules = syscall(_CREATE_RULESET, attributes, len(attributes), 0)

    def allow(path: str, rights: int) -> None:
        place = os.open(path, os.O_PATH)
        syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, place), 0)
        os.close(place)

    allow(folder, on_folders)
    for name in _DEVICES:
        with suppress(FileNotFoundError):
            allow(f"/dev/{name}", on_files)
    for output in ("/dev/stdout", "/dev/stderr"):  # a file that the user sends the output to
        with suppress(OSError):  # it is closed, or has been removed
            if stat.S_ISREG(os.stat(output).st_mode):
                allow(output, on_files)
    syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)


def _use_mount_namespace(folder: str) -> None:
    user, group, path = os.geteuid(), os.getegid(), os.fsencode(folder)
    try:
        syscall(_UNSHARE, _NEW_MOUNTS)
    except PermissionError:
        syscall(_UNSHARE, _NEW_MOUNTS | _NEW_USERS)
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)

    def change_mount(at: bytes, flags: int, turn_on: int, turn_off: int, sharing: int) -> None:
        attributes = struct.pack("4Q", turn_on, turn_off, sharing, 0)
        syscall(_MOUNT_SETATTR, _AT_CWD, at, flags, attributes, len(attributes))

    change_mount(b"/", _RECURSIVE, _READ_ONLY, 0, _PRIVATE)
    syscall(_MOUNT, path, path, None, _BIND, None)
    change_mount(path, 0, 0, _READ_ONLY, 0)
