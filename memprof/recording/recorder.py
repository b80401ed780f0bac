"""`memprof.record()`: the profiler, with a census at each end of each window."""

import gzip
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memprof.errors import InputError
from memprof.readers.live import ooms
from memprof.readers.live.names import text_of
from memprof.readers.live.objects import LiveScan
from memprof.recording import bookends, live_scan
from memprof.recording.free_watcher import FreeWatcher
from memprof.recording.holders.call_hook import CallHook
from memprof.recording.holders.scanner import ReferrerScanner, SearchTrigger
from memprof.recording.live_scan import InstanceCache
from memprof.recording.weak_references import install_release_override
from memprof.semantics.marks import FAILURE_EVENT
from memprof.trace.collector import collector_paused

_FLAGS: dict[str, Any] = {"record_shapes": True, "profile_memory": True, "with_stack": True}
_DEBUGGED = (
    "A debugger or a coverage tool was active, so holders were searched for only at step() and at "
    "the end. The variables of a function that had returned by then are not named."
)


class _Open(NamedTuple):
    live_scan: LiveScan
    population: InstanceCache
    watch: FreeWatcher
    scanner: ReferrerScanner
    tripwire: CallHook


class Recording(torch.profiler.profile):
    def __init__(self, **options: Any) -> None:
        if not options.get("profile_memory", True):
            raise InputError("profile_memory=True required for memory profiling.")
        super().__init__(**_FLAGS | options)
        self._memprof_live_scan: LiveScan | None = None  # of the last finished window
        self._is_scheduled = self.record_steps
        self.record_steps = True  # so that step() marks steps without a schedule too
        self._open: _Open | None = None
        self._export: tempfile.TemporaryDirectory[str] | None = None

    def start_trace(self) -> None:
        install_release_override()
        objects = live_scan.instances(Tensor, nn.Module, Optimizer)
        population = InstanceCache(objects)
        opened, storages = bookends.opening(objects)
        watch = FreeWatcher(opened, storages)
        del storages, objects
        try:
            super().start_trace()
        except BaseException:
            watch.close()
            raise
        scanner = ReferrerScanner(opened, watch)
        self._open = _Open(opened, population, watch, scanner, CallHook(scanner))
        self._export = None
        opened.notes += [_DEBUGGED] * (not self._open.tripwire.is_installed)

    def step(self) -> None:
        if self._open:
            self._open.scanner.search(SearchTrigger.STEP, sys._getframe())
        super().step()

    def stop_trace(self) -> None:
        opened, self._open = self._open, None
        with collector_paused():  # or garbage would go unseen, between the profiler and the search
            if opened:
                opened.tripwire.remove()
                opened.watch.close()
            super().stop_trace()
            if opened:
                opened.scanner.finish(opened.population.tensors_unless_all_found)
                self._memprof_live_scan = self._close(
                    opened.live_scan, opened.population.modules_and_optimizers()
                )

    def export_chrome_trace(self, path: str, *args: Any, **kwargs: Any) -> Any:
        if self._export is None:
            return super().export_chrome_trace(path, *args, **kwargs)
        opener = gzip.open if str(path).endswith(".gz") else open
        with Path(self._export.name, "trace.json").open("rb") as source, opener(path, "wb") as copy:
            shutil.copyfileobj(source, copy)
        return None

    def _close(self, opened: LiveScan, objects: list[Any]) -> LiveScan:
        bookends.close(opened, objects)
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
