"""Pointing each system call that takes a path at the overlay."""

import errno
import os
import stat
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from memprof.simulation.isolation.overlay import Entry, Overlay
from memprof.simulation.isolation.ptrace import Call, Rule

_AT_CWD, _AT_NO_FOLLOW, _AT_FOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x400, 0x1000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_LARGEST_COPIED_FOR_ATTRIBUTES = 1 << 20
_SET_FILE_FLAGS = (0x40086602, 0x401C5820)  # for ioctl
_FIRST_SETTING_IOCTL = 0x40000000

# These could reach a file past the handlers. Programs that use one have a fallback.
REFUSED = {
    "pivot_root": 155,
    "chroot": 161,
    "mount": 165,
    "umount2": 166,
    "open_by_handle_at": 304,
    "setns": 308,
    "copy_file_range": 326,
    "io_uring_setup": 425,
    "move_mount": 429,
    "openat2": 437,
    "mount_setattr": 442,
}


class _Path(NamedTuple):
    """Which of a call's arguments give a path."""

    text: int
    folder: int | None = None  # the descriptor that it is relative to
    follows_link: bool = True
    flags: int | None = None  # which may say the opposite


def _name(text: int, folder: int | None = None) -> _Path:
    return _Path(text, folder, follows_link=False)


_FIRST, _FIRST_NAME, _AT, _AT_NAME = _Path(0), _name(0), _Path(1, 0), _name(1, 0)
_Locate = Callable[[Entry], str | None]  # gives None where the call is to do nothing


