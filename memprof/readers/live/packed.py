"""Measures quantized weights, which torch packs into objects that are not tensors."""

from typing import Any

import torch
from torch import Tensor, nn

_PACKED = ("__torch__.torch.classes.quantized.", "__torch__.torch.classes.rnn.")


def packed_weights_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if _is_packed(value)}


def measure_packed(packed: object, module: nn.Module) -> tuple[int, list[Tensor]]:
    """Returns a packed weight's bytes, without kernel padding, and the plain tensors in it.

    The only way to measure a packed weight is to unpack a copy.
    """
    is_half = vars(module).get("dtype") is torch.float16  # these unpack to float32
    size, held, pending = 0, [], [packed]
    while pending:
        item: Any = pending.pop()
        if isinstance(item, tuple | list):
            pending += item
        elif _is_packed(item):
            pending.append(item.__getstate__())
        elif isinstance(item, Tensor) and item._use_count() > 1:  # type: ignore[attr-defined]
            held.append(item)  # not a copy, such as a bias
        elif isinstance(item, Tensor):
            size += item.nbytes // (2 if is_half else 1)
    return size, held


def _is_packed(value: Any) -> bool:
    return type(value) is torch.ScriptObject and value._type().qualified_name().startswith(_PACKED)
