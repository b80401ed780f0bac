"""Loading a pickle of plain data. Without globals, a pickle has nothing that it can call."""

import io
import pickle
from contextlib import suppress
from typing import Any, NoReturn

from memprof.errors import FileError
from memprof.readers.limits import MemoryBudget
from memprof.readers.snapshot.memory_cap import memory_cap
from memprof.readers.snapshot.opcodes import check_pickle

_USUAL_EXPANSION = 16  # the objects of real snapshots take 2 to 12 times the pickle's bytes
_USUAL_PACKING = 100
_SPARE_BYTES = 128 << 20


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise FileError(
            f"this pickle asks for the code {f'{module}.{name}'[:80]!r}, which no allocator "
            "snapshot needs, so it was refused and nothing was run. "
            "Write snapshots with torch.cuda.memory._dump_snapshot."
        )


class _InOnePiece(io.BytesIO):
    """The unpickler works on what it can peek at. Given all of it, it copies nothing, and reads the
    opcodes as they were checked even where one lies across the end of a frame."""

    def peek(self, _size: int = 0) -> bytes:
        return self.getvalue()[self.tell() :]


def load_plain(content: bytes, budget: MemoryBudget) -> Any:
    try:
        return _load(content, budget)
    except FileError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = str(error)[:120] or type(error).__name__
        raise FileError(
            f"this pickle is damaged or cut short ({cause}). Copy or dump it again."
        ) from error


def _load(content: bytes, budget: MemoryBudget) -> Any:
    """Checking a pickle takes as long as loading it. Where the system can cap the loading, only a
    pickle that needs more memory than usual is checked."""
    usual = _SPARE_BYTES + _USUAL_EXPANSION * len(content)
    if budget.has_room(usual) and len(content) <= _USUAL_PACKING * budget.file_size:
        with memory_cap(usual) as is_capped, suppress(MemoryError):
            if is_capped:
                return _PlainData(_InOnePiece(content)).load()
    check_pickle(content, budget)
    return _PlainData(_InOnePiece(content)).load()
