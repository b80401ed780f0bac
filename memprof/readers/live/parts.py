"""Finds the memory behind live tensors. A *dense part* is a tensor with memory of its own."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memprof.readers.live.tensors import device_name

Location = tuple[str, int]  # device and address
_BY_ROW, _BY_COLUMN = {torch.sparse_csr, torch.sparse_bsr}, {torch.sparse_csc, torch.sparse_bsc}
_SPARSE = {torch.sparse_coo, *_BY_ROW, *_BY_COLUMN}
_META = device_name(torch.device("meta"))
_STRIDED, _CONTAINERS = torch.strided, (dict, list, tuple)
_MKLDNN = torch._mkldnn  # type: ignore[attr-defined]
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
_is_functional = torch._is_functional_tensor
# From a tensor that is fake, lazy, uninitialized or opaque.
_UNREADABLE = RuntimeError, TypeError, AttributeError, ValueError
_new_tuple = tuple.__new__  # makes a named tuple without a Python call


class DensePart(NamedTuple):
    """It keeps the memory alive, so drop it before the script continues."""

    tensor: Tensor
    location: Location
    bytes: int  # of the whole allocation
    storage: Any  # lives as long as the memory. MKLDNN has no storage, so there it is the tensor


def dense_parts(value: object) -> Iterator[DensePart]:
    """Yields the dense parts in `value`, through containers, subclasses and sparsity."""
    pending: list[Any] = [value]
    visited = {}
    while pending:
        item = pending.pop()
        if id(item) in visited:
            continue
        visited[id(item)] = item
        kind = type(item)  # not isinstance: a proxy's __class__ may run code
        if kind is Tensor or issubclass(kind, Tensor):
            if (part := own_part(item)) is None:
                pending += _inner_tensors(item)
                continue
            yield part
            if item.is_quantized:
                pending += _quantization_parameters(item)
        elif issubclass(kind, _CONTAINERS):
            pending += list(item.values() if issubclass(kind, dict) else item)


def own_part(tensor: Any) -> DensePart | None:
    """Returns the memory of `tensor` itself, or None if it has none or only wraps other tensors."""
    try:
        if type(tensor) is not Tensor and hasattr(type(tensor), "__tensor_flatten__"):
            return None
        if (layout := tensor.layout) is not _STRIDED:
            if layout is _MKLDNN:
                return _mkldnn_part(tensor)
            if layout in _SPARSE:
                return None
        if _is_transformed(tensor) or _is_functional(tensor):
            return None
        storage = tensor.untyped_storage()
        # Asking for the device is a third of the cost, and a subclass may only claim to be there.
        device = "cpu" if type(tensor) is Tensor and tensor.is_cpu else device_name(storage.device)
        if device == _META or not (size := storage.nbytes()) or not (address := storage.data_ptr()):
            return None
    except _UNREADABLE:
        return None
    if address >= 1 << 63:  # the profiler's is signed
        address -= 1 << 64
    return _new_tuple(DensePart, (tensor, (device, address), size, storage))


def _mkldnn_part(tensor: Tensor) -> DensePart | None:
    if not tensor.numel():
        return None
    location = "cpu", torch.ops.mkldnn.data_ptr(tensor)
    return DensePart(tensor, location, int(torch.ops.mkldnn._nbytes(tensor)), tensor)


def _inner_tensors(tensor: Any) -> list[Any]:
    with suppress(*_UNREADABLE):
        if hasattr(type(tensor), "__tensor_flatten__"):
            return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        if (layout := tensor.layout) is torch.sparse_coo:
            return [tensor._indices(), tensor._values()]
        if layout in _BY_ROW:
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        if layout in _BY_COLUMN:
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        if _is_transformed(tensor) or _is_functional(tensor):
            return [torch._C._functorch.get_unwrapped(tensor)]
    return [item for item in vars(tensor).values() if issubclass(type(item), Tensor)]


def _quantization_parameters(tensor: Any) -> list[Tensor]:
    with suppress(RuntimeError):  # it has one scale, or no quantizer yet
        return [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    return []
