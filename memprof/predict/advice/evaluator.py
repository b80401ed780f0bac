"""Predicts the result of options on one device, and whether each fits the budget."""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

from memprof.allocator.caching import SHARED_SEGMENT, SMALL_SEGMENT
from memprof.allocator.gpus import usual_context
from memprof.analyses.peak import Peak, find_peak
from memprof.analyses.timeline import totals
from memprof.inference import AllocationTable
from memprof.predict.advice.names import ModuleExpressions
from memprof.predict.advice.option import NO_CHANGE, Option
from memprof.predict.advice.unrecorded import Unrecorded, find_unrecorded, kept_between
from memprof.predict.changes.first_step import as_later_step
from memprof.predict.step import Step, build_step
from memprof.predict.step.allocators import AllocatorReplay
from memprof.trace import progress
from memprof.units import is_significant, round_up

_RESERVED_DIVISOR = 20  # predictions of reserved memory are often a few percent off


class Result(NamedTuple):
    peak: int  # of the recorded steps
    reserved: int | None  # by the whole run
    needed: int  # device memory for the whole run, with the CUDA context
    recomputed_ns: int


class _Replayed(NamedTuple):
    """The recorded steps alone."""

    peak: int
    reserved: int
    kept: int  # from the end of the first step to the end of the last
    recomputed_ns: int
    expands_segments: bool


class Evaluator:
    """Computes nothing until it is asked."""

    def __init__(self, table: AllocationTable, device: object, budget: int | None) -> None:
        self.table, self.budget, self._device = table, budget, device
        self._replays: dict[Hashable, _Replayed] = {}

    @cached_property
    def peak(self) -> Peak:
        return find_peak(self.table, self._device)

    @cached_property
    def device(self) -> int:
        return self.table.strings.find(self.peak.device)

    @cached_property
    def context(self) -> int:
        """The bytes of the CUDA context, which are outside the allocator. Except in a simulation,
        they are taken from the known GPU whose size is nearest to the budget."""
        trace = self.table.trace
        if not self.peak.device.startswith("cuda") or self.budget is None:
            return 0
        if trace.simulation:
            return trace.simulation.context
        return usual_context(self.budget, trace.rank is not None)

    @cached_property
    def names(self) -> ModuleExpressions:
        return ModuleExpressions(self.table)

    @cached_property
    def _recorded(self) -> Step:
        return build_step(self.table)

    @cached_property
    def step(self) -> Step:
        return as_later_step(self._recorded)

    @cached_property
    def allocators(self) -> AllocatorReplay:
        return AllocatorReplay(self._recorded)

    @cached_property
    def unchanged(self) -> Result:
        return self.result(NO_CHANGE)

    @cached_property
    def unrecorded(self) -> Unrecorded:
        return find_unrecorded(self.table, self.peak, self._replay(NO_CHANGE).peak)

    def result(self, option: Option) -> Result:
        """Returns the prediction. Its peak equals what `what_if` would give."""
        own, rest = self._replay(option), self.unrecorded
        more, reserved = self._unrecorded_bytes(option), own.reserved
        if reserved and own == self._replay(NO_CHANGE):
            reserved = max(reserved, rest.reserved)
        elif reserved and own.expands_segments:
            reserved += round_up(more, SHARED_SEGMENT)
        elif reserved:
            reserved = round_up(int((reserved + more) * self._fragmentation), SMALL_SEGMENT)
        reserved = reserved and max(reserved, rest.setup_reserved)
        needed = max(own.peak + more, rest.setup, reserved) + self.context
        return Result(own.peak, reserved or None, needed, own.recomputed_ns)

    def _replay(self, option: Option) -> _Replayed:
        if option.effect not in self._replays:
            progress.report(f"replay {len(self._replays) + 1:,}")
            step = option.apply(self.step)
            rows, levels = self.allocators.run(step)
            rows = rows.take(rows.device == self.device)
            self._replays[option.effect] = _Replayed(
                int(totals(rows, self.table.start)[1].max()),
                int(levels.reserved[levels.device == self.device].max(initial=0)),
                kept_between(rows, step.clock(self.table.step_ends + 1) - 1),
                step.recomputed_ns,
                step.expands_segments,
            )
        return self._replays[option.effect]

    def _unrecorded_bytes(self, option: Option) -> int:
        """Estimates how much more the steps that were not recorded need. Growth changes as it does
        in the recorded steps. A larger step stays larger by as much, or by more with a larger
        batch."""
        rest, before = self.unrecorded, self._replay(NO_CHANGE).kept
        share = max(self._replay(option).kept, 0) / before if before > 0 else 1
        return round(rest.growth * share + rest.excess * max(option.change["batch_scale"], 1))

    @cached_property
    def _replayed_reserved(self) -> int:
        """What the replay reserves with no change. It starts with an empty cache."""
        return self.allocators.reserved_from_empty(self.step, self.device)

    @cached_property
    def _fragmentation(self) -> float:
        """The factor by which the whole run reserved more than its replay does. Unusable blocks
        build up over many steps of varying sizes, and a few recorded steps show only some."""
        rest = self.unrecorded
        if rest.reserved <= rest.setup_reserved:
            return 1
        return max(rest.reserved / (self._replayed_reserved + rest.growth + rest.excess), 1)

    def helps(self, option: Option) -> bool:
        """Returns whether the option lowers the peak, or else clearly lowers reserved memory."""
        result = self.result(option)
        if self.is_significant(self.unchanged.peak - result.peak):
            return True
        if not result.reserved or self.is_significant(result.peak - self.unchanged.peak):
            return False
        # A cache that earlier work left behind would be gone in a new run, with or without this.
        before = self.unchanged.reserved or 0
        before = min(before, max(self._replayed_reserved, self.unrecorded.reserved))
        return (before - result.reserved) * _RESERVED_DIVISOR >= before

    def is_significant(self, size: int) -> bool:
        return is_significant(size, self.unchanged.peak)

    def fits(self, option: Option) -> bool:
        return self.budget is not None and self.result(option).needed <= self.budget

    def is_certain(self, option: Option) -> bool:
        """Returns False if the option fits only provided that it also lowers the peak of a larger
        step that was not recorded."""
        if self.budget is None or not self.fits(option):
            return True
        if self.table.has_failed:
            return False
        result, excess = self.result(option), self.unrecorded.excess
        return not excess or result.needed + self.unchanged.peak - result.peak <= self.budget
