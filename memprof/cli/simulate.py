"""will it fit? run a CUDA script on a simulated GPU"""

import argparse
import os
import re
import shlex
import sys
from typing import TYPE_CHECKING

from memprof.cli import common, scripts
from memprof.errors import InputError
from memprof.files import OutputClaim
from memprof.units import format_size

if TYPE_CHECKING:
    from memprof.api.simulation import Outcome, SimulationConfig

_TIME_LIMIT = 300
_FEWEST_STEPS = 2  # in the first, an optimizer has no state yet


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", help="a card, such as A100-80GB, or a size")
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="run as the first of N under torchrun"
    )
    parser.add_argument(
        "--largest", metavar="LOW:HIGH", help="find the largest number for {} in ARGS that fits"
    )
    parser.add_argument(
        "--time-limit",
        type=float,
        default=_TIME_LIMIT,
        metavar="S",
        help="seconds to go on for after the first steps (default: %(default)s)",
    )
    parser.add_argument(
        "--allow-writes",
        action="store_true",
        help="do not isolate the script: it overwrites files with placeholder values, and uploads",
    )
    scripts.add_options(parser, output="simulated.memprof", skip=0)


def execute(options: argparse.Namespace) -> int:
    from memprof.api import simulation
    from memprof.api.commands import summary_of
    from memprof.views import json_data
    from memprof.views.progress import progress_lines
    from memprof.views.summary import summary
    from memprof.views.verdict import largest

    if options.gpu is None:
        raise InputError(
            "give --gpu, such as --gpu L4, before the script: what follows is its own."
        )
    gpu, command = simulation.find_gpu(options.gpu), scripts.command(options)
    path = scripts.output_path(options.output)
    if options.skip + options.steps < _FEWEST_STEPS:
        raise InputError("one step does not show the optimizer's state. Give --steps 2 or more.")
    if options.ranks is not None and options.ranks < 1:
        raise InputError("--ranks must be at least 1.")
    if not options.time_limit >= 0:
        raise InputError("--time-limit must be 0 or more seconds.")
    config = simulation.SimulationConfig(
        gpu,
        options.ranks,
        command,
        options.is_module,
        options.skip,
        options.steps,
        options.seconds,
        min(options.time_limit, sys.maxsize),
        is_isolated=not options.allow_writes,
    )
    span = None if options.largest is None else _range(options.largest, config)
    progress = progress_lines("memprof: simulating")
    with OutputClaim(path, common.print_stderr, backs_up=False) as output:
        if span is None:
            stdout = sys.stderr.fileno() if options.json else None
            outcome = simulation.simulate(config, (stdout, None), progress)
            lead, answer = [], {}
        else:
            number, outcome = simulation.largest(config, *span, _tell, progress)
            lead, answer = [largest(number, *span)], {"largest": number}
        if sys.stderr:
            sys.stderr.write("\n")  # the script may have left a progress bar unfinished
        profile = outcome.profile()
        output.save(profile.save)
    found = summary_of(profile)
    common.show(options, [*lead, *summary(found)], json_data.summary(found) | answer)
    sys.stdout.flush()
    name = os.path.join(os.path.dirname(options.output), output.path.name)
    remedy = f". For a plan that fits: memprof suggest {shlex.quote(name)}"
    common.print_stderr(f"saved {output.path}{'' if outcome.verdict.fits else remedy}")
    return 0 if outcome.verdict.fits else common.FAILED


def _range(text: str, config: "SimulationConfig") -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", text)
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"--largest {text}: give two whole numbers in order, such as 1:512.")
    if not any("{}" in each for each in config.command[1:]):
        raise InputError("--largest needs {} among the script's arguments, as in --batch-size {}.")
    return int(match[1]), int(match[2])


def _tell(number: int, outcome: "Outcome") -> None:
    verdict = "fits" if outcome.verdict.fits else "does not fit"
    common.print_stderr(
        f"{number} {verdict}, with {format_size(outcome.verdict.allocated)} allocated"
    )
