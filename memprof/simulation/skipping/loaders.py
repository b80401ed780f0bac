"""Reading a `DataLoader` ahead, so that only its largest batches need to be simulated.

After that the loader keeps its length, and gives those batches in their places. In every other
place it gives one ordinary batch, which costs nothing to skip.
"""

import copy
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch.utils.data import DataLoader

from memprof.simulation.patching import Function, wrap_when_imported
from memprof.simulation.skipping import sizes
from memprof.simulation.skipping.budget import Budget
from memprof.simulation.skipping.coverage import Coverage

_PREFETCHED = 2  # batches that a wrapper may hold before the model sees them


@dataclass
class _Contents:
    """What is known of one loader's batches, over all its epochs."""

    largest: sizes.Largest = field(default_factory=sizes.Largest)
    # The largest in each size, with its position.
    batches: dict[Hashable, tuple[int, Any]] = field(default_factory=dict)
    is_scanned: bool = False
    length: int | None = None


_contents: "WeakKeyDictionary[DataLoader[Any], _Contents]" = WeakKeyDictionary()
_numbers = count()
iterators: "WeakValueDictionary[int, Batches]" = WeakValueDictionary()


def install() -> None:
    def wrapped(usual: Function) -> Function:
        return lambda loader: Batches(usual(loader), loader)

    wrap_when_imported("torch.utils.data:DataLoader.__iter__", wrapped)


class Batches:
    """Stands in for a loader's iterator."""

    def __init__(self, real: Iterator[Any], loader: "DataLoader[Any]") -> None:
        self._real, self._contents = real, _contents.setdefault(loader, _Contents())
        self.loader, self.position = id(self._contents), 0
        self.length = self._contents.length  # None while it is unknown
        with suppress(TypeError):
            self.length = self.length or len(loader)
        self.is_scanned = False
        self.has_shapes = False  # a batch of indices or labels says nothing of the step's size
        self._large: dict[int, Any] = {}  # by position
        self._ordinary: Any = None
        iterators[next(_numbers)] = self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def __len__(self) -> int:
        return len(self._real)  # type: ignore[arg-type]

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if not self.is_scanned:
            batch = next(self._real)
            parts = [each for _, each in sizes.parts(batch)]
            self.has_shapes |= any(getattr(each, "ndim", 2) > 1 for each in parts)
            if not any(getattr(each, "is_cuda", False) for each in parts):
                self._keep_if_larger(self.position, batch)
        elif self.length is not None and self.position >= self.length:
            raise StopIteration
        else:
            batch = _copied(self._large.get(self.position, self._ordinary))
        self.position += 1
        return batch

    def skippable(self) -> int | None:
        """The batches before the next large one, or None if no more will come."""
        waits = [at - self.position for at in self._large if at + _PREFETCHED >= self.position]
        return max(min(waits), 0) if waits else None

    def skip_to(self, position: int) -> None:
        if self.is_scanned:
            self.position = max(self.position, position)

    def scan(self, accumulation: int, budget: Budget, coverage: Coverage) -> None:
        """`accumulation` is the number of batches in a step. An epoch after the first takes the
        large batches that were found then."""
        contents, self.is_scanned = self._contents, True
        try:
            self._ordinary = next(self._real)
        except StopIteration:
            self.length = self.position
            return
        self._keep_if_larger(self.position, self._ordinary)
        if not contents.is_scanned:
            contents.is_scanned = True
            self._read_ahead(budget, coverage)
        usual = sizes.measure(self._ordinary)
        found = {
            position: batch
            for name, (position, batch) in contents.batches.items()
            if sizes.measure(batch)[name] > usual.get(name, 0)
        }
        self._large = {at: batch for at, batch in found.items() if at >= self.position}
        for at, batch in found.items():
            # It may have come before the optimizer's state, or while no gradients were alive.
            if at < self.position or accumulation > 1:
                self._place_again(batch, at, accumulation)

    def _place_again(self, batch: Any, earlier: int, accumulation: int) -> None:
        """In another part of a step than before, and not beside another large batch, which may
        still be alive."""
        later = max(self.position, earlier)  # so that a failure does not come before its step
        places = count(later) if self.length is None else range(later, self.length)
        for at in chain(places, range(self.position, later)):
            is_apart = self._large.keys().isdisjoint((at - 1, at, at + 1)) and at != earlier + 1
            if is_apart and (accumulation == 1 or (at - earlier) % accumulation):
                self._large[at] = batch
                return

    def _read_ahead(self, budget: Budget, coverage: Coverage) -> None:
        began, largest, read = time.monotonic(), self._contents.largest, self.position + 1
        for batch in self._real:
            self._keep_if_larger(read, batch)
            read += 1
            coverage.show_progress(f"looking for large batches, at {read:,}")
            if time.monotonic() - began > budget.seconds_for_data(largest.has_varied):
                coverage.note_unseen_batches(read, self.length, largest.has_varied)
                return
        self.length = self._contents.length = read

    def _keep_if_larger(self, position: int, batch: Any) -> None:
        if names := self._contents.largest.add(sizes.measure(batch)):
            self._contents.batches |= dict.fromkeys(names, (position, _copied(batch)))


def _copied(batch: Any) -> Any:
    """Its containers are new, since scripts change them. Its tensors are shared."""
    shared = {id(value): value for _, value in sizes.parts(batch)}
    with suppress(TypeError, RuntimeError):  # it holds something that cannot be copied
        return copy.deepcopy(batch, shared)
    return batch
