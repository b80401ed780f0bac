"""run an unmodified script, and record a few steps and each new kind of pass"""

import argparse
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from memprof.cli import common
from memprof.cli.streams import RealStream
from memprof.errors import InputError
from memprof.tasks.script import Job, Order, find_program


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
    program = find_program(command, options.is_module)
    order = Order(program, path, options.skip, options.steps, options.seconds)
    stdout: Any = RealStream("stdout")
    stderr: Any = RealStream("stderr")

    def show(found: Any) -> None:
        from memprof.views import plain
        from memprof.views.summary import summary

        with redirect_stdout(stdout):
            common.show(options, summary(found), plain.summary(found))

    return Job(order, show, lambda message: common.complain(message, stderr))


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
