"""run an unmodified script, and record a few steps and each new kind of pass"""

import argparse
import atexit
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memprof.cli import common
from memprof.cli.streams import RealStream
from memprof.errors import InputError, MemprofError
from memprof.files import atomic_write
from memprof.recording.script import guard
from memprof.recording.script.imports import when_imported
from memprof.recording.script.program import Program

if TYPE_CHECKING:
    from memprof.recording.script.session import Session
    from memprof.trace import Trace


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", default="run.memprof", help="(default: %(default)s)")
    parser.add_argument(
        "--skip", type=int, default=2, metavar="N", help="warm-up steps (default: %(default)s)"
    )
    parser.add_argument(
        "--steps", type=int, default=3, metavar="N", help="steps to record (default: %(default)s)"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        metavar="S",
        help="record a loop with no optimizer step for this long (default: a number of operators)",
    )
    common.add_json(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")


def execute(options: argparse.Namespace) -> Callable[[], None]:
    """Gives the script, ready to run."""
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise InputError("there is nothing to run. Give a script, or -m and a module.")
    if (
        options.skip < 0
        or options.steps < 1
        or not (options.seconds is None or options.seconds > 0)
    ):
        raise InputError("--skip must be at least 0, and --steps and --seconds above 0.")
    if find_spec("torch") is None:
        raise InputError("run needs PyTorch. Install memprof in the script's environment.")
    path = _output_path(options.output)
    return _Job(options, Program(command[0], command[1:], options.is_module), path)


def _output_path(output: str) -> Path:
    """Checked before the run, and absolute since the script may change directory."""
    path = Path(output).expanduser().absolute()
    if path.suffix != ".memprof":
        raise InputError(f"{output}: run writes a .memprof file. Convert or plot it afterwards.")
    if not os.access(path.parent, os.W_OK) or path.is_dir():
        raise InputError(f"{output}: cannot be written. Choose a file in a writable folder.")
    rank = os.environ.get("RANK", "")
    is_rank = rank.isdecimal() and "WORLD_SIZE" in os.environ
    return path.with_suffix(f".rank{rank}.memprof") if is_rank else path


class _Job:
    """The script, its output file and its summary."""

    def __init__(self, options: argparse.Namespace, program: Program, path: Path) -> None:
        self._options, self._program, self._path = options, program, path
        self._process = os.getpid()
        self._stdout: Any = RealStream("stdout")
        self._stderr: Any = RealStream("stderr")
        self._session: Session | None = None
        self._trace: Trace | None = None
        self._problem: str | None = None
        self._older = _set_aside(path)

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
            for name in ("memprof.profile", "memprof.views.plain"):
                import_module(name)
        except Exception as error:
            self._complain(f"the script runs unrecorded ({guard.one_line(error)}).")
            return
        request = Request(self._options.skip, self._options.steps, self._options.seconds)
        self._session = Session(request, self._save, self._complain)
        self._session.attach()

    def _save(self, trace: "Trace") -> None:
        from memprof.readers import archive

        self._trace, self._problem = trace, None
        try:
            with atomic_write(self._path) as stream:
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
        from memprof.analyses.summary import summarize
        from memprof.analyses.whole_run import with_run_notes
        from memprof.views import plain, wording

        summary = summarize(with_run_notes(ledger.build(trace)))
        with redirect_stdout(self._stdout):
            common.show(self._options, wording.summary(summary), plain.summary(summary))

    def _complain(self, message: str) -> None:
        common.complain(message, self._stderr)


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
