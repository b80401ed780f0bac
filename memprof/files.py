"""Writing a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from memprof.errors import FileError

StrPath = str | os.PathLike[str]


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """A binary stream that replaces `path` only if the block ends without an error."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    draft = target.parent / f".memprof-{secrets.token_hex(6)}.tmp"
    try:
        with draft.open("xb") as stream:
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
