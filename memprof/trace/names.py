"""The labels and keys that every layer shares."""

from enum import StrEnum
from itertools import repeat
from typing import NamedTuple

import numpy as np

from memprof.trace.columns import NONE, Ints


class Category(StrEnum):
    """What an allocation is for, in the order in which charts stack them."""

    UNTRACED = "untraced"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    OPTIMIZER_STATE = "optimizer_state"
    GRADIENT = "gradient"
    COMMUNICATION = "communication"
    INPUT = "input"
    ACTIVATION = "activation"
    AUTOGRAD_DETAIL = "autograd_detail"
    TEMPORARY = "temporary"
    UNKNOWN = "unknown"


# What stands in a table where there is no name.
MISSING, ROOT_MODULE, OTHERS = "(none)", "(model)", "(others)"
ANY_ITEM = "[*]"  # in a holder's name
TOTAL = "peak"  # a limit on all categories together


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    OTHER = "other"


class TensorKey(NamedTuple):
    """One lifetime of one tensor's storage.

    `tensor_id` stays the same when a storage is resized. `storage` is the address, which the
    allocator reuses. `allocation_id` is unique, and is the row's index in `allocations`.
    """

    tensor_id: int | None
    storage: int | None
    allocation_id: int
    device: str


def tensor_keys(tensor: Ints, address: Ints, ids: Ints, devices: list[str]) -> list[TensorKey]:
    def optional(values: Ints) -> list[int | None]:
        return np.where(values == NONE, np.array(None), values).tolist()  # type: ignore[no-any-return]

    parts = zip(optional(tensor), optional(address), ids.tolist(), devices, strict=True)
    return list(map(tuple.__new__, repeat(TensorKey), parts))  # with no Python call for each


# The category columns of PyTorch's `export_memory_timeline` files, by index.
TIMELINE_FILE_CATEGORIES = (
    Category.PARAMETER,
    Category.OPTIMIZER_STATE,
    Category.INPUT,
    Category.TEMPORARY,
    Category.ACTIVATION,
    Category.GRADIENT,
    Category.AUTOGRAD_DETAIL,
    Category.UNKNOWN,
)
# And the actions in their raw form.
PREEXISTING, CREATE, NEW_VERSION, DESTROY = range(1, 5)
