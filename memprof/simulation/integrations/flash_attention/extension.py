"""The module `flash_attn_2_cuda`. Each function allocates what the one in `flash_api.cpp` does.

A batch is (batch, length, heads, width), or (tokens, heads, width) with cumulative lengths.
"""

from typing import Any

import torch
from torch import Tensor

from memprof.simulation import locations
from memprof.simulation.device import Device
from memprof.units import round_up

_BLOCK = 128  # rows
_MAX_WIDTH = 256
# Where the trailing arguments of the backward functions have `deterministic`.
_DETERMINISTIC, _VARLEN_DETERMINISTIC = 7, 10


class Extension:
    def __init__(self, device: Device) -> None:
        self._device = device

    def fwd(self, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
        return self._forward(query, key, value)

    varlen_fwd = fwd

    def fwd_kvcache(self, query: Tensor, keys: Tensor, values: Tensor, *_: Any) -> list[Tensor]:
        self._forget(keys, values)
        return self._forward(query, keys, values)[:2]

    def bwd(self, *arguments: Any) -> list[Tensor]:
        query, gradients, rest = arguments[1], arguments[6:9], arguments[9:]
        batch, length = query.shape[:2]
        rows = batch * round_up(length, _BLOCK)
        return self._backward(query, gradients, batch, rows, rest[_DETERMINISTIC])

    def varlen_bwd(self, *arguments: Any) -> list[Tensor]:
        query, gradients, starts, rest = arguments[1], arguments[6:9], arguments[9], arguments[11:]
        batch = len(starts) - 1
        rows = len(query) + batch * _BLOCK
        return self._backward(query, gradients, batch, rows, rest[_VARLEN_DETERMINISTIC])

    def _forward(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        self._check(query, key, value)
        results = forward_results(query)
        self._forget(*results)
        return results

    def _backward(
        self, query: Tensor, gradients: tuple[Tensor, ...], batch: int, rows: int, is_exact: bool
    ) -> list[Tensor]:
        """The query's gradient is accumulated in float32, in a copy for each group of
        multiprocessors if it must be deterministic. With grouped-query attention, the key's and
        value's gradients are held for every head before they are summed."""
        heads, width = query.shape[-2:]
        copies = -(-self._device.gpu.multiprocessors // (batch * heads)) if is_exact else 1
        padded = round_up(width, 32 if width <= 128 else 64)
        row_sums = query.new_empty(heads, rows, dtype=torch.float32)
        scratch = [query.new_empty(copies, rows, heads, padded, dtype=torch.float32)]
        scratch += (
            query.new_empty(*each.shape[:-2], heads, width)
            for each in gradients[1:]
            if each.size(-2) != heads
        )
        self._forget(*gradients, row_sums)
        return [*gradients, row_sums]

    def _check(self, query: Tensor, *others: Tensor) -> None:
        """A script that would fail on a GPU must not seem to fit."""
        gpu = self._device.gpu
        if gpu.capability < (8, 0):
            self._device.listener.refuse(
                f"FlashAttention-2, at {locations.here()}, does not run on {gpu.name}: it needs "
                'capability 8.0 or later. Use attn_implementation="sdpa", or another --gpu.'
            )
        if query.dtype not in (torch.float16, torch.bfloat16):
            raise RuntimeError(f"FlashAttention needs float16 or bfloat16, but got {query.dtype}")
        if any(each.dtype != query.dtype or not each.is_cuda for each in (query, *others)):
            raise RuntimeError("FlashAttention needs a query, key and value of one dtype, on CUDA")
        if query.size(-1) > _MAX_WIDTH:
            raise RuntimeError(f"FlashAttention needs a head dimension of at most {_MAX_WIDTH}")

    def _forget(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._device.values.forget(tensor)


def forward_results(query: Tensor) -> list[Tensor]:
    """The output, the softmax's log-sum-exp, its unused probabilities, and the RNG's state."""
    *batch, length, heads, _ = query.shape
    return [
        torch.empty_like(query),
        query.new_empty(*batch, heads, length, dtype=torch.float32),
        query.new_empty(0),
        query.new_empty(2, dtype=torch.int64),
    ]
