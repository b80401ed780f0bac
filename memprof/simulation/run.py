"""One script on the simulated device, under the recorder, until it ends or has to be stopped."""

import atexit
import multiprocessing
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from subprocess import CalledProcessError
from types import FrameType
from typing import Any, NoReturn

import torch

from memprof.files import atomic_write
from memprof.recording import tracing
from memprof.recording.safety import is_safe_point
from memprof.recording.script.activity import ActivityKind, WorkType
from memprof.recording.script.program import Program
from memprof.recording.script.schedule import ScheduleOptions
from memprof.recording.script.session import Session
from memprof.recording.script.step_counter import StepCounter
from memprof.semantics import libraries
from memprof.simulation import (
    buffers,
    child_processes,
    host,
    locations,
    optimizers,
    setup,
    torch_internals,
)
from memprof.simulation.compiling import cache
from memprof.simulation.compiling import setup as compiling
from memprof.simulation.compiling.inductor import INSTALL_TRITON
from memprof.simulation.config import SimulationConfig
from memprof.simulation.integrations.hub import downloading
from memprof.simulation.isolation import tls
from memprof.simulation.launchers import Launchers
from memprof.simulation.limits import Limits
from memprof.simulation.memory import Levels
from memprof.simulation.patching import Function, wrap_when_imported
from memprof.simulation.result_files import ResultFiles
from memprof.simulation.skipping import hooks, loaders, rewrite
from memprof.simulation.skipping.budget import Budget
from memprof.simulation.skipping.coverage import Coverage
from memprof.simulation.skipping.job import Job
from memprof.simulation.steps import FirstSteps
from memprof.simulation.verdict import Ending, VerdictBuilder
from memprof.simulation.watch import DeviceWatch
from memprof.storage import archive
from memprof.trace import Trace

_NOT_SIMULATED_HINT = "If it runs on a real GPU, it needs something that is not simulated."
_INSTALL = "Install the package that has `{}` in the environment that memprof runs in."
_ABOUT_RANKS = re.compile(r"RANK|WORLD_SIZE|process group|machine only has")
_TIME_IS_UP = signal.SIGRTMAX - 1
_RETRY_SECONDS = 1.0


