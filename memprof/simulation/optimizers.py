"""Tracking the script's optimizers, and whether each has stepped."""

from collections import Counter
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from memprof.readers.live.parts import dense_parts
from memprof.simulation.patching import Function, wrap_when_imported

_STEPS_TO_SHOW_ALL = 2  # an optimizer has no state during its first step
_alive: WeakSet[Optimizer] = WeakSet()
_made: list[str] = []  # the class of each


def install() -> None:
    def noting(original: Function) -> Function:
        def initialize(optimizer: Optimizer, *arguments: Any, **options: Any) -> None:
            original(optimizer, *arguments, **options)
            _alive.add(optimizer)
            _made.append(type(optimizer).__name__)

        return initialize

    wrap_when_imported("torch.optim:Optimizer.__init__", noting)


def were_made() -> bool:
    return bool(_made)


def has_gradients(optimizer: Optimizer) -> bool:
    groups = getattr(optimizer, "param_groups", ())
    return any(weight.grad is not None for group in groups for weight in group["params"])


def are_waiting(steps: Counter[int]) -> bool:
    """Whether any parameter's optimizer has made too few steps. `steps` counts them by the
    optimizer's id(). A wrapper's steps count for the optimizer that it wraps."""
    waiting: set[int] = set()
    done: set[int] = set()
    for each in list(_alive):
        groups = getattr(each, "param_groups", ())
        weights = {id(weight) for group in groups for weight in group["params"]}
        (done if steps[id(each)] >= _STEPS_TO_SHOW_ALL else waiting).update(weights)
    return bool(waiting - done)


def state_bytes() -> int:
    states = [vars(each).get("state", {}) for each in list(_alive)]
    parts = dense_parts([own for state in states for own in state.values()])
    tensors = [each.tensor for each in parts]
    return sum({each.data_ptr(): each.nbytes for each in tensors if each.is_cuda}.values())
