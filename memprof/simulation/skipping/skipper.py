"""Choosing the iterations that one run of a loop leaves out.

A step here is the iterations up to one that updates the weights, or a single iteration if none
does. Counters, conditions and memory are read between steps, and whole steps are left out, in one
of two ways. A loop that makes its own batches has them checked: each iteration runs as far as its
first model call. Any other loop jumps, and runs nothing of those iterations.
"""

import math
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from statistics import median
from types import FrameType
from typing import TYPE_CHECKING

from memprof.recording import tracing
from memprof.recording.script.activity import WorkType
from memprof.simulation.skipping import loaders, sizes
from memprof.simulation.skipping.budget import STEPS_WITHOUT_AN_END, Cost
from memprof.simulation.skipping.conditions import Conditions, Test
from memprof.simulation.skipping.counters import Counters
from memprof.simulation.skipping.growth import Growth
from memprof.simulation.skipping.sites import sites

if TYPE_CHECKING:
    from memprof.simulation.skipping.job import Job
    from memprof.simulation.skipping.loop import Loop

_MIN_STEPS = 3  # to tell a straight line
_MAX_LARGER_IN_A_ROW = 20  # after which checking would only find that every batch is larger
_Feeding = dict[loaders.Batches, int]  # each loader of the loop, and its batches in a step


