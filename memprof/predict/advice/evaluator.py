"""Predicts the result of options on one device, and whether each fits the budget."""

from collections.abc import Hashable
from typing import NamedTuple

from memprof.allocator.gpus import usual_context
from memprof.analyses.peak import find_peak
from memprof.analyses.timeline import totals
from memprof.inference import AllocationTable
from memprof.predict.advice.names import ModuleExpressions
from memprof.predict.advice.option import Option, combine_options
from memprof.predict.changes.first_step import as_later_step
from memprof.predict.step import build_step
from memprof.predict.step.allocators import AllocatorReplay
from memprof.units import is_significant


class Result(NamedTuple):
    peak: int
    reserved: int | None
    needed: int  # device memory: the larger of the two above, plus the CUDA context
    recomputed_ns: int


class Evaluator:
    def __init__(self, table: AllocationTable, device: object, budget: int | None) -> None:
        self.table, self.budget, self.peak = table, budget, find_peak(table, device)
        self.step, self.device = build_step(table), table.strings.find(self.peak.device)
        self.context = _context(table, self.peak.device, budget)
        self.names = ModuleExpressions(table)
        self._allocators = AllocatorReplay(self.step)
        self._results: dict[Hashable, Result] = {}
        self.step = as_later_step(self.step)
        self.unchanged = self.result(combine_options([]))

    def result(self, option: Option) -> Result:
        """Returns the cached prediction. Its peak equals what `what_if` would give."""
        if option.effect not in self._results:
            step = option.apply(self.step)
            rows, levels = self._allocators.run(step)
            peak = int(totals(rows.take(rows.device == self.device), self.table.start)[1].max())
            reserved = int(levels.reserved[levels.device == self.device].max(initial=0))
            needed = max(peak, reserved) + self.context
            self._results[option.effect] = Result(
                peak, reserved or None, needed, step.recomputed_ns
            )
        return self._results[option.effect]

    def helps(self, option: Option) -> bool:
        return self.is_significant(self.unchanged.peak - self.result(option).peak)

    def is_significant(self, size: int) -> bool:
        return is_significant(size, self.unchanged.peak)

    def fits(self, option: Option) -> bool:
        return self.budget is not None and self.result(option).needed <= self.budget


def _context(table: AllocationTable, device: str, budget: int | None) -> int:
    """Returns the bytes of the CUDA context, which are outside the allocator. Except in a
    simulation, they are taken from the known GPU whose size is nearest to the budget."""
    trace = table.trace
    if not device.startswith("cuda") or budget is None:
        return 0
    if trace.simulation:
        return trace.simulation.context
    return usual_context(budget, trace.rank is not None)