class FileCalls:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._opened_as: dict[tuple[int, str], str] = {}  # by thread and directory

    def rules(self) -> dict[int, Rule]:
        def on(locate: _Locate, path: _Path) -> Rule:
            return Rule(partial(self._redirect, locate, path))

        def renaming(old: _Path, new: _Path) -> Rule:
            return Rule(partial(self._redirect_two, old, self._to_replace, new))

        def linking(old: _Path, new: _Path) -> Rule:
            return Rule(partial(self._redirect_two, old, self._to_create, new))

        read, create, change = self._overlay.location, self._to_create, self._to_change
        on_descriptor = Rule(self._change_open_file)
        return {
            2: Rule(partial(self._open, _FIRST, 1)),  # open
            85: Rule(partial(self._open, _FIRST, None)),  # creat
            257: Rule(partial(self._open, _AT, 2)),  # openat
            4: on(read, _FIRST),  # stat
            6: on(read, _FIRST_NAME),  # lstat
            262: on(read, _Path(1, 0, flags=3))._replace(argument=3, unless=_AT_EMPTY_PATH),
            332: on(read, _Path(1, 0, flags=2)),  # statx, after newfstatat
            21: on(self._to_test, _FIRST),  # access
            269: on(self._to_test, _AT),  # faccessat
            439: on(self._to_test, _Path(1, 0, flags=3)),  # faccessat2
            89: on(read, _FIRST_NAME),  # readlink
            267: on(read, _AT_NAME),  # readlinkat
            137: on(read, _FIRST),  # statfs
            191: on(read, _FIRST),  # getxattr
            192: on(read, _FIRST_NAME),  # lgetxattr
            194: on(read, _FIRST),  # listxattr
            195: on(read, _FIRST_NAME),  # llistxattr
            254: on(read, _Path(1)),  # inotify_add_watch
            80: on(read, _FIRST),  # chdir
            59: on(read, _FIRST),  # execve
            322: on(read, _Path(1, 0, flags=4)),  # execveat
            79: Rule(self._get_cwd),
            83: on(create, _FIRST_NAME),  # mkdir
            258: on(create, _AT_NAME),  # mkdirat
            133: on(create, _FIRST_NAME),  # mknod
            259: on(create, _AT_NAME),  # mknodat
            88: on(create, _name(1)),  # symlink
            266: on(create, _name(2, 1)),  # symlinkat
            86: linking(_FIRST_NAME, _name(1)),  # link
            265: linking(_Path(1, 0, False, 4), _name(3, 2)),  # linkat
            87: on(self._to_remove, _FIRST_NAME),  # unlink
            84: on(self._to_remove, _FIRST_NAME),  # rmdir
            263: on(self._to_remove, _AT_NAME),  # unlinkat
            82: renaming(_FIRST_NAME, _name(1)),  # rename
            264: renaming(_AT_NAME, _name(3, 2)),  # renameat
            316: renaming(_AT_NAME, _name(3, 2)),  # renameat2
            76: Rule(self._truncate),
            90: on(change, _FIRST),  # chmod
            268: on(change, _AT),  # fchmodat
            452: on(change, _Path(1, 0, flags=3)),  # fchmodat2
            92: on(change, _FIRST),  # chown
            94: on(change, _FIRST_NAME),  # lchown
            260: on(change, _Path(1, 0, flags=4)),  # fchownat
            132: on(change, _FIRST),  # utime
            235: on(change, _FIRST),  # utimes
            261: on(change, _AT),  # futimesat
            280: on(change, _Path(1, 0, flags=3)),  # utimensat
            188: on(change, _FIRST),  # setxattr
            189: on(change, _FIRST_NAME),  # lsetxattr
            197: on(change, _FIRST),  # removexattr
            198: on(change, _FIRST_NAME),  # lremovexattr
            91: on_descriptor,  # fchmod
            93: on_descriptor,  # fchown
            190: on_descriptor,  # fsetxattr
            199: on_descriptor,  # fremovexattr
            16: Rule(self._control, 1, _FIRST_SETTING_IOCTL),  # ioctl
        }

    def find(
        self, call: Call, text: str, folder: int = _AT_CWD, follows_link: bool = True
    ) -> tuple[Entry, bool]:
        """As `Overlay.find`, for a path that may be relative."""
        if not text.startswith("/"):
            link = "cwd" if folder == _AT_CWD else f"fd/{folder}"
            text = f"{os.readlink(f'/proc/{call.thread}/{link}')}/{text}"
        return self._overlay.find(text, follows_link)

    def _redirect(self, locate: _Locate, path: _Path, call: Call) -> None:
        if not (text := call.path(path.text)):  # the call is about the descriptor, or will fail
            if locate == self._to_change and path.folder is not None:
                self._change_open_file(call)
            return
        follows_link = path.follows_link
        if path.flags is not None:
            follows_link ^= bool(call.integer(path.flags) & (_AT_NO_FOLLOW | _AT_FOLLOW))
        folder = _AT_CWD if path.folder is None else call.integer(path.folder)
        entry, is_same = self.find(call, text, folder, follows_link)
        place = entry.content if entry.is_direct and locate != self._to_change else locate(entry)
        if place is None:
            call.answer(0)
        elif not (is_same and place == entry.content):
            call.point_at(path.text, os.fsencode(place + "/" * text.endswith("/")))

    def _redirect_two(self, old: _Path, locate_new: _Locate, new: _Path, call: Call) -> None:
        self._redirect(self._to_move, old, call)
        self._redirect(locate_new, new, call)

    def _open(self, path: _Path, flags_at: int | None, call: Call) -> None:
        flags = os.O_CREAT | _WRITING if flags_at is None else call.integer(flags_at)
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        overlay = self._overlay

        def locate(entry: Entry) -> str:
            if entry.mode and is_exclusive:
                raise OSError(errno.EEXIST, "")
            if flags & os.O_TMPFILE == os.O_TMPFILE or (flags & os.O_CREAT and not entry.mode):
                return overlay.writable(entry)
            if stat.S_ISDIR(entry.mode):
                return self._directory(call, path, entry)
            if not flags & _WRITING or not entry.mode or entry.content.startswith(overlay.mirror):
                return entry.content
            if stat.S_ISREG(entry.mode):
                return overlay.writable(entry, keeps_content=not flags & os.O_TRUNC)
            return entry.content if stat.S_ISLNK(entry.mode) else os.devnull

        follows_link = not (flags & os.O_NOFOLLOW or is_exclusive)
        self._redirect(locate, path._replace(follows_link=follows_link), call)

    def _directory(self, call: Call, path: _Path, entry: Entry) -> str:
        """`rm` and `find` climb back by "..", and check that it is the inode that they left."""
        key, place = (call.thread, entry.path), self._overlay.location(entry)
        if key in self._opened_as and call.path(path.text) == "..":
            return self._opened_as[key]
        if place != entry.path:
            self._overlay.complete(entry)
        self._opened_as[key] = place
        return place

    def _truncate(self, call: Call) -> None:
        keeps_content = bool(call.arguments[1])
        self._redirect(partial(self._overlay.writable, keeps_content=keeps_content), _FIRST, call)

    def _to_test(self, entry: Entry) -> str:
        """The script can write to every directory, though a real one may be read-only."""
        if stat.S_ISDIR(entry.mode) and not os.access(entry.content or "/", os.W_OK):
            return self._overlay.mirror + self._overlay.mirrored(entry).path
        return self._overlay.location(entry)

    def _to_create(self, entry: Entry) -> str:
        if entry.mode:
            raise OSError(errno.EEXIST, "")
        return self._overlay.writable(entry)

    def _to_move(self, entry: Entry) -> str:
        if not entry.mode:
            raise OSError(errno.ENOENT, "")
        return self._overlay.mirror + self._overlay.mirrored(entry).path

    def _to_remove(self, entry: Entry) -> str:
        self._to_move(entry)
        return self._to_replace(self._overlay.find(entry.path, follows_link=False)[0])

    def _to_replace(self, entry: Entry) -> str:
        self._overlay.before_removal(self._overlay.mirrored(entry))
        return self._overlay.mirror + entry.path

    def _to_change(self, entry: Entry) -> str | None:
        """For a mode, an owner, a time or an attribute. A large file is not copied for that."""
        if entry.is_direct and (entry.path.startswith("/proc/") or os.path.lexists(entry.path)):
            return None
        if not entry.mode:
            raise OSError(errno.ENOENT, "")
        if entry.content.startswith(self._overlay.mirror) or stat.S_ISDIR(entry.mode):
            return self._overlay.writable(entry)
        is_file = stat.S_ISREG(entry.mode)
        is_small = is_file and os.path.getsize(entry.content) <= _LARGEST_COPIED_FOR_ATTRIBUTES
        return self._overlay.writable(entry) if is_small else None

    def _change_open_file(self, call: Call) -> None:
        """Landlock allows these on a file that is open only for reading."""
        is_open = call.integer(0) >= 0
        if not is_open or not os.readlink(call.descriptor(0)).startswith(self._overlay.mirror):
            call.answer(0)

    def _control(self, call: Call) -> None:
        if call.integer(1) in _SET_FILE_FLAGS:
            raise OSError(errno.EPERM, "")

    def _get_cwd(self, call: Call) -> None:
        real = os.readlink(f"/proc/{call.thread}/cwd")
        if (path := self._overlay.in_view(real)) != real:
            if len(text := os.fsencode(path) + b"\0") > call.arguments[1]:
                raise OSError(errno.ERANGE, "")
            call.write(call.arguments[0], text)
            call.answer(len(text))
