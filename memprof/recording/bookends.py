"""The census at each end of a window."""

from typing import Any

from memprof.readers.live import machine
from memprof.readers.live.objects import Census
from memprof.recording import census

_HIDDEN_GRAPHS = (
    "This version of torch does not show what earlier autograd graphs have saved, so tensors "
    "that only such a graph keeps alive are missing."
)


def opening(objects: list[Any]) -> tuple[Census, census.Storages]:
    found = census.count(objects)
    opened = Census(found.sightings, models=found.models, totals=machine.allocator_totals())
    opened.rank = machine.rank()
    opened.notes += [_HIDDEN_GRAPHS] * (found.has_graphs and not census.CAN_READ_GRAPHS)
    return opened, found.storages


def close(opened: Census, owners: list[Any]) -> census.Storages:
    """Adds what the modules and optimizers in `owners` now say, and gives their storages."""
    found = census.count(owners)
    opened.closing = found.sightings
    opened.models |= found.models
    opened.rank = machine.rank() if opened.rank is None else opened.rank
    return found.storages
