"""Writing a file whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from memprof.errors import FileError

StrPath = str | os.PathLike[str]


def resolved(path: StrPath) -> Path:
    """The file that memprof reads or writes for this spelling."""
    if "\0" in os.fspath(path):
        raise FileError(f"{os.fspath(path)!r} is no path: it holds a null character.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def readable(text: str) -> str:
    """A text with file names in it. Those that the locale cannot spell are taken for UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


@contextmanager
def atomic_write(path: StrPath, set_aside: Path | None = None) -> Iterator[BinaryIO]:
    """A binary stream that replaces `path` only if the block ends without an error. It keeps
    the mode of the earlier file, which may have been `set_aside`."""
    target = resolved(path)
    draft = target.parent / f".memprof-{secrets.token_hex(6)}.tmp"
    try:
        with draft.open("xb") as stream:
            with suppress(FileNotFoundError):  # first, so that what was private never shows
                shutil.copymode(set_aside or target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise FileError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Choose a file in a folder that exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
