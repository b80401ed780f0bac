"""Writing files safely: atomically, with backups, and by one run at a time."""

import errno
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO, Self

from memprof.errors import FileError

if sys.platform != "win32":
    import fcntl

StrPath = str | os.PathLike[str]

_BACKUP_SUFFIXES = ("old", "old2", "old3", "old4", "old5")


def resolve_path(path: StrPath) -> Path:
    """Returns the absolute path with `~` expanded and symbolic links followed."""
    if "\0" in os.fspath(path):
        raise FileError(f"{os.fspath(path)!r} is not a valid path: it contains a null character.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def decode_surrogates(text: str) -> str:
    """Decodes as UTF-8 the bytes of file names in `text` that the locale could not decode."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yields a binary stream that replaces `path` only if the block ends without an error.

    The new file gets the mode of the file that it replaces, or else of the latest backup.
    """
    target = resolve_path(path)
    temporary = target.parent / f".memprof-{secrets.token_hex(6)}.tmp"
    try:
        with temporary.open("xb") as stream:
            with suppress(FileNotFoundError):  # before writing, so private data never shows
                shutil.copymode(
                    target if target.exists() else [target, *backups(path)][-1], temporary
                )
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(target)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def backups(path: StrPath) -> list[Path]:
    """Returns the existing backups of `path`, oldest first."""
    return [each for each in _backup_names(resolve_path(path)) if os.path.isfile(each)]


def describe_backups(path: StrPath) -> str:
    """Returns sentences that say which backup of `path` to use, or "" if there is none.

    A complete run removes every backup. So the oldest backup is the last complete recording, and
    any others are from later runs that ended early.
    """
    if not (found := backups(path)):
        return ""
    sentence, later = (
        f"The earlier recording is kept as {found[0]}.",
        [each.name for each in found[1:]],
    )
    return sentence + f" Later runs left only partial ones: {', '.join(later)}." * bool(later)


class OutputClaim:
    """One run's exclusive use of an output path, until `release` or the end of a `with` block.

    An existing file is renamed to a hidden backup, so that it cannot be mistaken for this run's
    output, and stays until `discard_backups`. If another run is using the path, this run gets an
    unused name such as `run.2.memprof`, and `warn` is called. The attribute `path` is the name in
    use. A run that saves only a complete result can pass `backs_up=False`, which leaves the
    existing file in place until then.

    Raises `FileError` if the path cannot be written.
    """

    def __init__(self, path: StrPath, warn: Callable[[str], None], backs_up: bool = True) -> None:
        self.path = self._requested = Path(os.path.expanduser(path)).absolute()
        self._warn, self._target = warn, resolve_path(path)
        self._checksum: int | None = None  # of what this run last saved
        self._lock = _FileLock(self._target)
        try:
            if self._is_numbered_name_in_use() or not self._lock.acquire():
                self._take_numbered_name()
            elif backs_up:
                self._back_up()
            else:
                self._checksum = _checksum(self._target)
        except OSError as error:
            self.release()
            raise _unwritable(path, error) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def backups(self) -> list[Path]:
        return backups(self._target)

    def describe_backups(self) -> str:
        return describe_backups(self._target)

    def save(self, write: Callable[[Path], object]) -> None:
        """Calls `write` with the path to write to. This may be done many times.

        Some network file systems do not share locks between machines, so a file that this run did
        not write may have appeared. It is left alone.
        """
        try:
            if _checksum(self._target) not in (None, self._checksum):
                self._take_numbered_name()
            write(self.path if resolve_path(self.path) == self._target else self._target)
            self._checksum = _checksum(self._target)
        except OSError as error:
            raise _unwritable(self.path, error) from error

    def discard_backups(self) -> bool:
        """Removes the backups, once a complete result is saved. Returns whether there were any."""
        found = self.backups if self._checksum is not None else []
        for each in found:
            with suppress(OSError):  # a backup that stays does no harm
                each.unlink()
        return bool(found)

    def release(self) -> None:
        self._lock.release()

    def _back_up(self) -> None:
        """Renames the file to the first free backup name. If none is free, the last name is reused,
        since the first holds the last complete run."""
        if not os.path.lexists(self._target):
            return
        if not self._target.is_file():
            raise OSError("it is not a regular file")
        names = _backup_names(self._target)
        self._target.replace(next((each for each in names if not os.path.lexists(each)), names[-1]))

    def _is_numbered_name_in_use(self) -> bool:
        """Returns whether a run holds a name such as `run.2.memprof`. If so, several runs are
        writing here at once, and the file with the plain name is the result of one of them."""
        stem, suffix = map(re.escape, (self._requested.stem, self._requested.suffix))
        for file in self._requested.parent.glob(".*.lock"):
            if found := re.fullmatch(rf"\.({stem}\.\d+{suffix})\.lock", file.name):
                lock = _FileLock(resolve_path(file.with_name(found[1])))
                if not lock.acquire():
                    return True
                lock.release()
        return False

    def _take_numbered_name(self) -> None:
        for number in count(2):
            path = self._requested.with_suffix(f".{number}{self._requested.suffix}")
            lock = _FileLock(resolve_path(path.parent) / path.name)
            if lock.acquire() and not os.path.lexists(path) and not backups(path):
                break
            lock.release()
        self.release()
        self.path, self._target, self._lock, self._checksum = path, resolve_path(path), lock, None
        self._warn(f"another run is using {self._requested}, so this one writes {path}.")


class _FileLock:
    """A lock on a hidden file beside `target`. The system releases it if the process is killed.
    Where the file system has no locks, the hidden file's existence is the lock."""

    def __init__(self, target: Path) -> None:
        self._file = target.parent / f".{target.name}.lock"
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Takes the lock, or returns False without waiting if another run holds it."""
        while self._descriptor is None:
            try:
                descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
                is_new = True
            except FileExistsError:
                try:
                    descriptor, is_new = os.open(self._file, os.O_RDWR), False
                except OSError:  # another user owns the file, or it has just been removed
                    return False
            if not _try_lock(descriptor, if_unsupported=is_new):
                os.close(descriptor)
                return False
            if self._is_open_as(descriptor):
                self._descriptor = descriptor
            else:  # the previous holder removed the file between our open and our lock
                os.close(descriptor)
        if sys.platform != "win32":  # a data loader's workers can outlive a run that is killed
            os.register_at_fork(after_in_child=self._close)
        return True

    def release(self) -> None:
        if self._descriptor is None:
            return
        is_own = self._is_open_as(self._descriptor)
        if sys.platform == "win32":  # Windows cannot remove an open file
            self._close()
        if is_own:
            with suppress(OSError):
                self._file.unlink()
        self._close()

    def _is_open_as(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), self._file.stat())
        except OSError:
            return False

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):  # the script may have closed every descriptor
                os.close(descriptor)


def _try_lock(descriptor: int, if_unsupported: bool) -> bool:
    if sys.platform == "win32":
        return if_unsupported
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return if_unsupported and error.errno not in (errno.EWOULDBLOCK, errno.EACCES)
    return True


def _backup_names(target: Path) -> list[Path]:
    return [target.parent / f".{target.name}.{suffix}" for suffix in _BACKUP_SUFFIXES]


def _checksum(file: Path) -> int | None:
    try:
        return zlib.crc32(file.read_bytes())
    except FileNotFoundError:
        return None


def _unwritable(path: StrPath, error: OSError) -> FileError:
    return FileError(
        f"{path}: cannot be written ({error.strerror or error}). "
        "Choose a file in a folder that exists, is writable and has room."
    )
