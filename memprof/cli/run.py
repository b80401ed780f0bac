"""record a few steps of an unmodified script"""

import argparse
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from memprof.cli import common
from memprof.errors import InputError, MemprofError
from memprof.recording.program import Program

if TYPE_CHECKING:
    from memprof.recording.session import Session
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
        default=30,
        metavar="S",
        help="the limit on recording without an optimizer step (default: %(default)s)",
    )
    common.add_json(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")


def execute(options: argparse.Namespace) -> int:
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise InputError("there is nothing to run. Give a script, or -m and a module.")
    if options.skip < 0 or options.steps < 1 or not options.seconds > 0:
        raise InputError("--skip must be at least 0, and --steps and --seconds above 0.")
    if find_spec("torch") is None:
        raise InputError("run needs PyTorch. Install memprof in the script's environment.")
    job = _Job(options, _output_path(options.output))
    program = Program(command[0], command[1:], options.is_module)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # as when another rank fails
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    status = program.run(job.start, job.finish)
    if os.getpid() == job.process:
        job.report()
    return status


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
    def __init__(self, options: argparse.Namespace, path: Path) -> None:
        self.process = os.getpid()
        self._options, self._path = options, path
        self._session: Session | None = None
        self._trace: Trace | None = None
        self._problem: str | None = None

    def start(self) -> None:
        from memprof.recording.session import Session

        options = self._options
        self._session = Session(options.skip, options.steps, options.seconds, self._save)

    def finish(self, error: BaseException | None) -> None:
        if self._session:
            self._session.finish(error)

    def _save(self, trace: "Trace") -> None:
        from memprof.files import atomic_write
        from memprof.readers import archive

        self._trace = trace
        try:
            with atomic_write(self._path) as stream:
                archive.write(stream, trace, ())
        except MemprofError as error:  # the script goes on regardless
            self._problem = str(error)

    def report(self) -> None:
        if self._trace is None:
            common.complain("nothing was saved: the script used no tensors on its main thread.")
            return
        from memprof.analyses.summary import summarize
        from memprof.categories import label
        from memprof.views import findings, plain

        summary = summarize(label(self._trace))
        common.show(self._options, findings.summary(summary), plain.summary(summary))
        common.complain(self._problem or f"saved {self._path}")
