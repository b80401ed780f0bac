"""The searches of one window: when each is worth its cost, and how far it goes."""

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

from memprof.readers.live.objects import LiveScan, Look, Place, bytes_of, place_of
from memprof.readers.live.walk import LOOK_MARK
from memprof.recording import guard, tracing
from memprof.recording.deaths import DeathWatch
from memprof.recording.holders import cycles, program, roots
from memprof.recording.holders.holds import holds_of, plain_parts
from memprof.recording.holders.naming import Namer, Path
from memprof.recording.holders.search import Search
from memprof.recording.safety import is_safe_point
from memprof.trace.collector import collector_paused

Listing = Callable[[int], list[Any]]  # of every live tensor, given how many have been found
# Limits in objects searched, so that they are the same on any machine.
_MOST_IN_A_GLANCE, _MOST_IN_A_LOOK, _MOST_IN_ALL = 200, 40_000, 1_000_000
_ALLOWANCE = 100_000  # each time that an occasion has cost this much, it is taken half as often
_FIXED_COST, _NAMING_COST = 50, 30
_NEGLIGIBLE = 100  # a hundredth of all tensors, if older than the window, is not worth the heap
_CUT_SHORT = (
    "The search for holders stopped at its limit of a million objects, so some tensors have none."
)


class Occasion(StrEnum):
    """Each with a name for what is passed there."""

    CALL = "the model's input"
    BACKWARD = "the loss"
    STEP = ""
    INNER_CALL = "a layer's input"


class ReferrerScanner:
    """Most holders are a few references from the user's own names, and a look goes no further.
    Only the last one searches the libraries too, if tensors are still unexplained."""

    def __init__(self, live_scan: LiveScan, deaths: DeathWatch) -> None:
        self._live_scan, self._deaths = live_scan, deaths
        self._numbers = count()
        self._chances: Counter[Occasion] = Counter()
        self._costs: Counter[Occasion] = Counter()
        self._handled: int | None = None  # the id() of the exception at the last look
        self._has_failed = False

    def look(self, occasion: Occasion, frame: FrameType, passed: Iterable[object] = ()) -> None:
        """While the profiler runs. Inside a model, only the variables of `frame` are read."""
        self._chances[occasion] += 1
        if self._chances[occasion] % 2 ** (self._costs[occasion] // _ALLOWANCE):
            return
        tracing.suspend(tracing.state())
        try:
            if is_safe_point(frame):
                number = next(self._numbers)
                with _RecordFunctionFast(f"{LOOK_MARK}{number}"):
                    self._run(number, partial(self._near, occasion, frame, passed))
        finally:
            tracing.resume(tracing.state())

    def finish(self, listing: Listing) -> None:
        """Once the profiler has stopped. No other list of the caller's may hold a tensor."""
        self._run(None, partial(self._far, listing))

    def _run(self, number: int | None, search: Callable[[], Search]) -> None:
        if self._has_failed:
            return
        try:
            with collector_paused(), torch._C.DisableTorchFunction():
                found, foreign = search(), dict[Place, list[Any]]()
                holds = holds_of(found, Namer(program.modules(), found.parents), foreign)
                watched = self._deaths.add(foreign) if number is not None else {}
                self._live_scan.looks.append(Look(number, holds, watched))
        except Exception as error:
            if guard.is_scripts_own(error):
                raise
            self._has_failed = True
            self._live_scan.notes.append(
                f"The search for holders failed ({guard.one_line(error)})."
            )

    def _near(self, occasion: Occasion, frame: FrameType, passed: Iterable[object]) -> Search:
        """Weights and their state last to the end, and are named then."""
        if occasion is Occasion.INNER_CALL:
            search = Search(program.modules(), (nn.Module, nn.Parameter, Optimizer, type), False)
            search.follow(roots.of_frame(frame), _MOST_IN_A_GLANCE)
        else:
            search = Search(program.modules(), (nn.Parameter, Optimizer))
            self._handled = id(sys.exception())
            self._follow_names(search, program.stack(frame))
            path = Path.root(str(occasion), is_users=False, is_final=True)
            given = [(each, path) for each in passed if not issubclass(type(each), nn.Module)]
            search.follow(given, search.cost + _MOST_IN_A_LOOK // 2)
        self._costs[occasion] += search.cost + _FIXED_COST + _NAMING_COST * len(search.found)
        return search

    def _follow_names(self, search: Search, frames: list[FrameType]) -> None:
        search.follow(roots.of_user(search, frames), _MOST_IN_A_LOOK)
        others = list(roots.of_callees(frames))
        if id(sys.exception()) == self._handled:
            others.append((sys.exception(), Path.root("the exception being handled")))
        search.follow(others, search.cost + _MOST_IN_A_LOOK // 2)

    def _far(self, listing: Listing) -> Search:
        modules, frames = program.modules(), program.stack(sys._getframe(1))
        if (error := sys.exception()) and id(error) != self._handled:
            # It has just been raised, so its frames are the stack at the failure.
            frames += [each for each, _ in traceback.walk_tb(error.__traceback__)]
        search = Search(modules)
        self._follow_names(search, frames)
        objects = listing(len({id(tensor) for tensor, _ in search.found}))
        if not objects:
            return search
        unexplained = _Unexplained(search, objects, self._live_scan)
        if unexplained.matters():
            search.skim_containers()
        if unexplained.matters():
            search.is_cut_short, search.enters_libraries = False, True
            search.follow([*roots.of_threads(), *roots.of_libraries()], _MOST_IN_ALL * 3 // 4)
        if unexplained.matters():
            search.finish_containers(_MOST_IN_ALL)
        if unexplained.matters():
            was_cut_short = search.is_cut_short
            unnamed = cycles.unnamed_roots(search, modules, objects)
            search.abandon()
            search.follow(unnamed, search.cost + _MOST_IN_ALL // 4)
            self._live_scan.notes += [_CUT_SHORT] * (was_cut_short and unexplained.matters())
        return search


class _Unexplained:
    """The storages that Python has tensors of, and that a search has not come to yet."""

    def __init__(self, search: Search, objects: list[Any], live_scan: LiveScan) -> None:
        self._search, self._counted = search, 0
        self._sizes = {
            place_of(part): bytes_of(part)
            for each in objects
            if issubclass(type(each), Tensor)
            for part in plain_parts(each)
        }
        self._all_bytes = sum(self._sizes.values())
        dead = live_scan.deaths
        self._old = {place for number, place in enumerate(live_scan.watched) if number not in dead}

    def matters(self) -> bool:
        found, self._counted = self._search.found[self._counted :], len(self._search.found)
        for tensor, _ in found:
            for part in plain_parts(tensor):
                self._sizes.pop(place_of(part), None)
        is_large = sum(self._sizes.values()) * _NEGLIGIBLE > self._all_bytes
        return is_large or not self._sizes.keys() <= self._old
