"""Measuring a batch, to tell whether it may need more memory than any before it."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

Sizes = dict[Hashable, int]
_DEEPEST, _MAX_FIELDS, _MAX_PARTS = 5, 8, 20_000


def parts(batch: object) -> Iterator[tuple[Hashable, Any]]:
    """Its tensors, arrays, texts and lists of numbers, each with its place in the batch. The
    elements of a long list share one place."""
    found: list[tuple[tuple[Hashable, ...], Any]] = [((), batch)]
    for place, value in found:
        is_list = isinstance(value, list | tuple)
        is_numbers = is_list and all(isinstance(each, int | float) for each in value[:2])
        if is_numbers or isinstance(value, Tensor | np.ndarray | str | bytes):
            yield place, value
        elif len(place) == _DEEPEST or len(found) > _MAX_PARTS:
            continue
        elif is_list:
            has_fields = len(value) <= _MAX_FIELDS and not isinstance(value[0], str)
            found += [((*place, at * has_fields), each) for at, each in enumerate(value)]
        elif isinstance(value, Mapping):
            found += [((*place, name), each) for name, each in value.items()]
        elif not isinstance(value, nn.Module | type) and not callable(value):
            fields = getattr(value, "__dict__", {})
            found += [((*place, name), each) for name, each in fields.items()]


def measure(batch: object) -> Sizes:
    """For each place: its elements, each axis, and the elements times each inner axis, with which
    attention grows."""
    sizes: Counter[Hashable] = Counter()
    for place, value in parts(batch):
        if isinstance(value, Tensor) and value.is_nested:
            shape: tuple[int, ...] = (value.numel(),)
        else:
            shape = tuple(value.shape) if isinstance(value, Tensor | np.ndarray) else (len(value),)
        sizes[place] += (elements := math.prod(shape))
        for axis, length in enumerate(shape):
            sizes[place, axis] = max(sizes[place, axis], length)
            sizes[place, axis, "pairs"] += elements * length * (axis > 0)
    return dict(sizes)


class Largest:
    """The largest of each size so far."""

    def __init__(self) -> None:
        self._sizes: Sizes = {}
        self.has_varied = False

    def forget(self) -> None:
        self._sizes = {}

    def add(self, sizes: Sizes) -> list[Hashable]:
        """Returns the names of those that are larger than before."""
        self.has_varied |= bool(self._sizes) and sizes != self._sizes
        larger = [name for name, size in sizes.items() if size > self._sizes.get(name, 0)]
        self._sizes = sizes | self._sizes | {name: sizes[name] for name in larger}
        return larger