class SimulationRun:
    """Every way out writes a result or a problem, and ends the process at once. A script that is
    stopped is not unwound, so its `finally` blocks cannot fail on a step that is half done."""

    def __init__(self, config: SimulationConfig, files: ResultFiles) -> None:
        self._config, self._files, self._process = config, files, os.getpid()
        # This comes first, because the profiler caches `sys.path` once to shorten file names.
        self._program = Program(*config.command)
        self._has_placeholders = True  # ignores the placeholders of the self-test
        self._device = setup.install(config.gpu, config.ranks or 1, self)
        self._first = FirstSteps(self._device, config.skip + config.steps)
        self._coverage = Coverage(self._write_progress)
        self._coverage.not_reached.update(dict.fromkeys(config.not_reached))
        for note in config.notes:
            self._device.notes.add(note)
        self._job = Job(self._device, self._first, Budget(config.time_limit), self._coverage, self)
        self._limits = Limits(self._job)
        self._verdict = VerdictBuilder(self._job)
        request = ScheduleOptions(
            config.skip, config.steps, config.seconds, lambda: self._device.operators
        )
        self._session = Session(request, self._store_trace, self.refuse, self)
        self._trace: Trace | None = None
        self._ending = Ending()
        self._is_working = self._has_placeholders = self._has_timer = False
        self._exit_lock = threading.RLock()

    def run(self) -> None:
        atexit.register(self._at_exit)
        signal.signal(_TIME_IS_UP, self._interrupt)
        host.on_blank_weights(self.on_placeholders)
        if self._config.is_isolated:
            tls.install(self._files)
            wrap_when_imported("torch.hub:download_url_to_file", self._noting_download)
        downloading.install(self._files, self._device, self._config.is_isolated)
        child_processes.install(self._files)
        Launchers(self._config, self._files, self._device, _flush_output).install()
        for target in libraries.SAVING:
            wrap_when_imported(target, self._noting_checkpoint)
        compiling.install(self._device, cache.usable_folder(self._files.folder))
        buffers.install()
        optimizers.install()
        loaders.install()
        rewrite.install()
        hooks.job = self._job
        watch = DeviceWatch(self._session.note_blocks)
        self._device.memory.on_allocation = watch.note
        self._session.attach(watch)
        self._program.run(self._script_ended, rewrite.compile_source)

    def before_work(self, work: WorkType, subject: object, arguments: list[Any]) -> None:
        """Checks the limits before new work, so that a finished script exits normally."""
        if reason := self._limits.reason_to_stop():
            self._stop(reason)
        self.on_placeholders()
        self._job.before_work(work, subject, arguments)
        self._first.before_work()
        self._is_working = True
        if work is WorkType.CALL:
            self._device.first_block_of_pass = self._device.memory.allocations

    def after_work(self, kind: ActivityKind, step_counter: StepCounter) -> None:
        self._is_working = False
        self._first.after_work(kind, step_counter)
        self._limits.after_work(kind)
        if kind.work is WorkType.UPDATE:
            self._device.first_block_of_pass = self._device.memory.allocations
        self._coverage.show_progress(f"step {step_counter.step:,}")
        if self._first.are_done and not self._has_timer:
            self._has_timer = True
            self._interrupt_in(self._config.time_limit + _RETRY_SECONDS)

    def on_placeholders(self) -> None:
        if not self._has_placeholders:
            self._has_placeholders = True
            self._files.placeholders.touch()

    def on_out_of_memory(self, requested: int, levels: Levels) -> None:
        self._verdict.note_overflow(requested, levels, self._session.has_begun)
        if not torch_internals.report_failure(requested, levels.allocated, levels.reserved):
            unraised = torch.OutOfMemoryError(f"Tried to allocate {requested} bytes.")
            self._session.note_exception(unraised, is_fatal=False)

    def note_projected_overflow(self, place: str, step: int, bytes_per_step: int) -> None:
        self._verdict.note_projected_overflow(place, step, bytes_per_step)

    def pause_recording(self) -> None:
        self._session.pause_profiler()

    def refuse(self, why: str) -> NoReturn:
        with self._exit_lock:
            self._files.problem.write_text(why, errors="backslashreplace")
            self._exit()

    def on_many_operators(self) -> None:
        if os.getpid() != self._process:
            self.refuse(child_processes.TRAINS_ELSEWHERE)
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and (reason := self._limits.reason_to_stop_outside_work()):
            self._stop(reason)

    def stop_in_endless_loop(self) -> NoReturn:
        self._finish(Ending(is_endless=True))

    def _interrupt_in(self, seconds: float) -> None:
        """For a script that sleeps, serves or computes on the host when its time is up."""
        main = threading.main_thread().ident
        timer = threading.Timer(min(seconds, 1e9), signal.pthread_kill, [main, _TIME_IS_UP])
        timer.daemon = True
        # The recorder would take it for a thread of the script's, and end its window.
        tracing.suspend(tracing.state())
        try:
            timer.start()
        finally:
            tracing.resume(tracing.state())

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        is_in_memprof = locations.is_inside_memprof(frame)
        if self._limits.is_time_up() and not is_in_memprof and is_safe_point(frame):
            self._stop(self._limits.out_of_time)
        self._interrupt_in(_RETRY_SECONDS)

    def _stop(self, reason: str) -> NoReturn:
        self._finish(Ending(stopped=f"{reason}, at {locations.here()}"))

    def _noting_checkpoint(self, save: Function) -> Function:
        def saving(*arguments: Any, **options: Any) -> Any:
            if self._first.updates:
                self._coverage.phases["a checkpoint"] = None
            notes = self._device.notes
            was_paused, notes.is_paused = notes.is_paused, True  # saving never branches on values
            try:
                return save(*arguments, **options)
            finally:
                notes.is_paused = was_paused

        return saving

    def _noting_download(self, download: Function) -> Function:
        def downloading(url: str, dst: str, *arguments: Any, **options: Any) -> None:
            download(url, dst, *arguments, **options)
            self._files.note_torch_hub_download(os.path.expanduser(dst))

        return downloading

    def _write_progress(self, text: str) -> None:
        self._files.progress.write_text(text)

    def _store_trace(self, trace: Trace) -> None:
        self._trace = trace

    def _script_ended(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit) and error.code not in (0, None):
            self._ending = Ending(failure="exited with an error")
        elif error is not None and not isinstance(error, SystemExit):
            self._ending = Ending(
                failure=f"failed with {type(error).__name__}",
                hint=self._hint(error),
                is_inside_work=self._is_working,
            )
        if self._verdict.problem(self._ending) and self._ending.failure:
            self._session.abandon()
        elif error is not None:
            self._session.note_exception(error)
        self._session.pause_profiler()
        self._session.scan_at_exit()

    def _hint(self, error: BaseException) -> str:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return INSTALL_TRITON if error.name == "triton" else _INSTALL.format(error.name)
        if type(error) is NameError:
            return "It runs in a process of its own, so it must import or define all that it uses."
        if isinstance(error, CalledProcessError):
            return "A process that the script starts has no GPU. If it trains, give its command."
        if self._config.ranks is None and _ABOUT_RANKS.search(str(error)):
            return "For a distributed job, give its launcher or --ranks N."
        return _NOT_SIMULATED_HINT

    def _at_exit(self) -> None:
        if os.getpid() == self._process:
            self._finish(self._ending)

    def _finish(self, ending: Ending) -> NoReturn:
        with self._exit_lock:
            if os.getpid() != self._process:
                self._exit()
            signal.pthread_sigmask(signal.SIG_BLOCK, [_TIME_IS_UP])
            if problem := self._verdict.problem(ending):
                self.refuse(problem)
            verdict, notes = self._verdict.verdict(ending), tuple(self._verdict.notes())
            if not self._session.has_begun:
                self._session.scan_at_exit()
            self._session.finish()
            if self._trace is None:
                self.refuse(f"nothing was recorded: {self._session.why_nothing_recorded()}")
            trace = replace(self._trace, simulation=verdict, notes=(*notes, *self._trace.notes))
            with atomic_write(self._files.result) as stream:
                archive.write(stream, trace, ())
            self._exit()

    def _exit(self) -> NoReturn:
        _flush_output()
        for worker in multiprocessing.active_children():
            worker.kill()
        os._exit(0)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):  # the script may have closed it
            stream.flush()  # type: ignore[union-attr]
