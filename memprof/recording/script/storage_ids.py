"""Telling, in one window, the storages of another."""

import weakref
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memprof.readers.live.objects import Location, dense_parts, location_of, storage_of
from memprof.recording.live_scan import Storages, is_plain_tensor
from memprof.trace import NEVER, NONE, Ints, Mask, Trace


class StorageIds:
    """Each storage gets a number for its life. Its address would not do, since that is reused."""

    def __init__(self) -> None:
        self._known: dict[Location, tuple[weakref.ref[Any], int]] = {}
        self._numbers = count()

    def assign(self, storages: Storages) -> dict[Location, int]:
        """The numbers of `storages`, and of those still alive from before."""
        known = {location: each for location, each in self._known.items() if each[0]() is not None}
        for location, storage in storages:
            if location not in known:
                known[location] = weakref.ref(storage), next(self._numbers)
        self._known = known
        return {location: number for location, (_, number) in known.items()}

    def storages_on(self, device: str) -> Iterator[torch.UntypedStorage]:
        """Those that have a number and are still alive."""
        for (own, _), (reference, _) in self._known.items():
            if own == device and (storage := reference()) is not None:
                yield storage

    def unassigned(self, objects: list[Any]) -> Storages:
        """The storages of the tensors among `objects`, less most of those already numbered."""
        known = {id(reference()) for reference, _ in self._known.values()}
        with torch._C.DisableTorchFunction():
            tensors = [
                each
                for each in objects
                if issubclass(type(each), Tensor)
                and not (is_plain_tensor(each) and id(each.untyped_storage()) in known)
            ]
            return [(location_of(each), storage_of(each)) for each in dense_parts(tensors)]


def ids_of_allocations(trace: Trace, chosen: Mask, storage_ids: dict[Location, int]) -> Ints:
    """A packed weight has no storage, and its made-up address serves as well."""
    allocations = trace.allocations.take(chosen)
    locations = zip(
        trace.strings.decode(allocations.device), allocations.address.tolist(), strict=True
    )
    found = np.full(len(chosen), NONE)
    found[chosen] = [
        storage_ids.get(location, NONE) if location[1] > 0 else NEVER + location[1]
        for location in locations
    ]
    return found
