"""`memprof.record()`: the profiler, with a census at each end of each window."""

import gzip
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from memprof.errors import InputError
from memprof.readers import chrome
from memprof.readers.live import machine
from memprof.readers.live.names import text_of
from memprof.readers.live.objects import Census
from memprof.recording import census
from memprof.recording.deaths import DeathWatch

_FLAGS: dict[str, Any] = {"record_shapes": True, "profile_memory": True, "with_stack": True}
_HIDDEN_GRAPHS = (
    "This version of torch does not show what earlier autograd graphs have saved, so tensors "
    "that only such a graph keeps alive are missing."
)


class Recording(torch.profiler.profile):
    def __init__(self, **options: Any) -> None:
        if not options.get("profile_memory", True):
            raise InputError("profile_memory=True required for memory profiling.")
        super().__init__(**_FLAGS | options)
        self._memprof_census: Census | None = None  # of the last finished window
        self._is_scheduled = self.record_steps
        self.record_steps = True  # so that step() marks steps without a schedule too
        self._open: tuple[Census, DeathWatch] | None = None
        self._owners = census.Owners([])
        self._export: tempfile.TemporaryDirectory[str] | None = None

    def start_trace(self) -> None:
        objects = census.instances(torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
        found = census.count(objects)
        opened = Census(found.sightings, models=found.models, totals=machine.allocator_totals())
        opened.rank = machine.rank()
        opened.notes += [_HIDDEN_GRAPHS] * (found.has_graphs and not census.CAN_READ_GRAPHS)
        watch = DeathWatch(opened, found.tensors)
        self._owners = census.Owners(objects)
        del found, objects
        try:
            super().start_trace()
        except BaseException:
            watch.close()
            raise
        self._open, self._export = (opened, watch), None

    def stop_trace(self) -> None:
        opened, self._open = self._open, None
        if opened:
            opened[1].close()
        super().stop_trace()
        if opened:
            self._memprof_census = self._close(opened[0])

    def export_chrome_trace(self, path: str, *args: Any, **kwargs: Any) -> Any:
        if self._export is None:
            return super().export_chrome_trace(path, *args, **kwargs)
        opener = gzip.open if str(path).endswith(".gz") else open
        with Path(self._export.name, "trace.json").open("rb") as source, opener(path, "wb") as copy:
            shutil.copyfileobj(source, copy)
        return None

    def _close(self, opened: Census) -> Census:
        found = census.count(self._owners.now())
        opened.closing = found.sightings
        opened.models |= found.models
        opened.stepped = self._is_scheduled or self.step_num > 0
        opened.rank = machine.rank() if opened.rank is None else opened.rank
        result: Any = self.profiler and self.profiler.kineto_results
        # Older versions of torch give the size of a failed request only in the Chrome export,
        # which can be made just once, so it is kept for the user.
        if not hasattr(result, "trace_activities") and any(
            text_of(event) == "[OutOfMemory]" for event in result.events()
        ):
            folder = tempfile.TemporaryDirectory(prefix="memprof-")
            path = Path(folder.name, "trace.json")
            super().export_chrome_trace(str(path))
            self._export = folder
            with path.open("rb") as stream:
                trace = chrome.read(stream)
            sizes = trace.ooms.requested.tolist(), trace.ooms.reserved.tolist()
            opened.failures = list(
                zip(trace.strings.decode(trace.ooms.device), *sizes, strict=True)
            )
        return opened
