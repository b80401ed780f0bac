"""Recording a few steps of a script that knows nothing of memprof.

Warm-up steps are recorded too, each in a window that replaces the one before, because memory
tends to run out in the very first step.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch._dynamo  # the first optimizer imports it, which must not happen under the tracer
from torch.optim.optimizer import register_optimizer_step_post_hook

from memprof.errors import EvidenceError
from memprof.readers.live import result
from memprof.recording.census import instances
from memprof.recording.recorder import Recording
from memprof.recording.watchdog import PYTHON_SECONDS, Watchdog
from memprof.trace import Trace
from memprof.trace.collector import collector_paused

_MOST_CALLS_IN_A_STEP = 16  # where one optimizer runs rarely, the others set the pace


class _Window(NamedTuple):
    recording: Recording
    notes: tuple[str, ...]


class Session:
    """`deliver` gets the trace as soon as it is whole, in case the script is killed later."""

    def __init__(
        self, skip: int, steps: int, seconds: float, deliver: Callable[[Trace], None]
    ) -> None:
        self._skip, self._steps, self._seconds, self._deliver = skip, steps, seconds, deliver
        self._calls: Counter[int] = Counter()
        self._done = 0  # steps
        self._opened_at = 0
        self._recording: Recording | None = None
        self._earlier: _Window | None = None
        self._is_over = False
        self._trace: Trace | None = None
        self._process = os.getpid()
        self._watchdog = Watchdog(seconds, self._expire)
        # A compiled optimizer step must not trace into the hook.
        self._hooks: list[Any] = [
            register_optimizer_step_post_hook(torch.compiler.disable(self._stepped))
        ]
        self._may_resume = True
        self._open()

    def finish(self, error: BaseException | None) -> None:
        if os.getpid() != self._process:
            return
        failure = f"The script failed with {type(error).__name__}"
        is_recording = self._recording is not None
        candidates = [self._earlier] if self._earlier else []
        if self._recording:
            note = f"{failure} at the end of this recording." if error else ""
            if not error and 0 < self._done < self._skip + self._steps:
                note = f"The script ended after {self._done} step(s). --skip 0 records them all."
            has_work = error or self._done > self._opened_at or not self._done
            candidates.insert(
                0 if has_work else len(candidates), self._close(self._recording, note)
            )
        if not self._is_over:
            self._end(candidates)
        if error and self._trace and not is_recording:
            done = max(min(self._calls.values(), default=0), self._done)
            remedy = f"Record it with --skip {done}." if done else "Raise --seconds to record it."
            note = f"{failure} after this recording, which does not show the cause. {remedy}"
            self._deliver(replace(self._trace, notes=(note, *self._trace.notes)))

    def _stepped(self, optimizer: object, *_: object) -> None:
        self._calls[id(optimizer)] += 1
        done = max(min(self._calls.values()), self._calls.total() // _MOST_CALLS_IN_A_STEP)
        if done <= self._done or not self._can_switch():
            return
        self._done += 1
        self._watchdog.rest()
        if self._done >= self._skip + self._steps and self._recording:
            self._end([self._close(self._recording)])
        elif self._done <= self._skip or self._recording is None:
            if self._recording:
                note = "The script ended early, in the warm-up. --skip 0 records all its steps."
                self._earlier = self._close(self._recording, note)
            self._open()

    def _expire(self) -> None:
        if self._recording is None or not self._can_switch():
            return
        note = (
            f"Recording stopped at its limit without an optimizer step: {self._seconds:g} s "
            f"(--seconds), or {PYTHON_SECONDS:g} s of pure Python. What came later is missing."
        )
        self._earlier = self._close(self._recording, note)
        if self._may_resume:  # the time may have gone into loading data, ahead of any model
            self._may_resume = False
            if not _ran_modules(self._earlier.recording):
                self._hooks.append(
                    torch.nn.modules.module.register_module_forward_pre_hook(self._resume)
                )

    def _resume(self, *_: object) -> None:
        if self._can_switch():
            self._hooks.pop().remove()
            if self._recording is None:
                self._open()

    def _can_switch(self) -> bool:
        """The profiler belongs to one thread, and backward runs on a copy of its state."""
        is_main = threading.current_thread() is threading.main_thread()
        is_own = is_main and os.getpid() == self._process and not self._is_over
        return is_own and torch._C._current_graph_task_id() == -1

    def _open(self) -> None:
        if torch._C._autograd._profiler_enabled():  # the script's own; only one can run at a time
            return
        # Memory events of every device come with the CPU activity, and kernels are not needed.
        recording = Recording(activities=[torch.profiler.ProfilerActivity.CPU])
        recording.start()
        self._recording, self._opened_at = recording, self._done
        if self._done < max(self._skip, 1):
            self._watchdog.watch()

    def _close(self, recording: Recording, note: str = "") -> _Window:
        self._watchdog.rest()
        self._recording = None
        # A scope that outlives its window would later write into the window's freed records.
        for scope in instances(torch.profiler.record_function):
            if getattr(scope, "record", None) is not None:
                torch.ops.profiler._record_function_exit._RecordFunction(scope.record)
        with suppress(RuntimeError):  # the script's own profiler has displaced this one
            recording.stop()
        skipped = f"Step 0 here comes after the script's first {self._opened_at} step(s)."
        return _Window(recording, tuple(filter(None, [note, skipped * (self._opened_at > 0)])))

    def _end(self, candidates: list[_Window]) -> None:
        self._is_over, self._earlier = True, None
        for hook in self._hooks[1:]:  # torch is looping over the optimizer's hooks, so that stays
            hook.remove()
        for recording, notes in candidates:
            with suppress(EvidenceError), collector_paused():
                trace = result.read(recording)
                self._trace = replace(trace, notes=(*notes, *trace.notes))
                self._deliver(self._trace)
                return


def _ran_modules(recording: Recording) -> bool:
    pending = recording.profiler.kineto_results.experimental_event_tree()  # type: ignore[union-attr]
    while pending:
        event = pending.pop()
        if event.name.startswith("nn.Module: "):
            return True
        pending += event.children
    return False
