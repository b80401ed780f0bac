"""One script on the simulated device, under the recorder, until it has shown enough."""

import atexit
import multiprocessing
import os
import re
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import torch

from memprof.files import atomic_write
from memprof.readers import archive
from memprof.recording.script.activity import Kind
from memprof.recording.script.pace import Pace
from memprof.recording.script.plan import Request
from memprof.recording.script.program import Program
from memprof.recording.script.session import Session
from memprof.simulation import places, private, setup
from memprof.simulation.answer import Answer
from memprof.simulation.ending import Ending
from memprof.simulation.memory import Levels
from memprof.simulation.order import Order, Post
from memprof.simulation.writes import Writes
from memprof.trace import Trace

_NO_GPU_WORK = (
    "the script put nothing on the GPU. Check that it moves its model to cuda, and not only in a "
    "process that it starts."
)
_LACKING = "If it runs on a real GPU, it needs something that is not simulated."
_ABOUT_RANKS = re.compile(r"RANK|WORLD_SIZE|process group|machine only has")


class Trial:
    """Every way out writes a result or a problem, and ends the process at once: unwinding the
    script would run its `finally` blocks, which often save."""

    def __init__(self, order: Order, post: Post) -> None:
        self._order, self._post, self._process = order, post, os.getpid()
        # First, since the profiler keeps for good the `sys.path` by which it shortens file names.
        self._program = Program(order.command[0], order.command[1:], order.is_module)
        self._device = setup.install(order.gpu, order.ranks or 1, self)
        self._writes = Writes(self._device)
        self._ending = Ending(self._device, order.skip + order.steps)
        self._answer = Answer(self._device, self._ending)
        request = Request(order.skip, order.steps, order.seconds, follows_peak=True)
        self._session = Session(request, self._keep, self.refuse, self)
        self._trace: Trace | None = None
        self._error: str | None = None
        self._is_enough = False
        self._last_word = threading.RLock()

    def run(self) -> None:
        atexit.register(self._at_exit)
        self._writes.install()
        self._session.attach()
        self._program.run(self._script_ended)

    def before_work(self) -> None:
        """It stops only now, so that a script with no more to run comes to its own end."""
        if self._is_enough:
            self._stop(
                f"The script was stopped after {self._ending.extent}.",
                "What comes later, such as an evaluation or a longer batch, is not covered: "
                "--skip N runs more steps first.",
                "Shorten what comes before its first step, or give a larger --skip.",
            )

    def after_work(self, kind: Kind, pace: Pace) -> None:
        self._is_enough = self._ending.is_enough(kind, pace)

    def overflows(self, requested: int, levels: Levels) -> None:
        self._answer.note_overflow(requested, levels, self._session.has_begun)
        if not private.report_failure(requested, levels.allocated, levels.reserved):
            spared = torch.OutOfMemoryError(f"Tried to allocate {requested} bytes.")
            self._session.fail(spared, is_fatal=False)

    def refuse(self, why: str) -> NoReturn:
        with self._last_word:
            if os.getpid() == self._process:
                self._post.problem.write_text(why, errors="backslashreplace")
            self._exit()

    def stop_before(self, writing: str) -> NoReturn:
        self._writes.is_watching = False
        self._stop(
            f"The simulation ended before {writing} at {places.here()}.",
            "Its weights are placeholders, and must not take the place of real ones.",
            "Turn that off, or point the script at an empty folder.",
            is_early=not self._ending.has_run,
        )

    def is_busy(self) -> None:
        if os.getpid() != self._process:
            self._exit()  # nothing else would stop a fork that trains
        if self._ending.is_stuck() and threading.current_thread() is threading.main_thread():
            said = f"The script was stopped in a long loop with no model in it, at {places.here()}."
            self._stop(said, "What comes later is not covered.", "Shorten that loop.")

    def _stop(self, said: str, caveat: str, remedy: str, is_early: bool = False) -> NoReturn:
        """A run that has not failed yet proves nothing if its largest step is still to come."""
        ending, memory = self._ending, self._device.memory
        is_early |= ending.misses_training() or ending.second_step() > memory.usable
        if is_early and not self._answer.shortfall:
            self.refuse(f"{said} That is too early to tell whether it fits. {remedy}")
        self._finish(f"{said} {caveat}", is_early)

    def _keep(self, trace: Trace) -> None:
        self._trace = trace

    def _script_ended(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):
            self._error = None if error.code in (0, None) else "the script exited with an error."
        elif error is not None:
            wants_ranks = self._order.ranks is None and _ABOUT_RANKS.search(str(error))
            hint = "Under torchrun, give --ranks." if wants_ranks else _LACKING
            self._error = f"the script failed with {type(error).__name__}. {hint}"
        if self._error and not self._answer.shortfall:
            self._session.abandon()
        elif error is not None:
            self._session.fail(error)
        self._session.make_way()
        self._session.take_stock()

    def _at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        if self._error and not self._answer.shortfall:
            self.refuse(" ".join([self._error, *self._device.notes]))
        self._finish(self._error and "The script failed before its end.", bool(self._error))

    def _finish(self, how: str | None, is_lower_bound: bool) -> NoReturn:
        with self._last_word:
            self._writes.is_watching = False
            if os.getpid() != self._process:
                self._exit()
            if not self._device.memory.run_peak.allocated:
                self.refuse(_NO_GPU_WORK)
            notes = tuple(self._answer.notes(how))
            if self._trace is None:
                self._session.take_stock()
            self._session.finish()
            if self._trace is None:
                self.refuse(f"nothing was recorded: {self._session.why_nothing()}")
            verdict = self._answer.verdict(self._ending.extent if how else None, is_lower_bound)
            trace = replace(self._trace, simulation=verdict, notes=(*notes, *self._trace.notes))
            with atomic_write(self._post.result) as stream:
                archive.write(stream, trace, ())
            self._exit()

    def _exit(self) -> NoReturn:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(AttributeError, OSError, ValueError):  # the script may have closed it
                stream.flush()  # type: ignore[union-attr]
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(0)
