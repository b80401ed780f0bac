"""Logs every reference to a tensor by an operator, a module or an optimizer."""

from dataclasses import dataclass
from functools import cache
from math import prod
from struct import Struct
from typing import Any

import torch
from torch._C._profiler import _TensorMetadata

from memprof.readers.live.schemas import arguments
from memprof.readers.live.wrappers import is_dead_wrapper
from memprof.semantics.optimizers import shared_state_length
from memprof.trace import NONE, Category, Ints, RoleSource, Strings, Table

_LIST = "list"
# The three parts of a row of `TensorReferences`. The last two repeat, and are kept packed.
_pack_reference, _pack_view, _pack_slot = (Struct(f"{count}q").pack for count in (5, 3, 4))
_REPORTED = _pack_view(NONE, NONE, NONE)


@dataclass(frozen=True, eq=False)
class TensorReferences(Table):
    address: Ints
    time: Ints
    op: Ints  # NONE if a module or an optimizer reported the tensor's role
    impl: Ints  # the address of the tensor itself; the profiler keeps it from being reused
    dtype: Ints
    # These three are read only where the allocator has not reported the allocation.
    extent: Ints
    device: Ints
    tensor: Ints
    # The rest repeats from one step to the next.
    shape: Ints
    name: Ints  # of the argument, or of the parameter
    position: Ints
    writes: Ints


@cache
def device_name(device: torch.device) -> str:
    """One name for each device: torch tells `cpu` from `cpu:0`, and on ROCm the allocator says
    `hip` of what tensors call `cuda`."""
    kind = "cuda" if device.type == "hip" else device.type
    return "cpu" if kind == "cpu" else f"{kind}:{max(device.index or 0, 0)}"


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def takes_meta(fields: Any) -> bool:
    return any(type(x) is _TensorMetadata and x.device.type == "meta" for x in fields.inputs)


class TensorLog:
    def __init__(self, strings: Strings) -> None:
        self.reported: set[int] = set()  # addresses of the allocations known to be allocated now
        # The columns are: reference, role, witness, module call, and the owner's reference.
        self.roles: list[tuple[int, int, int, int, int]] = []
        self.on_wrappers: set[int] = set()  # operators given a wrapper that the profiler keeps
        self._strings = strings
        self._rows = bytearray()
        self._signatures: dict[tuple[object, ...], tuple[int, list[bytes]]] = {}
        self._views: dict[tuple[int, int, bytes], bytes] = {}
        self._codes: dict[object, int] = {}
        self._first_id = self._next_id = 0

    def begin_result(self) -> None:
        """Offsets the tensor ids of the next result, since each result counts from 0."""
        self._first_id = self._next_id
        self._views.clear()

    def unique_id(self, own_id: int | None) -> int:
        if own_id is None:
            return NONE
        if (number := self._first_id + own_id) >= self._next_id:
            self._next_id = number + 1
        return number

    def references(self) -> TensorReferences:
        return TensorReferences.from_packed(self._rows)

    def use(self, op: int, name: str, fields: Any, time: int) -> tuple[int, bool]:
        """Logs an operator's inputs. Returns their shapes, and whether any input has no storage."""
        inputs = fields.inputs
        if not inputs:
            return NONE, False
        parts: list[Any] = [name]
        tensors = []
        for value in inputs:
            kind = type(value)
            if kind is _TensorMetadata:
                tensors.append(value)
                parts.append(tuple(value.sizes))
            elif kind is list and value and type(value[0]) is _TensorMetadata:
                tensors += value
                parts.append((_LIST, *[tuple(item.sizes) for item in value]))
            else:
                parts.append(None)
        key = tuple(parts)
        signature = self._signatures.get(key)
        if signature is None:
            signature = self._signatures[key] = self._signature(name, parts[1:])
        return signature[0], not self._add_references(tensors, signature[1], time, op)

    def module(self, parameters: list[Any], time: int, call: int) -> None:
        for name, weight, gradient in parameters:
            owner = self._add_role(weight, Category.PARAMETER, RoleSource.MODULE, time, name, call)
            self._add_role(gradient, Category.GRADIENT, RoleSource.MODULE, time, owner=owner)

    def optimizer(self, parameters: list[Any], time: int) -> None:
        shared = shared_state_length([prod(weight.sizes) for weight, _, _ in parameters])
        for weight, gradient, state in parameters:
            owner = self._add_role(weight, Category.PARAMETER, RoleSource.OPTIMIZER, time)
            self._add_role(gradient, Category.GRADIENT, RoleSource.OPTIMIZER, time, owner=owner)
            for _, value in state:
                own = NONE if prod(value.sizes) == shared else owner
                self._add_role(
                    value, Category.OPTIMIZER_STATE, RoleSource.OPTIMIZER, time, owner=own
                )

    def _add_role(
        self,
        tensor: Any,
        role: Category,
        witness: RoleSource,
        time: int,
        name: str | None = None,
        call: int = NONE,
        owner: int = NONE,
    ) -> int:
        code, row = self._strings.code, len(self._rows) // (8 * len(TensorReferences.names()))
        if tensor is None:
            return NONE
        slot = _pack_slot(code(str(tensor.sizes)), code(name), NONE, 0)
        if not self._add_references([tensor], [slot], time, NONE):
            return NONE
        self.roles.append((row, code(role), witness, call, owner))
        return row

    def _signature(self, name: str, shapes: list[Any]) -> tuple[int, list[bytes]]:
        code = self._strings.code
        declared = arguments(name, tuple(shape is not None for shape in shapes))
        slots: list[bytes] = []
        shown = []
        for position, (shape, argument) in enumerate(zip(shapes, declared, strict=True)):
            is_list = bool(shape) and shape[0] == _LIST
            members = [] if shape is None else list(map(list, shape[1:] if is_list else [shape]))
            slots += [
                _pack_slot(code(str(sizes)), code(argument.name), position, argument.writes)
                for sizes in members
            ]
            shown.append(members if is_list else list(shape or ()))
        return code(str(shown)), slots

    def _add_references(self, tensors: list[Any], slots: list[bytes], time: int, op: int) -> bool:
        """Logs `tensors`, and returns whether all have a storage.

        An empty tensor, a sparse tensor and a wrapper subclass have no storage.
        """
        rows, has_storage = self._rows, True
        for at, tensor in enumerate(tensors):
            if not (address := tensor.storage_data_ptr):
                has_storage = False
                if op != NONE and is_dead_wrapper(tensor):
                    self.on_wrappers.add(op)
                continue
            impl, slot = tensor.impl_ptr or 0, slots[at]
            if (dtype := self._codes.get(tensor.dtype)) is None:
                dtype = self._codes[tensor.dtype] = self._strings.code(dtype_name(tensor.dtype))
            rows += _pack_reference(address, time, op, impl, dtype)
            if address in self.reported:
                rows += _REPORTED
            else:  # weights and optimizer state come back in every step, as the same views
                key = address, impl, slot
                rows += self._views.get(key) or self._views.setdefault(key, self._describe(tensor))
            rows += slot
        return has_storage

    def _describe(self, tensor: Any) -> bytes:
        sizes = tensor.sizes
        steps = zip(sizes, tensor.strides, strict=False)
        elements = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in steps)
        device = self._strings.code(device_name(tensor.device))
        return _pack_view(elements * tensor.dtype.itemsize, device, self.unique_id(tensor.id))
