"""The census at each end of a window."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from memprof.readers.live import graphs, machine
from memprof.readers.live.objects import LiveScan
from memprof.recording import live_scan

_HIDDEN_GRAPHS = (
    "This version of torch does not show what earlier autograd graphs have saved, so tensors "
    "that only such a graph keeps alive are missing."
)


def opening(objects: list[Any]) -> tuple[LiveScan, live_scan.Storages]:
    found = live_scan.count(objects)
    opened = LiveScan(found.records, models=found.models, totals=machine.allocator_totals())
    opened.rank = machine.rank()
    opened.notes += [_HIDDEN_GRAPHS] * (found.has_graphs and not graphs.CAN_READ_GRAPHS)
    return opened, found.storages


def close(opened: LiveScan, objects: list[Any]) -> live_scan.Storages:
    """Adds what the modules and optimizers among `objects` now say, and gives their storages."""
    found = live_scan.count([e for e in objects if issubclass(type(e), nn.Module | Optimizer)])
    opened.closing = found.records
    opened.models |= found.models
    opened.rank = machine.rank() if opened.rank is None else opened.rank
    return found.storages
