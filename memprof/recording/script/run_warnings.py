"""The notes and the caveat that tell the user what a run's recording lacks."""

import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from memprof.recording.script import exits
from memprof.recording.script.schedule import WARM_UP_STEPS
from memprof.trace import Affects, Note

_UNFINISHED = (
    "The script was killed or is still running, or recording had to stop. Everything after the "
    "last recorded step is missing."
)
_OTHER_THREAD = "A model also ran on another thread, and that work was not recorded."
_OTHER_THREADS = "The script has other threads. Tensors that they made or freed were not recorded."
_ROUNDED = "The size of the failed request is rounded, as in torch's error message."
_LOOP_CUT = "The recording of a long loop stopped at its limit. To record more, use --seconds S."
_IGNORED = "Some kinds of pass were not recorded, since there were too many. Use --skip N for one."
_CHILDREN = (
    "The script started processes, which were not recorded. If they do the training, run each "
    "under memprof, as `torchrun -m memprof run` does."
)


@dataclass
class RunWarnings:
    is_finished: bool = False
    error: str | None = None  # the class of the exception that ended the script, or its status
    error_step: int | None = None  # the step that failed, if it was not recorded
    has_failed: bool = False  # False if only another thread failed, after the requested steps
    skipped_work: str | None = None  # the first line of work that `sys.exit(0)` skipped
    cpu_problem: str | None = None  # why CPU memory was not counted
    other_profiler: str | None = None  # the script's, if it kept a step from being recorded
    ran_on_other_thread: bool = False
    has_threads: bool = False
    was_traced: bool = False
    has_rounded_request: bool = False
    ended_after: int | None = None  # the step count, if it ended before the requested steps
    has_children: bool = False
    trained: bool = False
    has_ignored_kinds: bool = False
    was_loop_cut: bool = False
    saw_work: bool = False
    has_peak_scan: bool = False

    def note_ending(
        self, error: BaseException, progress: exits.Progress, is_training_thread: bool
    ) -> None:
        """Notes an exception that ends the script, or the calling thread."""
        if name := exits.failure_name(error):
            self.error, self.error_step = name, None
            self.has_failed |= is_training_thread or not progress.has_all_steps
        elif is_training_thread:
            self.skipped_work = self.skipped_work or exits.skipped_work(error, progress)

    def note_other_threads(self) -> None:
        """A daemon thread, such as a progress bar's, counts only if its code imports torch."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # or this frame holds itself and the script's tensors
        self.has_threads |= any(
            not thread.daemon
            or any("torch" in e.f_globals for e, _ in traceback.walk_stack(frames[thread.ident]))
            for thread in threading.enumerate()
            if thread.ident in frames
        )

    def notes(self, has_accelerator: bool) -> Iterator[Note]:
        # Counters give the peak of unrecorded work, and a higher one gets a note of its own.
        is_counted = has_accelerator or not self.cpu_problem
        unrecorded = Affects.BREAKDOWN if is_counted else Affects.PEAK
        if not self.is_finished:
            yield Note(_UNFINISHED)
        if not self.saw_work:
            when = "its peak" if self.has_peak_scan else "the end"
            yield Note(
                f"This shows only what was alive at {when}, since {self.why_nothing_recorded()}"
            )
        if self.error and self.error_step is None:
            yield Note(f"The script failed with {self.error}.")
        elif self.error:
            yield Note(
                f"The script failed with {self.error} in a step that was not recorded. "
                f"Record it with --skip {self.error_step}."
            )
        if self.has_rounded_request:
            yield Note(_ROUNDED, Affects.NOTHING)
        if self.ended_after and self.saw_work:
            yield Note(self._ended_early())
        if self.was_loop_cut:
            yield Note(_LOOP_CUT, Affects.NOTHING if is_counted else Affects.PEAK)
        if self.has_ignored_kinds:
            yield Note(_IGNORED, unrecorded)
        if self.has_children:
            yield Note(_CHILDREN)
        if self.other_profiler and self.saw_work:
            text = f"Nothing was recorded while the script's own {self.other_profiler} ran."
            yield Note(text, unrecorded)
        if self.ran_on_other_thread or self.has_threads:
            yield Note(_OTHER_THREAD if self.ran_on_other_thread else _OTHER_THREADS, unrecorded)

    def caveat(self, has_accelerator: bool) -> str | None:
        """Returns why the recorded peak may be too low to check a limit against, or None."""
        if not self.is_finished:
            return _UNFINISHED
        if self.has_children and not self.trained:
            return _CHILDREN
        if self.has_failed:
            return (
                f"the script failed with {self.error}, so the rest of its work was not measured. "
                "Check a run that finishes."
            )
        if self.skipped_work:
            return (
                f"the script called sys.exit before the work at {self.skipped_work} was done. "
                "Check a run that finishes, or end it with `break` or `return` if that is intended."
            )
        if has_accelerator:
            return None
        if self.cpu_problem:
            return (
                f"memory outside the recorded steps is unknown, since {self.cpu_problem}. "
                "Check a recording by memprof.record() instead."
            )
        if not self.saw_work and not self.other_profiler:
            return f"no step was recorded, since {self.why_nothing_recorded()}"
        if self.ended_after and self.ended_after > WARM_UP_STEPS:
            return self._ended_early()
        return None

    def _ended_early(self) -> str:
        return f"The script ended early, after {self.ended_after:,} step(s). Lower --skip."

    def why_nothing_recorded(self) -> str:
        if not self.is_finished:
            return "recording had to stop before the first step ended."
        if self.other_profiler:
            return f"the script's own {self.other_profiler} was running. Turn it off to record."
        if self.was_traced:
            return (
                "the model ran only under a tracer, a dispatch mode such as that of fake tensors, "
                "or an unknown transform of torch.func. Put memprof.record() around that code."
            )
        return (
            "the script ran no model, backward pass or optimizer in this process. Use "
            "memprof.record() for other work, and `torchrun -m memprof run` for several processes."
        )
