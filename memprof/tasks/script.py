"""Running a script under the recorder. Nothing heavy is imported until the script imports torch."""

import atexit
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from memprof.errors import InputError, MemprofError
from memprof.files import atomic_write
from memprof.recording import guard
from memprof.recording.script.imports import when_imported
from memprof.recording.script.program import Program

if TYPE_CHECKING:
    from memprof.analyses.summary import Summary
    from memprof.recording.script.session import Session
    from memprof.trace import Trace


class Order(NamedTuple):
    program: Program
    path: Path
    skip: int
    steps: int
    seconds: float | None


def find_program(command: list[str], is_module: bool) -> Program:
    return Program(command[0], command[1:], is_module)


class Job:
    """The script, its output file and its summary."""

    def __init__(
        self, order: Order, show: Callable[["Summary"], None], complain: Callable[[str], None]
    ) -> None:
        self._order, self._path, self._show, self._complain = order, order.path, show, complain
        self._program = order.program
        self._process = os.getpid()
        self._session: Session | None = None
        self._trace: Trace | None = None
        self._problem: str | None = None
        self._older = _set_aside(order.path)

    def __call__(self) -> None:
        # Ahead of the script's own, so that they run after them, the last one first.
        atexit.register(self._program.restore_exit)
        atexit.register(self._finish)
        when_imported("torch", self._attach)
        self._program.run(self._ended)

    def _ended(self, error: BaseException | None) -> None:
        """The script's threads and exit handlers may still go on."""
        if self._session:
            if error is not None:
                self._session.fail(error)
            self._session.make_way()
            self._session.take_stock()

    def _attach(self) -> None:
        try:
            from memprof.recording.script.plan import Request
            from memprof.recording.script.session import Session

            # Now, since an import in mid-run makes Python repeat warnings that it shows once.
            for name in ("memprof.tasks.summary", "memprof.views.plain"):
                import_module(name)
        except Exception as error:
            self._complain(f"the script runs unrecorded ({guard.one_line(error)}).")
            return
        request = Request(self._order.skip, self._order.steps, self._order.seconds)
        self._session = Session(request, self._save, self._complain)
        self._session.attach()

    def _save(self, trace: "Trace") -> None:
        from memprof.readers import archive

        self._trace, self._problem = trace, None
        try:
            with atomic_write(self._path, self._older) as stream:
                archive.write(stream, trace, ())
        except MemprofError as error:  # the script goes on regardless
            self._problem = str(error)
            return
        if self._older:
            self._older.unlink(missing_ok=True)
            self._older = None

    def _finish(self) -> None:
        if os.getpid() != self._process:
            return
        if self._session:
            self._session.finish()
        kept = f" The earlier file is now {self._older}." if self._older else ""
        if self._trace is None:
            why = self._session.why_nothing() if self._session else "torch was never loaded."
            self._complain(f"nothing was saved: {why}{kept}")
            return
        try:
            self._summarize(self._trace)
        except Exception as error:
            self._complain(f"there is no summary ({guard.one_line(error)}).")
        self._complain(f"{self._problem}{kept}" if self._problem else f"saved {self._path}")

    def _summarize(self, trace: "Trace") -> None:
        from memprof import ledger
        from memprof.profile import MemoryProfile
        from memprof.tasks.summary import summary_of

        self._show(summary_of(MemoryProfile(ledger.build(trace))))


def _set_aside(path: Path) -> Path | None:
    """An older file must not pass for this run's, nor be lost to a run that saves nothing."""
    real = path.resolve()
    try:
        return real.replace(real.with_name(f".{real.name}.old"))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(
            f"{path}: cannot be replaced ({error.strerror}). Choose another."
        ) from error
