"""A window that is a single moment: the live tensors, their holders, and their lines if known."""

import time
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from types import CodeType, FrameType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memprof.readers.frames import CallSite
from memprof.readers.live import machine, result
from memprof.readers.live.installed import MEMPROF_FOLDER
from memprof.readers.live.model_names import ModelNames
from memprof.readers.live.objects import HolderSearch, LiveScan
from memprof.readers.live.parts import Location
from memprof.readers.live.walk import EventTreeWalk
from memprof.recording.capture import CaptureWindow
from memprof.recording.holders import roots, user_code
from memprof.recording.holders.holds import holds_of, reached_storages
from memprof.recording.holders.search import Search
from memprof.recording.live_scan import Storages, scan
from memprof.recording.script.failures import shortened
from memprof.recording.script.storage_ids import StorageIds, ids_of_allocations
from memprof.recording.script.window import Entry, RecordedWindow, window_numbers
from memprof.recording.watching import Block, Stack
from memprof.trace import BEFORE, NEVER, NONE, Allocations, Origin, Trace
from memprof.trace.joining import Part

_MAX_OBJECTS, _MAX_TENSORS = 40_000, 10_000
_TENSOR_COST = 50  # of describing and naming a tensor, in objects searched


class FoundTensors(NamedTuple):
    live_scan: LiveScan
    storages: Storages
    cost: int = 0  # in objects searched


def everything() -> FoundTensors:
    """Lists every tensor, by a pass over the heap."""
    capture, storages = CaptureWindow.open()
    capture.close_unstarted()
    return FoundTensors(capture.live_scan, storages)


def near_variables(frame: FrameType) -> FoundTensors:
    """Lists the tensors that the user's variables lead to, and the locals of the functions that
    they have called. That is many times faster than a pass over the heap."""
    frames, search = user_code.stack(frame), Search(user_code.modules())
    with torch._C.DisableTorchFunction():
        search.follow(roots.of_user(search, frames), _MAX_OBJECTS)
        search.follow(_called_locals(frames), search.cost + _MAX_OBJECTS // 2)
        search.collect_container_tensors()
        cost = search.cost + len(search.found)
        del search.found[_MAX_TENSORS:]
        holds = holds_of(search, reached_storages(search))
    reached = [*(tensor for tensor, _ in search.found), *search.parents.values()]
    kinds = Tensor, nn.Module, Optimizer
    found = scan([*{id(each): each for each in reached if issubclass(type(each), kinds)}.values()])
    live_scan = LiveScan(found.records, models=found.models, rank=machine.rank())
    live_scan.searches.append(HolderSearch(None, holds, {}))
    return FoundTensors(live_scan, found.storages, cost + _TENSOR_COST * len(search.found))


def _called_locals(frames: list[FrameType]) -> Iterator[roots.Root]:
    """Includes torch's own, since `Module.to` may have the only reference to a new model."""
    is_called = False
    for frame in frames:
        file = frame.f_code.co_filename
        if user_code.is_user_file(file):
            is_called = True
        elif is_called and not file.startswith(MEMPROF_FOLDER):
            yield from roots.of_frame(frame, is_users=False)


def nothing() -> FoundTensors:
    return FoundTensors(LiveScan(rank=machine.rank()), [])


class Scan:
    """Keeps only names and numbers. Most scans are replaced, so the trace is built on demand.

    `blocks` has the latest block that the allocator reported at each place. With `peak`, what the
    scan did not find of that level becomes one more allocation.
    """

    def __init__(
        self,
        found: FoundTensors,
        entry: Entry,
        storage_ids: StorageIds,
        names: ModelNames,
        blocks: Mapping[Location, Block],
        peak: tuple[str, Block] | None = None,
    ) -> None:
        self._number, self._time, self._entry = next(window_numbers), time.time_ns(), entry
        self._live_scan, self._ids = found.live_scan, storage_ids.assign(found.storages)
        self._live_scan.names, self._peak, self._storage_ids = names, peak, storage_ids
        self._stacks = {
            each.location: block.stack
            for each in found.live_scan.opening
            if (block := blocks.get(each.location)) and block.bytes == each.bytes
        }

    def with_higher_peak(self, block: Block, entry: Entry) -> "Scan | None":
        """Returns this scan with a later peak of the same iteration, if all that it found on that
        device is still alive. What was added since is one allocation, with the stack of `block`."""
        if self._peak is None or entry != self._entry or not self._is_alive_on(self._peak[0]):
            return None
        later = copy(self)
        vars(later).pop("recorded", None)
        later._peak = self._peak[0], block
        return later

    @cached_property
    def recorded(self) -> RecordedWindow:
        walk = EventTreeWalk()
        walk.marks[0] = self._time
        stacks = {*self._stacks.values(), *([self._peak[1].stack] if self._peak else [])}
        ordered = sorted(stacks, key=_sites)  # so that the file is the same in every run
        frames = {stack: walk.stacks.of_stack(_sites(stack)) for stack in ordered}
        trace = result.assemble(walk, self._live_scan)
        allocations = trace.allocations
        places = zip(
            trace.strings.decode(allocations.device), allocations.address.tolist(), strict=True
        )
        lines = [frames[self._stacks[each]] if each in self._stacks else NONE for each in places]
        trace = replace(trace, allocations=allocations.replace(frame=np.array(lines, np.int64)))
        if self._peak:
            trace = self._with_peak(trace, *self._peak, frames.__getitem__)
        opening = ids_of_allocations(trace, trace.allocations.start == BEFORE, self._ids)
        closing = ids_of_allocations(trace, trace.allocations.end == NEVER, self._ids)
        entry = self._entry._replace(time=self._time)
        return RecordedWindow(self._number, Part(trace, opening, closing), [entry])

    def _is_alive_on(self, device: str) -> bool:
        alive, found = self._storage_ids.assign([]), self._live_scan.opening
        own = (each.location for each in found if each.location[0] == device)
        return all(alive.get(each) == self._ids.get(each) for each in own)

    def _with_peak(
        self, trace: Trace, device: str, block: Block, frame_of: Callable[[Stack], int]
    ) -> Trace:
        """Makes the block that reached the peak the latest allocation, with the peak's stack."""
        allocations, code, frame = (
            trace.allocations,
            trace.strings.code(device),
            frame_of(block.stack),
        )
        is_own = allocations.device == code
        is_block = is_own & (allocations.address == block.address)
        rest = block.level - int(allocations.bytes[is_own].sum())
        rest = rest if is_block.any() else max(rest, block.bytes)
        allocations = allocations.replace(
            start=np.where(is_block, self._time, allocations.start),
            frame=np.where(is_block, frame, allocations.frame),
        )
        unreached = Allocations.of(
            device=[code], bytes=rest, start=self._time, end=trace.end, address=0,
            origin=Origin.COUNTED, frame=frame,
        )  # fmt: skip
        return replace(
            trace, allocations=allocations.concat(unreached) if rest > 0 else allocations
        )


def _sites(stack: Stack) -> list[CallSite]:
    return [(shortened(code.co_filename), _line(code, at), code.co_name) for code, at in stack]


def _line(code: CodeType, instruction: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    return next(lines, None) or code.co_firstlineno