class Skipper:
    def __init__(self, job: "Job", loop: "Loop", number: int) -> None:
        self._job, self._loop, self.number, self._site = job, loop, number, sites[number]
        self._conditions, self._counters = Conditions(number), Counters(self._site.sums)
        self._growth = Growth(job.device.memory)
        self._end = loop.iteration  # of the last step
        self._steps, self._length = 0, 1  # simulated so far; the iterations in one
        self._cost = job.cost()
        self._seconds: deque[float] = deque(maxlen=9)  # of each of the latest iterations
        self._positions: dict[int, int] = {}  # of the loaders' iterators, after the last step
        self._rates: dict[int, int] = {}
        self._epochs: Counter[int] = Counter()  # that each loader has begun in this loop
        self._check_until = 0  # an iteration
        self._has_sought_its_end = self._has_just_skipped = False
        # Of each model call, by its place in the iteration.
        self._inputs: defaultdict[Hashable, sizes.Largest] = defaultdict(sizes.Largest)
        self._has_first_varied = self._has_later_varied = False
        self._iteration_of_call, self._calls = -1, 0
        self._larger_in_a_row, self._updates_before = 0, job.first.step_counter.updates
        self.has_updates = self.trains = self.builds_graph = self._holds_epochs = False
        self._work: set[WorkType] = set()  # in this step
        self._is_new = self._is_larger = self._has_met_condition = False

    @property
    def is_checking(self) -> bool:
        return self._loop.iteration < self._check_until

    def note_call(self, kind: Hashable, inputs: sizes.Sizes, builds_graph: bool) -> None:
        """Takes a model call that no inner loop encloses."""
        is_first = self._iteration_of_call != self._loop.iteration
        self._iteration_of_call, self._calls = (
            self._loop.iteration,
            0 if is_first else self._calls + 1,
        )
        (largest := self._inputs[kind, self._calls]).add(inputs)
        self._has_first_varied |= is_first and largest.has_varied
        self._has_later_varied |= not is_first and largest.has_varied
        self.builds_graph = builds_graph

    def note_work(
        self, work: WorkType, is_new: bool, is_larger: bool, has_inner_loop: bool
    ) -> None:
        if self._check_until:
            self._stop_checking()
        self._work.add(work)
        self._is_new |= is_new
        self._is_larger |= is_larger
        if work is WorkType.UPDATE and has_inner_loop:
            self._holds_epochs |= self._job.first.step_counter.updates > self._updates_before
        self.has_updates |= work is WorkType.UPDATE
        self.trains |= work is not WorkType.CALL  # a closure's backward is inside the update

    def between_iterations(self, frame: FrameType) -> bool:
        """Returns False if the loop is to end here."""
        state = tracing.state()
        tracing.suspend(state)
        try:
            if self._check_until:
                self._go_on_checking(frame)
                return True
            if not self._work or (self.has_updates and WorkType.UPDATE not in self._work):
                return True
            self._read(frame)
            if not self._is_repeating():
                return True
        finally:
            tracing.resume(state)
        return self._skip(frame)

    def finish(self) -> None:
        if self._check_until:
            self._stop_checking()
        if self._growth.finish():
            self._job.dropped_projection_at = self._site.place
        for site in self._conditions.unreached:
            self._job.coverage.not_reached[f"the condition at {sites[site].place}"] = None

    def _read(self, frame: FrameType) -> None:
        """Takes the end of a simulated step."""
        job, iteration = self._job, self._loop.iteration
        self._length = iteration - self._end if self.has_updates else 1
        self._end, self._steps, self._work = iteration, self._steps + 1, set()
        self._larger_in_a_row = (self._larger_in_a_row + 1) * self._is_larger
        job.note_step_of_loop(self.number, self._cost)
        self._seconds.append((job.cost().seconds - self._cost.seconds) / self._length)
        self._cost, self._updates_before = job.cost(), job.first.step_counter.updates
        self._growth.read(iteration)
        place, job.dropped_projection_at = job.dropped_projection_at, None
        if place and self._growth.has_trend():  # an inner loop's tensor goes on growing
            job.coverage.not_reached[f"the full size of a tensor that grows at {place}"] = None
            job.grows_without_end = True
        self._has_met_condition = self._conditions.is_aiming
        self._conditions.read(iteration, self._growth.level, self._growth.was_cleared)
        self._counters.read(iteration, frame)
        iterators, before = dict(loaders.iterators), self._positions
        self._positions = {key: each.position for key, each in iterators.items()}
        self._epochs.update(each.loader for key, each in iterators.items() if key not in before)
        moved = {key: at - before.get(key, at) for key, at in self._positions.items()}
        if not self._has_just_skipped:
            self._rates = {key: count for key, count in moved.items() if count}
        self._has_just_skipped = False

    def _is_repeating(self) -> bool:
        job, is_new, self._is_new, self._is_larger = self._job, self._is_new, False, False
        if is_new or self._steps < _MIN_STEPS or not job.may_skip(self):
            return False
        if self._loop.may_try_settings(self._holds_epochs):
            return False
        if self._has_met_condition and not self._holds_epochs:
            return False  # one more step shows whether that one kept something
        spent, has_failed = job.spent[self.number], job.device.memory.has_overflowed
        if job.budget.allows_repeating(spent, self.trains) and not has_failed:
            return False
        if self._growth.has_large_unexplained_rise() and not has_failed:
            return False
        is_unsettled = self._growth.is_unsettled() or self._has_hidden_variation()
        if self._has_growing_input and not has_failed:
            seconds = self._iterations_of_growth() * median(self._seconds)
            if job.budget.allows_finishing(spent, seconds):
                return False
        return not (is_unsettled and job.budget.allows_following(spent))

    @property
    def _has_growing_input(self) -> bool:
        """As in generating without a cache. A skipped iteration would not lengthen the input,
        whereas a loader is read ahead."""
        return self._larger_in_a_row >= _MIN_STEPS - 1 and not self._rates

    def _iterations_of_growth(self) -> float:
        """Until the loop ends, or a comparison changes, as one that crops the input would."""
        changes = self._conditions.changes(self._loop.iteration, math.inf)
        ends = [each.iteration for each in changes if each.key.test is Test.COMPARISON]
        return min([*ends, self._loop.length or math.inf]) - self._loop.iteration

    def _has_hidden_variation(self) -> bool:
        """A later model call has inputs that vary, which checking the first would not show."""
        return self._has_later_varied and not (self._has_first_varied or self._rates)

    def _skip(self, frame: FrameType) -> bool:
        job, loop, is_own = self._job, self._loop, self._site.is_own
        feeding = {
            batches: rate
            for key, rate in self._rates.items()
            if (batches := loaders.iterators.get(key)) is not None
            and (batches.has_shapes or not is_own)
        }
        for batches in feeding:
            if not batches.is_scanned:
                job.runner.pause_recording()
                batches.scan(job.accumulation, job.budget, job.coverage)
        self._cost = job.cost()
        self._conditions.forget_unread()
        bound = self._skippable(feeding)
        if bound == 0:
            return True
        job.runner.pause_recording()
        job.coverage.has_skipped = True
        count = STEPS_WITHOUT_AN_END * self._length if bound is None else bound
        is_endless = bound is None and (loop.has_no_last_item or self._has_sought_its_end)
        if is_endless and (until_full := self._growth.iterations_until_full()) <= count:
            job.grows_without_end = True
            self._project(loop.iteration + math.ceil(until_full))
            return self._leave()
        if not feeding and not self._holds_epochs:
            if is_own and self._may_check():
                self._check_until = loop.iteration + count
                return True
            if is_own or bound is not None:
                self._note_unchecked()
        if is_endless:
            self._project(loop.iteration + count)
            return self._leave()
        self._has_sought_its_end = bound is None
        return self._jump(count, feeding, frame)

    def _skippable(self, feeding: _Feeding) -> int | None:
        """The iterations before the next step that may differ. None if there is no such step."""
        job, loop, length = self._job, self._loop, self._length
        ends: list[float] = [*self._counters.limits]
        if loop.length is not None:
            ends.append(loop.length - length + 1)
        changes = self._conditions.changes(loop.iteration, self._growth.largest_projected_gain())
        change = min(changes, default=None, key=lambda each: each.iteration)
        for batches, rate in feeding.items():
            if batches.length is None and not ends and not change and batches.skippable() is None:
                batches.length = batches.position + 3 * rate  # nothing else would end the loop
                job.has_left_loop = True
            if batches.length is not None and self._epochs[batches.loader] < 2:
                ends.append(loop.iteration + (batches.length - batches.position) // rate * length)
        horizon = min(ends, default=loop.iteration + STEPS_WITHOUT_AN_END * length)
        may_follow = job.budget.allows_following(job.spent[self.number])
        if rise := self._growth.next_rise_to_see(horizon, may_follow):
            ends.append(rise - length)  # what a step keeps may show only in the next
        for batches, rate in feeding.items():
            if (ordinary := batches.skippable()) is not None:
                ends.append(loop.iteration + (ordinary // rate + 1) * length)
        if change and change.iteration < min(ends, default=math.inf):
            self._conditions.aim_at(change)
            ends.append(change.iteration)
        if not ends:
            return None
        return max(math.ceil((min(ends) - loop.iteration) / length) - 1, 0) * length

    def _jump(self, count: int, feeding: _Feeding, frame: FrameType) -> bool:
        job, loop = self._job, self._loop
        starts = {each: each.position for each in feeding}
        seconds = job.budget.seconds_for_data(is_varied=not self._has_sought_its_end)
        if (dropped := loop.drop_items(count, time.monotonic() + seconds)) is None:
            if self._conditions.is_aiming:
                job.coverage.not_reached[f"the rest of the loop at {self._site.place}"] = None
            return self._leave()
        loop.iteration += dropped
        self._has_sought_its_end &= dropped == count
        for batches, rate in feeding.items():
            position = starts[batches] + rate * (dropped // self._length)
            batches.skip_to(min(position, (batches.length or sys.maxsize) - rate))
        self._project(loop.iteration)
        self._counters.advance(loop.iteration, frame)
        self._resume()
        return True

    def _may_check(self) -> bool:
        is_of_use = self._larger_in_a_row < _MAX_LARGER_IN_A_ROW
        is_of_use &= not self._has_hidden_variation()
        return is_of_use and self._job.may_check_batches(self.number)

    def _note_unchecked(self) -> None:
        coverage, place = self._job.coverage, self._site.place
        if self._has_growing_input:
            remedy = " (raise --time-limit)" * (self._iterations_of_growth() < math.inf)
            coverage.not_reached[f"the longer inputs of the loop at {place}{remedy}"] = None
        elif self._job.has_varied_inputs(self.number):
            coverage.not_reached[f"the later batches of the loop at {place}, which vary"] = None
        else:
            coverage.assumptions[f"the loop at {place} goes on as it began"] = None

    def _go_on_checking(self, frame: FrameType) -> None:
        job, iteration = self._job, self._loop.iteration
        self._counters.advance(iteration, frame)
        job.coverage.show_progress(f"looking for large batches, at {iteration:,}")
        (count, seconds), since, self._cost = job.checked[self.number], self._cost, job.cost()
        job.checked[self.number] = Cost(count + 1, seconds + self._cost.seconds - since.seconds)
        is_between_steps = (iteration - self._end) % self._length == 0
        if is_between_steps and not (self.is_checking and job.may_check_batches(self.number)):
            self._stop_checking()

    def _stop_checking(self) -> None:
        self._check_until = 0
        self._project(self._loop.iteration)
        self._resume()

    def _project(self, iteration: int) -> None:
        if self._job.device.memory.has_overflowed and self._counters.has_full_deque:
            return  # it now drops as much as it keeps
        if overflow := self._growth.project(self._end, iteration):
            step_counter = self._job.first.step_counter
            step, rate = self._counters.line(
                step_counter, "updates" if step_counter.updates else "iterations"
            )
            step += int(rate * (overflow.iteration - self._end))
            gain = overflow.bytes_per_iteration / (rate or 1)
            self._job.runner.note_projected_overflow(self._site.place, step, int(gain))

    def _resume(self) -> None:
        iteration = self._loop.iteration
        self._end = iteration - (iteration - self._end) % self._length
        self._conditions.forget_unread()
        self._conditions.note_projection(self._growth.level)
        self._cost, self._has_just_skipped = self._job.cost(), True
        self._updates_before = self._job.first.step_counter.updates

    def _leave(self) -> bool:
        """Ends a loop whose end cannot be found, as a `break` would. If nothing in it could end
        it, what follows is not part of the job."""
        job, loop, site = self._job, self._loop, self._site
        job.coverage.assumptions[f"the loop at {site.place} goes on as it began"] = None
        is_infinite = site.is_while_true if loop.iterator is None else loop.has_no_last_item
        if is_infinite and not site.has_exit:
            job.runner.stop_in_endless_loop()
        job.has_left_loop = True
        return False
