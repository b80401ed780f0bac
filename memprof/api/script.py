"""Runs a script under the recorder. Nothing heavy is imported until the script imports torch."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

from memprof.api import log
from memprof.errors import InputError, MemprofError
from memprof.files import OutputClaim, atomic_write
from memprof.recording import guard
from memprof.recording.script.imports import when_imported
from memprof.recording.script.program import Program

if TYPE_CHECKING:
    from memprof.predict.summary import Summary
    from memprof.recording.script.session import Session
    from memprof.trace import Trace


class RunOptions(NamedTuple):
    program: Program
    path: Path
    skip: int
    steps: int
    seconds: float | None


def require_torch() -> None:
    """Raises `InputError` if a script could not import torch. This does not import it."""
    if find_spec("torch") is None:
        raise InputError("this needs PyTorch. Install memprof in the script's environment.")


def find_program(command: list[str], is_module: bool) -> Program:
    require_torch()
    return Program(command[0], command[1:], is_module)


class ScriptRun:
    """Runs the script when called, saves its recording, and shows the summary at exit."""

    def __init__(
        self,
        options: RunOptions,
        show: Callable[["Summary"], None],
        warn: Callable[[str], None],
        stderr: TextIO,
    ) -> None:
        self._options, self._show, self._warn, self._stderr = options, show, warn, stderr
        self._program = options.program
        self._process = os.getpid()
        self._session: Session | None = None
        self._trace: Trace | None = None
        self._problem: str | None = None
        self._has_exited = False  # by an exception or `sys.exit`, and not at its last line
        self._has_failed = False
        self._output = OutputClaim(options.path, warn)

    def __call__(self) -> None:
        # Registered before the script's exit handlers, so these run after them, in reverse order.
        atexit.register(self._program.restore_exit)
        atexit.register(self._output.release)
        atexit.register(self._finish)
        when_imported("torch", self._attach)
        self._program.run(self._ended)

    def _ended(self, error: BaseException | None) -> None:
        """Called when the script's main code ends. Its threads and exit handlers may still run."""
        self._has_exited = error is not None
        self._has_failed = bool(error.code) if isinstance(error, SystemExit) else self._has_exited
        if self._session:
            if error is not None:
                self._session.note_exception(error)
            with self._progress_bar():
                self._session.pause_profiler()
                self._session.scan_at_exit()

    def _progress_bar(self) -> AbstractContextManager[None]:
        from memprof.views.progress import progress_bar

        return progress_bar("memprof", self._stderr)

    def _attach(self) -> None:
        try:
            from memprof.trace.gc_pause import gc_paused

            with gc_paused():
                from memprof.recording.script.schedule import ScheduleOptions
                from memprof.recording.script.session import Session

                # Now, since an import in mid-run makes Python repeat warnings that it shows once.
                for name in ("memprof.api.commands", "memprof.views.json_data"):
                    import_module(name)
                # This moves what was imported to the oldest generation, without three collections.
                if not gc.get_freeze_count():
                    gc.freeze()
                    gc.unfreeze()
        except Exception as error:
            self._warn(f"the script runs unrecorded ({guard.describe_error(error)}).")
            return
        request = ScheduleOptions(self._options.skip, self._options.steps, self._options.seconds)
        self._session = Session(request, self._save, self._warn)
        self._session.attach()

    def _save(self, trace: "Trace") -> None:
        from memprof.storage import archive

        def write(path: Path) -> None:
            with log.stage(f"saving {path}"), atomic_write(path) as stream:
                archive.write(stream, trace, ())

        if self._has_failed_at_start() and not len(trace.ooms):
            return
        self._trace, self._problem = trace, None
        try:
            self._output.save(write)
        except MemprofError as error:  # the script goes on regardless
            self._problem = str(error)

    def _has_begun(self) -> bool:
        return self._session is not None and self._session.has_begun

    def _has_failed_at_start(self) -> bool:
        return self._has_failed and not self._has_begun()

    def _is_complete(self, trace: "Trace") -> bool:
        """Whether this recording may replace the earlier file.

        A script may call its model once and then exit at `--help`, so after any exit it must have
        run several steps.
        """
        has_trained = trace.caveat is None and len(trace.steps) > 1
        return self._has_begun() and (has_trained or not self._has_exited)

    def _finish(self) -> None:
        if os.getpid() != self._process:
            return
        if self._session:
            with self._progress_bar():
                self._session.finish()
        if self._trace is None:
            self._warn_with_backups(f"nothing was saved: {self._why_nothing_was_saved()}")
            return
        is_complete = not self._problem and self._is_complete(self._trace)
        has_replaced = is_complete and self._output.discard_backups()
        try:
            self._summarize(self._trace)
        except Exception as error:
            self._warn(f"there is no summary ({guard.describe_error(error)}).")
        path = self._output.path
        if self._problem:
            self._warn_with_backups(self._problem)
        elif not is_complete and self._output.backups:
            self._warn_with_backups(f"saved only a partial recording as {path}.")
        else:
            self._warn(f"saved {path}" + ", which replaces the earlier recording." * has_replaced)

    def _warn_with_backups(self, message: str) -> None:
        self._warn(f"{message} {self._output.describe_backups()}".rstrip())

    def _why_nothing_was_saved(self) -> str:
        if self._has_failed_at_start():
            return "the script failed before its first step."
        if self._session:
            return self._session.why_nothing_recorded()
        return "recording could not start." if "torch" in sys.modules else "torch was never loaded."

    def _summarize(self, trace: "Trace") -> None:
        from memprof.api.commands import summary_of
        from memprof.api.profile import MemoryProfile, label_trace

        with self._progress_bar():
            found = summary_of(MemoryProfile(label_trace(trace)))
        self._show(found)
