"""Reads the nodes and saved tensors of a live autograd graph."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from memprof.readers.live.torch_versions import CAN_READ_SAVED_TENSORS

_grad_fn = vars(torch._C.TensorBase)["grad_fn"].__get__


def is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return _grad_fn(tensor) is None
    except RuntimeError:  # as in `grad_fn_of`
        return False


def grad_fn_of(tensor: torch.Tensor) -> Any:
    try:
        return _grad_fn(tensor)
    except RuntimeError:  # a view whose base has been written to
        return None


def sequence_number_of(node: Any) -> int:
    """Returns a node's sequence number, which is higher for a later node."""
    try:
        return int(node._sequence_nr())
    except RuntimeError:  # a custom function's ctx has outlived its node
        return 0


def next_nodes(node: Any) -> list[Any]:
    try:
        return [parent for parent, _ in node.next_functions if parent is not None]
    except RuntimeError:  # a custom function's ctx has outlived its node
        return []


def saved_by(node: Any) -> Iterator[object]:
    """Yields a node's saved tensors, or what a saved-tensor hook has packed them into."""
    for name in _saved_names(type(node)) if CAN_READ_SAVED_TENSORS else ():  # type: ignore[arg-type]
        with suppress(RuntimeError):  # backward has released it
            value = getattr(node, name)
            for each in value if isinstance(value, tuple | list) else [value]:
                if (saved := getattr(each, "data", None)) is not None:
                    yield saved


def saved_in_graphs(results: list[torch.Tensor]) -> Iterator[object]:
    """Yields what the autograd graphs of `results` have saved for backward."""
    pending, visited = list(map(grad_fn_of, results)), {None}
    while pending and CAN_READ_SAVED_TENSORS:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            pending += next_nodes(node)
            yield from saved_by(node)


@cache
def _saved_names(node: type) -> list[str]:
    return [name for name in dir(node) if name.startswith("_raw_saved_")]
