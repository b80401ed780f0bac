"""Measures one test, and checks it against the limits of its marker."""

import gc
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from memprof import inference
from memprof.analyses import budget
from memprof.analyses.budget import Check
from memprof.analyses.devices import choose, devices
from memprof.analyses.unrecorded import Counted, Excess, Unrecorded, unrecorded
from memprof.errors import EvidenceError, InputError, MemprofWarning
from memprof.inference import AllocationTable
from memprof.readers.live import machine, result
from memprof.readers.live.profiler import no_memory_error
from memprof.recording.cpu_counter import CounterUnavailableError, CpuCounter
from memprof.recording.interruptible import InterruptibleRecording
from memprof.recording.reachable import reachable_storages
from memprof.trace.gc_pause import gc_paused
from memprof.trace.names import TOTAL
from memprof.units import format_size, parse_size


class BudgetedTest:
    """Takes the marker's arguments. Raises InputError if they give no usable limit.

    A counter runs for each of three parts: the setup of the test's fixtures, its body, and their
    teardown. The body is also recorded.
    """

    def __init__(
        self, peak: int | str | None = None, *, device: object = None, **categories: int | str
    ) -> None:
        given = {**({} if peak is None else {TOTAL: peak}), **categories}
        if not given:
            raise InputError(
                "give a limit, such as memprof_budget('200 MiB', activation='50 MiB')."
            )
        self._limits = {name: parse_size(size) for name, size in given.items()}
        budget.require_categories(self._limits, [])
        self._device = device
        self._counter: CpuCounter | None = None
        self._counter_problem: str | None = None
        self._recording = InterruptibleRecording()
        self._reachable: Mapping[tuple[str, int], int] = {}
        self._counted: dict[str, Counted] = {}
        self._setup_peak = self._setup_kept = 0
        self._has_children = self._checks_teardown = False

    def start_counter(self) -> None:
        try:
            self._counter = CpuCounter()
        except CounterUnavailableError as error:
            self._counter_problem = str(error)

    def _stop_counter(self) -> CpuCounter | None:
        counter, self._counter = self._counter, None
        if counter:
            counter.close()
        return counter

    @contextmanager
    def body(self, roots: Iterable[object]) -> Iterator[None]:
        """Measures the test's body. `roots` are its function and its arguments."""
        gc.collect()
        if setup := self._stop_counter():
            self._setup_peak, self._setup_kept = setup.peak, setup.allocated
        self._reachable = reachable_storages(roots)
        before, children = machine.cumulative_allocated(), _child_cpu_seconds()
        self.start_counter()
        try:
            with self._recording:
                yield
        finally:
            counter = self._stop_counter()
        self._has_children = _child_cpu_seconds() > children
        for name, total in machine.cumulative_allocated().items():
            self._counted[name] = Counted(total - before.get(name, 0), None)
        if counter and counter.has_overflowed:
            self._counter_problem = "more tensors were alive at once than the counter has room for"
        elif counter:
            self._counted["cpu"] = Counted(counter.total, counter.peak)

    def failures(self) -> list[Check | Excess]:
        """Returns the limits that the setup or the body exceeds.

        Raises EvidenceError if none is exceeded, but unrecorded memory may exceed a limit.
        """
        used = self._used_allocations()
        device = self._chosen_device(used)
        checks = []
        if used and device in devices(used):
            checks = budget.check(used, self._limits, device)
        failed: list[Check | Excess] = [each for each in checks if not each.passed]
        counted = self._counted.get(device)
        if failed:
            return failed
        if counted is None:
            self._require_complete_recording(device)
        else:
            missing = unrecorded(used, device, counted, self._reachable)
            if excess := self._excess(device, counted, missing):
                return [excess]
            self._require_headroom(missing, {each.name: each.bytes for each in checks})
        if not checks and not (counted and counted.total):
            self._report_no_tensors()
        self._checks_teardown = device == "cpu"
        return []

    def teardown_failures(self) -> list[Excess]:
        """Stops the counter and checks the teardown. Also call this after a failed setup."""
        counter, limit = self._stop_counter(), self._limits.get(TOTAL)
        if counter and self._checks_teardown and limit is not None and counter.peak > limit:
            return [Excess("The peak of the fixtures' teardown", "cpu", counter.peak, limit)]
        return []

    def _used_allocations(self) -> AllocationTable | None:
        """Returns the recording without the preexisting tensors that the test does not use."""
        recording, self._recording.result = self._recording.result, None
        if recording is None:
            return None
        with gc_paused():
            try:
                trace = result.read(recording)
            except EvidenceError as error:
                if str(error) in (result.ON_META, str(no_memory_error(recording, True))):
                    return None  # the test's thread allocated nothing, so the counters decide
                raise
            return budget.without_unused_preexisting(inference.build(trace))

    def _chosen_device(self, used: AllocationTable | None) -> str:
        """Prefers an accelerator, as a profile does, even if only a counter saw it in use."""
        busy = [name for name, each in self._counted.items() if each.total and name != "cpu"]
        if used and (self._device is not None or not busy or devices(used) != ["cpu"]):
            return choose(used, self._device)
        wanted = str(self._device).strip().lower()
        if wanted == "cpu" or wanted in busy:
            return wanted
        return max(busy, key=lambda name: self._counted[name].total, default="cpu")

    def _excess(self, device: str, counted: Counted, missing: Unrecorded) -> Excess | None:
        limit = self._limits.get(TOTAL)
        if limit is None or counted.peak is None:
            return None
        if counted.peak > limit:
            return Excess("The peak of all threads", device, counted.peak, limit)
        # What a fixture leaves for the test counts only as far as the test uses it.
        setup = self._setup_peak - max(self._setup_kept - missing.preexisting_used, 0)
        if setup > limit:
            return Excess("The peak of the fixtures' setup", device, setup, limit)
        return None

    def _require_headroom(self, missing: Unrecorded, recorded: Mapping[str, int]) -> None:
        """Raises EvidenceError if the unrecorded memory could exceed a limit.

        If no other thread or profiler ran, only the scratch memory of kernels is unrecorded.
        """
        cause = self._why_incomplete()
        is_code_missed = self._recording.was_interrupted or (cause and missing.total)
        extra = missing.preexisting_reachable if is_code_missed else 0
        for name, limit in self._limits.items():
            bound = recorded.get(name, 0) + (missing.at_once if is_code_missed else 0)
            bound = (missing.peak_bound if name == TOTAL else bound) + extra
            if bound > limit:
                subject = "the peak" if name == TOTAL else f"the {name} peak"
                earlier = f", with {format_size(extra)} of earlier tensors that it may have used"
                raise EvidenceError(
                    f"{subject} may be up to {format_size(bound)}{earlier if extra else ''}, and "
                    f"the limit is {format_size(limit)}. Part of the test was not recorded, since "
                    f"{cause or 'kernels allocated on their own threads'}. Do that work on the "
                    "test's thread and outside a profiler, or raise the limit."
                )

    def _require_complete_recording(self, device: str) -> None:
        if cause := self._why_incomplete():
            problem = self._counter_problem if device == "cpu" else f"{device} has no counters"
            raise EvidenceError(
                f"part of the test may not have been recorded, since {cause}, and {problem}. Do "
                "the work on the test's thread and outside a profiler."
            )

    def _why_incomplete(self) -> str | None:
        if self._recording.was_interrupted:
            return "another torch profiler ran"
        return "other threads ran" if self._recording.had_threads else None

    def _report_no_tensors(self) -> None:
        if self._has_children:
            raise EvidenceError(
                "the test used no tensor, and ran other processes, whose memory is not measured. "
                "Do the work in the test's own process."
            )
        warnings.warn("memprof_budget: the test used no tensor.", MemprofWarning, 1)


def _child_cpu_seconds() -> float:
    """CPU seconds of the child processes that have ended."""
    times = os.times()
    return times.children_user + times.children_system
