"""What the script's optimizers have yet to do."""

from collections import Counter
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from memprof.readers.live.objects import dense_parts
from memprof.simulation.patching import Function, wrap_when_imported

_STEPS_TO_SHOW_ALL = 2  # in the first, it has no state yet
_alive: WeakSet[Optimizer] = WeakSet()
_made: list[str] = []  # the class of each


def install() -> None:
    def noting(usual: Function) -> Function:
        def initialize(optimizer: Optimizer, *arguments: Any, **options: Any) -> None:
            usual(optimizer, *arguments, **options)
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
    """Whether some weights have an optimizer and too few steps. `steps` is by the id() of each
    one, and a wrapper steps for what it wraps."""
    waiting: set[int] = set()
    done: set[int] = set()
    for each in list(_alive):
        groups = getattr(each, "param_groups", ())
        weights = {id(weight) for group in groups for weight in group["params"]}
        (done if steps[id(each)] >= _STEPS_TO_SHOW_ALL else waiting).update(weights)
    return bool(waiting - done)


def state_bytes() -> int:
    states = [vars(each).get("state", {}) for each in list(_alive)]
    tensors = dense_parts([own for state in states for own in state.values()])
    return sum({each.data_ptr(): each.nbytes for each in tensors if each.is_cuda}.values())
