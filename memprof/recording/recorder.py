"""`memprof.record()`: the profiler, with a census at each end of each window."""

import gzip
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from memprof.errors import InputError
from memprof.readers.live import ooms
from memprof.readers.live.names import text_of
from memprof.readers.live.objects import Census
from memprof.recording import bookends, census
from memprof.recording.deaths import DeathWatch
from memprof.semantics.marks import FAILURE_EVENT

_FLAGS: dict[str, Any] = {"record_shapes": True, "profile_memory": True, "with_stack": True}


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
        opened, storages = bookends.opening(objects)
        watch = DeathWatch(opened, storages)
        self._owners = census.Owners(objects)
        del storages, objects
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
        bookends.close(opened, self._owners.now())
        opened.stepped = self._is_scheduled or self.step_num > 0
        result: Any = self.profiler and self.profiler.kineto_results
        # Older versions of torch give the size of a failed request only in the Chrome export,
        # which can be made just once, so it is kept for the user.
        if not hasattr(result, "trace_activities") and any(
            text_of(event) == FAILURE_EVENT for event in result.events()
        ):
            folder = tempfile.TemporaryDirectory(prefix="memprof-")
            path = Path(folder.name, "trace.json")
            super().export_chrome_trace(str(path))
            self._export = folder
            opened.failures = ooms.from_export(path)
        return opened
