"""The memory that Python code can still reach, for a profiler that took no census."""

import gc
import sys
from contextlib import suppress

import torch
from torch import Tensor

from memprof.readers.live import graphs
from memprof.readers.live.objects import dense_parts, location_of

_use_count = vars(torch._C.TensorBase)["_use_count"]


def reachable_addresses() -> list[int]:
    """The storages of the tensors that Python refers to, with their gradients and graphs."""
    with torch._C.DisableTorchFunction():
        tensors, gradients = _referred_to(), []
        for tensor in filter(graphs.is_leaf, tensors):
            with suppress(RuntimeError, AttributeError):  # half built
                gradients.append(tensor.grad)
        saved = list(graphs.saved_in_graphs(tensors))
        return [location_of(part)[1] for part in dense_parts([tensors, gradients, saved])]


def _referred_to() -> list[Tensor]:
    """A tensor's Python object lives for as long as C++ has the tensor, which takes one reference
    to it. That one does not count here."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    tensors.append(Tensor())  # nothing else refers to it
    *counts, unreferred = map(sys.getrefcount, tensors)
    return [
        tensor
        for tensor, count in zip(tensors, counts, strict=False)
        if count - unreferred > (_use_count(tensor) > 1)
    ]
