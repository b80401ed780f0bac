"""Loading a pickle of plain data. Without globals, a pickle has nothing that it can call."""

import io
import pickle
from typing import Any, NoReturn

from memprof.errors import FileError


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise FileError(
            f"this pickle asks for the code {f'{module}.{name}'[:80]!r}, which no allocator "
            "snapshot needs, so it was refused and nothing was run. "
            "Write snapshots with torch.cuda.memory._dump_snapshot."
        )


def load_plain(content: bytes) -> Any:
    try:
        return _PlainData(io.BufferedReader(io.BytesIO(content))).load()
    except FileError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = str(error)[:120] or type(error).__name__
        raise FileError(
            f"this pickle is damaged or cut short ({cause}). Copy or dump it again."
        ) from error
