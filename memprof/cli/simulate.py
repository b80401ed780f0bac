"""will it fit? run a few steps of a CUDA script on a simulated GPU"""

import argparse
import re
import shlex
import sys
from typing import TYPE_CHECKING

from memprof.cli import common, scripts
from memprof.errors import InputError
from memprof.units import format_size

if TYPE_CHECKING:
    from memprof.tasks.simulation import Order, Outcome

_FEWEST_STEPS = 2  # in the first, an optimizer has no state yet


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", help="a card, such as A100-80GB, or a size")
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="run as the first of N under torchrun"
    )
    parser.add_argument(
        "--largest", metavar="LOW:HIGH", help="find the largest number for {} in ARGS that fits"
    )
    scripts.add_options(parser, output="simulated.memprof", skip=0)


def execute(options: argparse.Namespace) -> int:
    from memprof.tasks import simulation
    from memprof.tasks.summary import summary_of
    from memprof.views import plain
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
    order = simulation.Order(
        gpu, options.ranks, command, options.is_module, options.skip, options.steps, options.seconds
    )
    if options.largest is None:
        outcome = simulation.simulate(order, stdout=sys.stderr.fileno() if options.json else None)
        lead, answer = [], {}
    else:
        low, high = _range(options.largest, order)
        number, outcome = simulation.largest(order, low, high, _tell)
        lead, answer = [largest(number, low, high)], {"largest": number}
    if outcome.verdict.extent and sys.stderr:
        sys.stderr.write("\n")  # a script that is stopped leaves its progress bar unfinished
    profile = outcome.profile()
    profile.save(path)
    found = summary_of(profile)
    common.show(options, [*lead, *summary(found)], plain.summary(found) | answer)
    sys.stdout.flush()
    remedy = f". For a plan that fits: memprof suggest {shlex.quote(options.output)}"
    common.complain(f"saved {path}{'' if outcome.verdict.fits else remedy}")
    return 0 if outcome.verdict.fits else common.FAILED


def _range(text: str, order: "Order") -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", text)
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"--largest {text}: give two whole numbers in order, such as 1:512.")
    if not any("{}" in each for each in order.command[1:]):
        raise InputError("--largest needs {} among the script's arguments, as in --batch-size {}.")
    return int(match[1]), int(match[2])


def _tell(number: int, outcome: "Outcome") -> None:
    verdict = "fits" if outcome.verdict.fits else "does not fit"
    common.complain(f"{number} {verdict}, with {format_size(outcome.verdict.allocated)} allocated")
