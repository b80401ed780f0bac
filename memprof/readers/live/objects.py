"""Describes the storages of live tensors and modules. Nothing here keeps a tensor alive."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from memprof.readers.live.attached import attached_tensors
from memprof.readers.live.compiled import is_compiler_graph, module_as_written
from memprof.readers.live.model_names import ModelNames
from memprof.readers.live.models import (
    ModuleKey,
    RootModule,
    Variables,
    key_of,
    qualified,
    root_module,
)
from memprof.readers.live.packed import measure_packed, packed_weights_of
from memprof.readers.live.parts import DensePart, Location, dense_parts
from memprof.readers.live.tensors import dtype_name
from memprof.trace import NONE, Category, Note, Roles, Strings

OomDetails = tuple[str, int, int]  # device, requested bytes and reserved bytes


class StorageRecord(NamedTuple):
    """A storage that a scan found, in one of its roles."""

    location: Location
    bytes: int
    shape: str
    dtype: str
    role: str | None = None
    name: str | None = None  # below its root module
    root: ModuleKey | None = None
    owner: Location | None = None


class StorageColumns:
    """Records as columns. `roles` has addresses in place of allocations, and codes of `strings`."""

    def __init__(self, records: list[StorageRecord]) -> None:
        self.strings = Strings()
        self.in_modules = {row: each for row, each in enumerate(records) if each.root}
        self.sizes: dict[Location, int] = {}
        for each in records:  # two storages may wrap the same foreign memory. The larger counts
            if self.sizes.setdefault(each.location, each.bytes) < each.bytes:
                self.sizes[each.location] = each.bytes
        self.device = self.strings.codes([device for device, _ in self.sizes])
        self.address = np.array([address for _, address in self.sizes], np.int64)
        self.roles = Roles.of(
            allocation=[each.location[1] for each in records],
            owner=[each.owner[1] if each.owner else NONE for each in records],
            **{
                name: self.strings.codes(map(attrgetter(name), records))
                for name in ("role", "shape", "dtype")
            },
        )


class Holder(NamedTuple):
    """The columns of `Holds` that the items of one container share, with strings for codes."""

    grip: int
    via: int
    name: str
    expression: str
    variable: str
    function: str | None
    is_users: bool
    detail: str | None
    shape: str | None
    dtype: str
    target: str
    container: str | None
    model: str | None
    referrers: str


Hold = tuple[Location, int, Holder]  # the number is the bytes that the storage's tensors view


class HolderSearch(NamedTuple):
    """One search for holders."""

    number: int | None  # of its mark; None for the final search
    holds: list[Hold]
    watched: dict[int, Location]  # external memory first seen here, by its free mark's number


@dataclass
class LiveScan:
    """What a capture window collects in addition to the profiler's events."""

    opening: list[StorageRecord] = field(default_factory=list)
    closing: list[StorageRecord] = field(default_factory=list)
    searches: list[HolderSearch] = field(default_factory=list)
    watched: list[Location] = field(default_factory=list)  # indexed by the number of a free mark
    frees: dict[int, int] = field(default_factory=dict)  # by the wall clock, for other threads
    models: dict[ModuleKey, RootModule] = field(default_factory=dict)
    freed_models: set[ModuleKey] = field(default_factory=set)  # by the time of the closing scan
    variables: Variables = field(default_factory=Variables)
    totals: dict[str, tuple[int, int]] = field(default_factory=dict)  # allocated and reserved
    failures: list[OomDetails] = field(default_factory=list)
    names: ModelNames | None = None  # shared by the windows of one run, which finishes them
    rank: int | None = None
    stepped: bool = True  # False if step() was never called, and there is no schedule
    notes: list[Note] = field(default_factory=list)

    @cached_property
    def opening_columns(self) -> StorageColumns:
        """Made once, since `memprof run` assembles a window after each of its steps."""
        return StorageColumns(self.opening)


def storage_records(value: object, role: str, **fields: Any) -> Iterator[StorageRecord]:
    for part in dense_parts(value):
        yield storage_record(part, role, **fields)


def storage_record(
    part: DensePart,
    role: str | None = None,
    name: str | None = None,
    root: ModuleKey | None = None,
    owner: Location | None = None,
) -> StorageRecord:
    tensor, location, size, _ = part
    shape = "[]" if tensor.is_nested else shape_text(tensor.shape)
    fields = location, size, shape, dtype_name(tensor.dtype), role, name, root, owner
    return tuple.__new__(StorageRecord, fields)  # in a third of the time of calling the class


@lru_cache(maxsize=1024)
def shape_text(shape: torch.Size) -> str:
    return str(list(shape))


def describe(root: nn.Module) -> tuple[RootModule, list[StorageRecord]]:
    """Returns the module names of `root`, and the records of its parameters and buffers."""
    found: list[StorageRecord] = []
    if is_compiler_graph(root):
        return root_module(root)._replace(weight_bytes=0, layers=frozenset(), weights={}), found
    members: list[tuple[Category, Iterable[tuple[str, Tensor]]]] = [
        (Category.PARAMETER, nn.Module.named_parameters(root)),
        (Category.BUFFER, nn.Module.named_buffers(root)),
    ]
    for role, tensors in members:
        for name, tensor in tensors:
            found += storage_records(
                tensor, role=role, name=module_as_written(name), root=key_of(root)
            )
    for path, module in root.named_modules():
        name = module_as_written(path)
        found += _packed_weights(module, name, key_of(root))
        for role, attribute, value in attached_tensors(module):
            own = attribute and qualified(name, attribute)
            found += storage_records(value, role=role, name=own, root=key_of(root))
    return root_module(root)._replace(weight_bytes=sum(each.bytes for each in found)), found


def _packed_weights(module: nn.Module, name: str, root: ModuleKey) -> Iterator[StorageRecord]:
    for attribute, packed in packed_weights_of(module).items():
        size, held = measure_packed(packed, module)
        fields: dict[str, Any] = {"role": Category.PARAMETER, "name": qualified(name, attribute)}
        location = "cpu", -id(packed)  # a made-up address: no real CPU address is negative
        yield StorageRecord(location, size, f"[{size}]", "uint8", root=root, **fields)
        yield from storage_records(held, root=root, **fields)
