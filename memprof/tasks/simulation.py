"""Simulating a script in a process of its own, and searching for the largest number that fits."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from memprof import ledger
from memprof.allocator.gpus import find_gpu
from memprof.errors import InputError
from memprof.profile import MemoryProfile
from memprof.readers import archive
from memprof.recording.script.program import check_program
from memprof.simulation.order import UNSUPPORTED, Order, Post
from memprof.trace import Trace
from memprof.trace.model import Simulation
from memprof.units import format_size

__all__ = ["Order", "find_gpu"]
PLACE = "{}"
_START = """import sys
sys.path[0] = sys.argv[1]
from memprof.simulation.child import main
main(sys.argv[2])"""
_GPUS_IN_A_MACHINE = 8


class Outcome(NamedTuple):
    trace: Trace
    verdict: Simulation

    def profile(self) -> MemoryProfile:
        return MemoryProfile(ledger.build(self.trace))


def simulate(
    order: Order, stdout: IO[bytes] | int | None = None, stderr: IO[bytes] | None = None
) -> Outcome:
    """`stdout` and `stderr` take the script's output."""
    check_program(order.command[0], order.is_module)
    if sys.platform != "linux":
        raise InputError(UNSUPPORTED.format(f"this is {sys.platform}"))
    if order.gpu.memory <= (context := order.gpu.context(order.ranks or 1)):
        raise InputError(
            f"CUDA's context alone is taken to need {format_size(context)}. Give a larger --gpu."
        )
    with tempfile.TemporaryDirectory(prefix="memprof-") as folder:
        post = Post(folder)
        post.order.write_text(json.dumps(msgspec.to_builtins(order)))
        start = [sys.executable, "-c", _START, str(Path(__file__).parents[2]), folder]
        status = subprocess.run(
            start, env=_environment(order.ranks), stdout=stdout, stderr=stderr
        ).returncode
        if not post.result.exists():
            raise InputError(_problem(post, status))
        trace, _ = archive.read(post.result.read_bytes())
    assert trace.simulation
    return Outcome(trace, trace.simulation)


def _environment(ranks: int | None) -> dict[str, str]:
    """As torchrun sets it for the first rank, on machines of eight GPUs."""
    own = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if ranks is None:
        return own
    local = ranks if ranks % _GPUS_IN_A_MACHINE else _GPUS_IN_A_MACHINE
    return own | {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "LOCAL_WORLD_SIZE": str(local),
        "GROUP_WORLD_SIZE": str(ranks // local),
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "simulated",
    }


def _problem(post: Post, status: int) -> str:
    if post.problem.exists():
        return post.problem.read_text()
    how = f"ended with {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    if not post.passed.exists():
        return UNSUPPORTED.format(f"its self-test {how}")
    if status == -signal.SIGKILL:
        return f"the simulation {how}. This machine may have run out of memory: use less data."
    cause = "An extension may have read a simulated tensor" if status < 0 else "Remove any os._exit"
    return f"the simulation {how}, with no result. {cause}."


def largest(
    order: Order, low: int, high: int, tell: Callable[[int, Outcome], None]
) -> tuple[int | None, Outcome]:
    """The number and its run, or None and the run of `low`. The next number does not fit."""
    needs: dict[int, int] = {}

    def attempt(number: int) -> Outcome:
        script, *arguments = order.command
        command = [script, *(each.replace(PLACE, str(number)) for each in arguments)]
        with tempfile.TemporaryFile() as output:
            try:
                outcome = simulate(msgspec.structs.replace(order, command=command), output, output)
            except InputError as error:
                output.seek(0)
                sys.stderr.buffer.write(output.read())
                known = [each for each, excess in needs.items() if excess <= 0]
                rest = (
                    f" If that is no value for it, narrow the range: {max(known)} fits."
                    if known
                    else ""
                )
                raise InputError(f"with {number} for {PLACE}, {error}{rest}") from error
        needs[number] = -outcome.verdict.room
        tell(number, outcome)
        return outcome

    fitting, best, failing = low, attempt(low), high + 1
    if not best.verdict.fits:
        return None, best
    while failing - fitting > 1:
        number = _next_try(needs, fitting, failing)
        if (outcome := attempt(number)).verdict.fits:
            fitting, best = number, outcome
        else:
            failing = number
    return fitting, best


def _next_try(excess: dict[int, int], fitting: int, failing: int) -> int:
    """Memory is close to a straight line in most numbers, so the last two tries point to where it
    runs out. Near a full device the allocator bends the line, and every third try halves."""
    middle = (fitting + failing) // 2
    if len(excess) < 2 or len(excess) % 3 == 0:
        return middle
    (one, at_one), (other, at_other) = list(excess.items())[-2:]
    if (at_other - at_one) * (other - one) <= 0:
        return middle if failing in excess else failing - 1
    guess = other - at_other * (other - one) / (at_other - at_one)
    return min(max(int(guess), fitting + 1), failing - 1)
