"""Keeping placeholder weights out of a checkpoint that is saved to memory, as Lightning's are.

A file can have holes, but an `io.BytesIO` would take real memory for every zero. So each large
tensor is saved as its shape, and becomes a placeholder again when it is loaded.
"""

import io
import pickle
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from memprof.simulation import host
from memprof.simulation.patching import Function, wrap_when_imported
from memprof.simulation.tensors import MAX_FLOATS


def install() -> None:
    def without_placeholders(save: Function) -> Function:
        def saving(obj: object, f: object, *arguments: Any, **options: Any) -> Any:
            if isinstance(f, io.BytesIO) and not arguments:
                options.setdefault("pickle_module", _PICKLE)
            return save(obj, f, *arguments, **options)

        return saving

    torch.serialization.add_safe_globals([_load_placeholder])
    wrap_when_imported("torch:save", without_placeholders)


class _Pickler(pickle.Pickler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._empties: dict[object, list[Tensor]] = {}

    def reducer_override(self, value: Any) -> Any:
        """An empty tensor carries the dtype and the device, so `map_location` applies to it."""
        is_large = type(value) is Tensor and value.numel() > MAX_FLOATS
        if not (is_large and value.is_floating_point() and (value.is_cuda or host.is_blank(value))):
            return NotImplemented
        key = value.data_ptr(), value.shape, value.dtype
        shared = self._empties.setdefault(key, [value.detach().new_empty(0)])
        return _load_placeholder, (shared, tuple(value.shape), value.requires_grad)


def _load_placeholder(shared: list[Tensor], shape: tuple[int, ...], requires_grad: bool) -> Tensor:
    """Tied weights were saved with the same list, and so get one storage."""
    if not shared[0].numel():
        shared[0] = shared[0].new_empty(shape)
        if shared[0].is_cpu:
            host.leave_blank(shared[0])
    return shared[0].detach().requires_grad_(requires_grad)


_PICKLE = SimpleNamespace(__name__="pickle", Pickler=_Pickler, dump=pickle.dump)
