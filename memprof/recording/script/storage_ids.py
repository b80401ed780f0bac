"""Identifies the same storage in different windows."""

import weakref
from collections.abc import Iterator
from itertools import count, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memprof.readers.live.parts import Location, dense_parts
from memprof.recording.heap import only
from memprof.recording.live_scan import Storages, is_plain_tensor
from memprof.trace import NEVER, NONE, Ints, Mask, Trace


class StorageIds:
    """Gives each storage an id for its lifetime. An address would not do, since it is reused."""

    def __init__(self) -> None:
        self._known: dict[Location, tuple[weakref.ref[Any], int]] = {}
        self._numbers = count()

    def assign(self, storages: Storages) -> dict[Location, int]:
        """Assigns ids to the new ones among `storages`. Returns the ids of all that are alive."""
        known = {location: each for location, each in self._known.items() if each[0]() is not None}
        for location, storage in storages:
            if location not in known:
                known[location] = weakref.ref(storage), next(self._numbers)
        self._known = known
        return {location: number for location, (_, number) in known.items()}

    def locations(self) -> set[Location]:
        """Returns the places of the live storages that have an id."""
        return {location for location, each in self._known.items() if each[0]() is not None}

    def storages_on(self, device: str) -> Iterator[torch.UntypedStorage]:
        """Yields the live storages on `device` that have an id."""
        for (own, _), (reference, _) in self._known.items():
            if own == device and type(storage := reference()) is torch.UntypedStorage:
                yield storage

    def unassigned(self, objects: list[Any]) -> Storages:
        """Returns the storages of the tensors in `objects`, without most of those with an id."""
        known = {id(reference()) for reference, _ in self._known.values()}
        with torch._C.DisableTorchFunction():
            tensors = [
                each
                for each in only(objects, Tensor)
                if not (is_plain_tensor(each) and id(each.untyped_storage()) in known)
            ]
            return [(each.location, each.storage) for each in dense_parts(tensors)]


def ids_of_allocations(trace: Trace, chosen: Mask, storage_ids: dict[Location, int]) -> Ints:
    """Returns the storage id of each `chosen` allocation, and NONE for the rest.

    A packed weight has no storage, so its id is derived from its made-up address.
    """
    device, address = trace.allocations.device[chosen], trace.allocations.address[chosen]
    locations = zip(trace.strings.decode(device), address.tolist(), strict=True)
    known = np.fromiter(map(storage_ids.get, locations, repeat(NONE)), np.int64, len(address))
    found = np.full(len(chosen), NONE)
    found[chosen] = np.where(address > 0, known, NEVER + address)
    return found
