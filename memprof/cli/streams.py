"""The command's own stdout and stderr, whatever a script does with `sys` and the descriptors."""

import os
import sys
from contextlib import suppress
from typing import Any


class RealStream:
    def __init__(self, name: str) -> None:
        self._name, stream = name, getattr(sys, name)
        self.encoding = stream.encoding if stream else "ascii"
        self._copy = os.dup(stream.fileno()) if stream else os.open(os.devnull, os.O_WRONLY)
        self._identity = os.fstat(self._copy)

    def isatty(self) -> bool:
        return os.isatty(self._copy)

    def write(self, text: str) -> int:
        """After what the script has written. A reader that has gone is no fault of the script's."""
        own: list[Any] = [getattr(sys, self._name), getattr(sys, f"__{self._name}__")]
        for stream in own:
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        with suppress(OSError):
            # A script that closes every descriptor may since have opened a file under this one.
            if os.path.samestat(os.fstat(self._copy), self._identity):
                with open(self._copy, "wb", closefd=False) as real:
                    real.write(text.encode(self.encoding, "backslashreplace"))
        return len(text)

    def flush(self) -> None:
        """Nothing is held back."""
