"""Runs the holder searches of one window, and decides how often and how far to search."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import partial
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import _RecordFunctionFast
from torch.optim import Optimizer

from memprof.readers.live.objects import HolderSearch, LiveScan
from memprof.readers.live.parts import Location
from memprof.readers.live.walk import SEARCH_MARK
from memprof.recording import guard, tracing
from memprof.recording.free_watcher import FreeWatcher
from memprof.recording.heap import only
from memprof.recording.holders import cycles, notebook, roots, user_code
from memprof.recording.holders.holds import (
    foreign_storages,
    holds_of,
    plain_parts,
    reached_storages,
)
from memprof.recording.holders.naming import Path
from memprof.recording.holders.search import Search
from memprof.recording.safety import is_safe_point
from memprof.trace import Affects, Note
from memprof.trace.gc_pause import gc_paused

TensorLister = Callable[[int], list[Any]]  # takes the number found, and lists all tensors
# Limits in objects searched, so that they are the same on any machine.
_MAX_FOR_LOCALS, _MAX_PER_SEARCH, _MAX_FOR_FINAL_SEARCH = 200, 40_000, 1_000_000
_BACKOFF_COST = 100_000  # a trigger is used half as often each time that it has cost this much
_FIXED_COST, _NAMING_COST = 50, 30
# Unexplained preexisting tensors below 1/100 of all bytes are not worth searching the heap for.
_NEGLIGIBLE = 100
_TRUNCATED = Note(
    "The search for holders stopped at its limit, so some holders are unknown.", Affects.BREAKDOWN
)


class SearchTrigger(StrEnum):
    """What starts a search. The value is the holder's name for the arguments of that call."""

    CALL = "the model's input"
    BACKWARD = "the loss"
    STEP = ""
    INNER_CALL = "a layer's input"


