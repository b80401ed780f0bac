"""run an unmodified script, and record a few steps and each new kind of pass"""

import argparse
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from memprof.api.script import Job, Order, find_program
from memprof.cli import common, scripts
from memprof.cli.streams import RealStream


def configure(parser: argparse.ArgumentParser) -> None:
    scripts.add_options(parser, output="run.memprof", skip=2)


def execute(options: argparse.Namespace) -> Callable[[], None]:
    """Gives the script, ready to run."""
    command, path = scripts.command(options), _for_this_rank(scripts.output_path(options.output))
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


def _for_this_rank(path: Path) -> Path:
    rank = os.environ.get("RANK", "")
    is_rank = rank.isdecimal() and "WORLD_SIZE" in os.environ
    return path.with_suffix(f".rank{rank}.memprof") if is_rank else path
