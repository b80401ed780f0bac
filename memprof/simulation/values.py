"""The values of simulated tensors: computed on the host where that is cheap, and else made up."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memprof.simulation.tensors import Contents, Tensors, Trust, is_float, is_kept

READ = "The script read placeholder values at {}. Any choice that it made by them may differ."
SHAPED = (
    "Placeholder values set a shape at {}. Masks are taken to select everything, and routers to "
    "spread their tokens evenly."
)


def mapped(change: Callable[[Tensor], Any], value: Any, everywhere: bool = False) -> Any:
    """`value`, with each simulated tensor in it replaced, or with every tensor."""
    if isinstance(value, Tensor):
        return change(value) if everywhere or value.is_cuda else value
    if type(value) in (list, tuple):
        return type(value)(mapped(change, each, everywhere) for each in value)
    if type(value) is dict:
        return {name: mapped(change, each, everywhere) for name, each in value.items()}
    return value


def flat(value: Any) -> list[Tensor]:
    if type(value) in (list, tuple):
        return [tensor for each in value for tensor in flat(each)]
    return [value] if isinstance(value, Tensor) else []


class Values:
    """What makes or reads a host tensor here must run `unobserved`."""

    def __init__(self, tensors: Tensors) -> None:
        self._contents = tensors.contents

    def trust(self, tensors: Iterable[Tensor]) -> Trust:
        """The least of any. A storage made of bytes may have come to hold many floats."""
        least = Trust.EXACT
        for tensor in tensors:
            own = self._contents(tensor)
            if own.trust is Trust.BLIND or not is_kept(own.size, tensor.dtype):
                return Trust.BLIND
            least = max(least, own.trust)
        return least

    def can_keep(self, tensor: Tensor) -> bool:
        return is_kept(self._contents(tensor).size, tensor.dtype)

    def is_whole(self, tensor: Tensor) -> bool:
        return tensor.numel() * tensor.element_size() == self._contents(tensor).size

    def on_host(self, tensor: Tensor) -> Tensor:
        """A view of its kept values."""
        own, dtype = self._contents(tensor), tensor.dtype
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=dtype, device="cpu")
        if own.data is None:
            own.data = np.zeros(own.size, np.uint8)
        whole = torch.frombuffer(own.data, dtype=dtype, count=own.size // dtype.itemsize)
        view = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else view

    def one(self, tensor: Tensor) -> Tensor:
        """One element, to stand for them all."""
        if self.trust([tensor]) is not Trust.BLIND and tensor.numel():
            return self.on_host(tensor)[(0,) * tensor.dim()].clone()
        value = 1 if is_float(tensor.dtype) else self._contents(tensor).placeholder
        return torch.tensor(value, device="cpu").to(tensor.dtype)

    def mark(self, tensor: Tensor, trust: Trust) -> None:
        """After a write on the host, which may have covered only a part of the storage."""
        own: Contents = self._contents(tensor)
        own.trust = trust if self.is_whole(tensor) else max(own.trust, trust)

    def forget(self, tensor: Tensor, like: Tensor | None = None) -> None:
        """Its placeholder becomes that of `like`, which needs no host tensor."""
        placeholder = 0
        if like is not None and not is_float(tensor.dtype):
            placeholder = 1 if is_float(like.dtype) else self._contents(like).placeholder
        self._contents(tensor).forget(placeholder)

    def replace(self, tensor: Tensor, placeholder: int) -> None:
        self._contents(tensor).forget(placeholder)

    def invent_indices(self, tensor: Tensor, choices: int) -> None:
        """They take turns, so a router spreads its tokens evenly. A generated token is then from
        inside the vocabulary, and the special ones that end a text are at its edges."""
        if self.can_keep(tensor) and choices:
            iterations = torch.arange(tensor.numel(), device="cpu") + choices // 3
            self.on_host(tensor).copy_((iterations % choices).view(tensor.shape))
            self.mark(tensor, Trust.INVENTED)