class ReferrerScanner:
    """Searches near the user's variables, where most holders are.

    Only the final search also covers the libraries, and only if some tensors have no holder yet.
    """

    def __init__(self, live_scan: LiveScan, watcher: FreeWatcher) -> None:
        self._live_scan, self._watcher = live_scan, watcher
        self._numbers = count()
        self._trigger_counts: Counter[SearchTrigger] = Counter()
        self._costs: Counter[SearchTrigger] = Counter()
        self._exception_id: int | None = None  # of the exception being handled at the last search
        self._has_failed = False

    def search(
        self, trigger: SearchTrigger, frame: FrameType, passed: Iterable[object] = ()
    ) -> None:
        """Searches while the profiler runs. Inside a model, only the locals of `frame` are
        roots."""
        self._trigger_counts[trigger] += 1
        if self._trigger_counts[trigger] % 2 ** (self._costs[trigger] // _BACKOFF_COST):
            return
        tracing.suspend(tracing.state())
        try:
            if is_safe_point(frame):
                number = next(self._numbers)
                with _RecordFunctionFast(f"{SEARCH_MARK}{number}"):
                    self._run(number, partial(self._search_nearby, trigger, frame, passed))
        finally:
            tracing.resume(tracing.state())

    def finish(self, list_tensors: TensorLister) -> None:
        """Makes the final search, after the profiler has stopped.

        The caller must hold no tensor in a list other than the one that `list_tensors` returns.
        """
        self._run(None, partial(self._search_everywhere, list_tensors))

    def _run(self, number: int | None, search: Callable[[], Search]) -> None:
        if self._has_failed:
            return
        try:
            with gc_paused(), torch._C.DisableTorchFunction():
                reached = reached_storages(found := search())
                watched = {} if number is None else self._watcher.add(foreign_storages(reached))
                holds = holds_of(found, reached)
                self._live_scan.searches.append(HolderSearch(number, holds, watched))
        except Exception as error:
            if guard.belongs_to_script(error):
                raise
            self._has_failed = True
            text = f"The search for holders failed ({guard.describe_error(error)})."
            self._live_scan.notes.append(Note(text, Affects.BREAKDOWN))

    def _search_nearby(
        self, trigger: SearchTrigger, frame: FrameType, passed: Iterable[object]
    ) -> Search:
        """Skips parameters and optimizer state, which persist and are named by the final search.

        The first backward pass has them too, for models in a function that returns before then.
        """
        if trigger is SearchTrigger.INNER_CALL:
            search = Search(user_code.modules(), (nn.Module, nn.Parameter, Optimizer, type), False)
            search.follow(roots.of_frame(frame), _MAX_FOR_LOCALS)
        else:
            is_first = trigger is SearchTrigger.BACKWARD and self._trigger_counts[trigger] == 1
            search = Search(user_code.modules(), () if is_first else (nn.Parameter, Optimizer))
            self._exception_id = id(sys.exception())
            self._follow_names(search, user_code.stack(frame))
            path = Path.root(str(trigger), is_users=False, is_final=True, kind=None)
            given = [(each, path) for each in passed if not issubclass(type(each), nn.Module)]
            search.follow(given, search.cost + _MAX_PER_SEARCH // 2)
            if is_first:  # it happens once, and must not make later searches rarer
                return search
        self._costs[trigger] += search.cost + _FIXED_COST + _NAMING_COST * len(search.found)
        return search

    def _follow_names(self, search: Search, frames: list[FrameType]) -> None:
        search.follow(roots.of_user(search, frames), _MAX_PER_SEARCH)
        others = [*notebook.roots(), *roots.of_called_libraries(frames)]
        if id(sys.exception()) == self._exception_id:
            others.append((sys.exception(), Path.root("the exception being handled")))
        search.follow(others, search.cost + _MAX_PER_SEARCH // 2)

    def _search_everywhere(self, list_tensors: TensorLister) -> Search:
        modules, frames = user_code.modules(), user_code.stack(sys._getframe(1))
        if (error := sys.exception()) and id(error) != self._exception_id:
            # The exception is new, so its traceback has the stack at the failure.
            frames += [each for each, _ in traceback.walk_tb(error.__traceback__)]
        search = Search(modules)
        search.is_final = True
        self._follow_names(search, frames)
        objects = list_tensors(len({id(tensor) for tensor, _ in search.found}))
        if not objects:
            return search
        unexplained = _Unexplained(search, objects, self._live_scan)
        if unexplained.is_significant():
            search.collect_container_tensors()
        if unexplained.is_significant():  # the user's, before the libraries use up the limit
            search.finish_shorter_containers(search.cost + _MAX_FOR_FINAL_SEARCH // 4)
        if unexplained.is_significant():
            search.is_truncated, search.enters_libraries = False, True
            search.follow(
                [*roots.of_threads(), *roots.of_libraries(search)], _MAX_FOR_FINAL_SEARCH * 3 // 4
            )
        if unexplained.is_significant():
            search.finish_containers(_MAX_FOR_FINAL_SEARCH)
        if unexplained.is_significant():
            was_truncated = search.is_truncated
            unnamed = cycles.unnamed_roots(search, modules, objects)
            search.abandon()
            search.follow(unnamed, search.cost + _MAX_FOR_FINAL_SEARCH // 4)
            self._live_scan.notes += [_TRUNCATED] * (was_truncated and unexplained.is_significant())
        return search


class _Unexplained:
    """The storages of Python's tensors that a search has not reached yet."""

    def __init__(self, search: Search, objects: list[Any], live_scan: LiveScan) -> None:
        self._search, self._counted = search, 0
        self._sizes: dict[Location, int] = {}
        self._locations: dict[int, Location] = {}  # by the id() of a tensor that is its only part
        for each in only(objects, Tensor):
            for part in plain_parts(each):
                self._sizes[part.location] = part.bytes
                if part.tensor is each:
                    self._locations[id(each)] = part.location
        self._all_bytes = sum(self._sizes.values())
        self._live_scan = live_scan

    def is_significant(self) -> bool:
        found, self._counted = self._search.found[self._counted :], len(self._search.found)
        for tensor, _ in found:
            if (known := self._locations.get(id(tensor))) and not tensor.is_quantized:
                self._sizes.pop(known, None)
            else:
                for part in plain_parts(tensor):
                    self._sizes.pop(part.location, None)
        if sum(self._sizes.values()) * _NEGLIGIBLE > self._all_bytes:
            return True
        watched, dead = self._live_scan.watched, self._live_scan.frees
        preexisting = (location for number, location in enumerate(watched) if number not in dead)
        return bool(self._sizes and set(self._sizes).difference(preexisting))
