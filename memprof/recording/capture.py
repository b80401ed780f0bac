"""The capture window that `record()` and `memprof run` share.

A window surrounds a profiler with what the profiler cannot see:

1. `open` scans the live tensors, and starts to watch for their frees.
2. `start` starts the profiler. While it runs, the caller triggers `scanner` to search for holders.
3. `stop` stops the profiler, makes the final search, and scans the modules and optimizers.

All of this is collected in `live_scan`, which `readers.live.result.assemble` joins with the
profiler's events. The caller supplies the profiler, because `record()` must be a
`torch.profiler.profile`, while `memprof run` needs one that the script cannot notice.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.profiler import record_function

from memprof.readers.live import machine
from memprof.readers.live.objects import LiveScan
from memprof.readers.live.torch_versions import CAN_READ_SAVED_TENSORS
from memprof.recording.free_watcher import FreeWatcher
from memprof.recording.heap import (
    InstanceCache,
    InstanceCount,
    instances,
    instances_of_rare_class,
    only,
)
from memprof.recording.live_scan import Storages, scan
from memprof.recording.naming_scanner import NamingScanner
from memprof.recording.weak_references import install_release_override
from memprof.trace import Note
from memprof.trace.gc_pause import gc_paused

_SAVED_TENSORS_HIDDEN = (
    "Tensors that only an earlier autograd graph holds are missing. Counting them needs torch 2.10."
)
_modules_and_optimizers = InstanceCache(
    lambda: instances(nn.Module, Optimizer), nn.Module, Optimizer
)
# An open scope also has a ScriptObject, so one reference less to either class cannot hide it.
_scopes = InstanceCache(
    lambda: instances_of_rare_class(record_function), record_function, torch.ScriptObject
)


class CaptureWindow:
    """Holds no tensor, and no reference to the profiler."""

    def __init__(self, live_scan: LiveScan, watcher: FreeWatcher, tensors: InstanceCount) -> None:
        self.live_scan, self._watcher, self._tensors = live_scan, watcher, tensors
        self.scanner = NamingScanner(live_scan, watcher)

    @classmethod
    def open(cls) -> tuple[Self, Storages]:
        """Returns a new window, and the live storages, which the caller must drop at once."""
        install_release_override()
        objects = scanned_objects()
        tensors = InstanceCount(Tensor, len(only(objects, Tensor)))
        found = scan(objects)
        live_scan = LiveScan(
            found.records,
            models=found.models,
            totals=machine.allocator_totals(),
            rank=machine.rank(),
        )
        if found.has_graphs and not CAN_READ_SAVED_TENSORS:
            live_scan.notes.append(Note(_SAVED_TENSORS_HIDDEN))
        window = cls(live_scan, FreeWatcher(live_scan, found.storages), tensors)
        window.scanner.update_variables()
        return window, found.storages

    def start(self, start_profiler: Callable[[], None]) -> None:
        """Starts the profiler, or restarts it after a `stop` that was not final."""
        try:
            start_profiler()
        except BaseException:
            self.abandon()
            raise

    def stop(
        self,
        stop_profiler: Callable[[], None],
        objects: list[Any] | None = None,
        is_final: bool = True,
    ) -> Storages:
        """Returns the storages of the modules and optimizers, which the caller must drop at once.

        A caller that has listed the live modules, optimizers and tensors for a final stop passes
        them as `objects`, to save a pass over the heap. No other list of the
        caller's may hold a tensor, or the search would take that list for a holder.
        """
        # A tensor that the collector freed between the profiler and the search would go unseen.
        with gc_paused():
            if is_final:
                self._watcher.close()
            stop_profiler()
            if objects is None:
                if is_final:
                    self.scanner.finish(self._tensors.instances_unless_all_found)
                return self._scan_at_close(_modules_and_optimizers.get())
            if is_final:
                self.scanner.finish(lambda _: objects)
            return self._scan_at_close(objects)

    def close_unstarted(self) -> None:
        """Ends a window that ran no profiler. It shows the live tensors and their holders."""
        self._watcher.close()
        self.scanner.finish(lambda _: instances(Tensor))

    def abandon(self) -> None:
        """Removes the window's callbacks from the process, without a closing scan."""
        self._watcher.close()

    def _scan_at_close(self, objects: list[Any]) -> Storages:
        found = scan(only(objects, nn.Module, Optimizer))
        self.live_scan.closing = found.records
        self.scanner.update_variables()
        self.live_scan.freed_models = self.live_scan.models.keys() - found.models.keys()
        self.live_scan.models |= found.models
        if self.live_scan.rank is None:
            self.live_scan.rank = machine.rank()
        return found.storages


def scanned_objects() -> list[Any]:
    """Returns the live tensors, modules and optimizers, by one pass over the heap."""
    objects = instances(Tensor, nn.Module, Optimizer, record_function)
    _modules_and_optimizers.set(only(objects, nn.Module, Optimizer))
    _scopes.set(only(objects, record_function))
    return only(objects, Tensor, nn.Module, Optimizer)


def end_open_scopes() -> None:
    """Ends each `record_function`, for a profiler that stops inside its scope.

    A scope that outlived the profiler would later write into the profiler's freed records.
    """
    with torch._C.DisableTorchFunction():
        for scope in _scopes.get():
            if vars(scope).get("record") is not None:
                torch.ops.profiler._record_function_exit._RecordFunction(scope.record)
