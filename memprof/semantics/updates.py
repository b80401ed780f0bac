"""What torch.optim's optimizers keep for a weight, and need for a moment, with their defaults."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Scratch(NamedTuple):
    """A tensor as large as one of the weights, between two ticks of the update."""

    weight: int
    start: int
    end: int


class Optimizer(NamedTuple):
    state: Callable[[Shape], list[Shape]]
    counts_steps: bool  # in a float32 for each weight, on the CPU unless it is fused
    # From the shapes of one group's weights, and whether they are updated as a list.
    scratch: Callable[[Sequence[Shape], bool], Iterator[Scratch]]
    can_fuse: bool = True


TICKS = 4  # for each weight


def _none(_: Sequence[Shape], __: bool) -> Iterator[Scratch]:
    return iter(())


def _adam(weights: Sequence[Shape], as_list: bool) -> Iterator[Scratch]:
    """The root of the second moment. A loop divides it into a copy, which its variable keeps until
    the next weight's is made."""
    last = TICKS * len(weights) - 1
    for at in range(len(weights)):
        tick = TICKS * at
        if as_list:
            yield Scratch(at, tick, last)
        else:
            yield Scratch(at, tick, tick + 2)
            yield Scratch(at, tick + 1, min(tick + TICKS + 2, last))


def _adafactor(weights: Sequence[Shape], _: bool) -> Iterator[Scratch]:
    """It loops on every device. The estimate of the variance becomes the update, and stays until
    the next weight's is made. A vector's squared gradient stays until the next vector's."""
    last = TICKS * len(weights) - 1
    vectors = [at for at, shape in enumerate(weights) if len(shape) < 2]
    for at, following in zip(vectors, [*vectors[1:], len(weights)], strict=False):
        yield Scratch(at, TICKS * at, min(TICKS * following + 1, last))
    for at in range(len(weights)):
        yield Scratch(at, TICKS * at + 2, min(TICKS * (at + 1) + 3, last))


def _factored(shape: Shape) -> list[Shape]:
    return [(*shape[:-1], 1), (*shape[:-2], 1, shape[-1])] if len(shape) > 1 else [shape]


OPTIMIZERS = {
    "sgd": Optimizer(lambda _: [], False, _none),
    "sgd_momentum": Optimizer(lambda shape: [shape], False, _none),
    "adam": Optimizer(lambda shape: [shape, shape], True, _adam),
    "adafactor": Optimizer(_factored, True, _adafactor, can_fuse=False),
}
