"""Simulating a script in a process of its own, and searching for the largest number that fits."""

import json
import os
import platform
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec

from memprof.allocator.gpus import find_gpu
from memprof.api import log
from memprof.api.profile import MemoryProfile, label_trace
from memprof.errors import InputError
from memprof.recording.script.program import check_program
from memprof.semantics.libraries import LAUNCHER
from memprof.simulation.config import UNSUPPORTED, SimulationConfig
from memprof.simulation.isolation import launch
from memprof.simulation.isolation.launch import Stream
from memprof.simulation.isolation.scratch import scratch_folder
from memprof.simulation.result_files import ResultFiles
from memprof.storage import archive
from memprof.trace import Trace
from memprof.trace.model import FileChanges, Simulation
from memprof.units import format_size

__all__ = ["SimulationConfig", "find_gpu"]
PLACE = "{}"
_GPUS_IN_A_MACHINE = 8
_WITHHELD = (
    "Some of the script's network traffic was blocked, so that no server gets placeholder values. "
    "Blocked HTTP requests got an empty response."
)


class Outcome(NamedTuple):
    trace: Trace
    verdict: Simulation

    def profile(self) -> MemoryProfile:
        return MemoryProfile(label_trace(self.trace))


def simulate(
    config: SimulationConfig,
    output: tuple[Stream, Stream] = (None, None),
    show_progress: Callable[[str], None] = lambda _: None,
) -> Outcome:
    """`output` takes the script's stdout and stderr. Raises InputError if there is no verdict."""
    if LAUNCHER.search(config.command[0]):
        raise InputError(
            f"{config.command[0]} starts the job's processes, and only the script's own process is "
            "simulated. Give the script itself, with --ranks N for a job of N processes."
        )
    check_program(config.command[0], config.is_module)
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise InputError(UNSUPPORTED.format(f"this is {sys.platform} on {platform.machine()}"))
    if config.gpu.memory <= (context := config.gpu.context(config.ranks or 1)):
        raise InputError(
            f"CUDA's context alone is assumed to need {format_size(context)}. Give a larger --gpu."
        )
    description = f"simulating {shlex.join(config.command)} on {config.gpu.name}"
    with log.stage(description), scratch_folder() as (folder, descriptor):
        files = ResultFiles(folder)
        files.config.write_text(json.dumps(msgspec.to_builtins(config)))
        files.progress.write_text("starting the script")
        status = launch.run(
            launch.python_command("memprof.simulation.child", folder),
            files,
            descriptor,
            config.is_isolated,
            _environment(config),
            output,
            lambda: show_progress(files.progress.read_text()),
        )
        withheld = [_WITHHELD] * files.withheld.exists()
        if files.problem.exists() or not files.result.exists():
            raise InputError(" ".join([_problem(files, status), *withheld]))
        trace, _ = archive.read(files.result.read_bytes())
        report = files.read_report()
    assert trace.simulation
    changes = FileChanges(report.created, report.modified, report.removed) if report else None
    verdict = replace(trace.simulation, file_changes=changes)
    return Outcome(replace(trace, simulation=verdict, notes=(*trace.notes, *withheld)), verdict)


def _environment(config: SimulationConfig) -> dict[str, str]:
    """As torchrun sets it for the first rank, on machines of eight GPUs."""
    own = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    if (ranks := config.ranks) is None:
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


def _problem(files: ResultFiles, status: int) -> str:
    if files.problem.exists():
        return files.problem.read_text()
    how = f"ended with {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
    if not files.passed.exists():
        return UNSUPPORTED.format(f"its self-test {how}")
    if status == -signal.SIGKILL:
        return f"the simulation {how}. This machine may have run out of memory: use less data."
    cause = "An extension may have read a simulated tensor" if status < 0 else "Remove any os._exit"
    return f"the simulation {how}, with no result. {cause}."


def largest(
    config: SimulationConfig,
    low: int,
    high: int,
    tell: Callable[[int, Outcome], None],
    show_progress: Callable[[str], None] = lambda _: None,
) -> tuple[int | None, Outcome]:
    """Returns the largest number that fits and its run, or None and the run of `low`."""
    needs: dict[int, int] = {}

    def attempt(number: int) -> Outcome:
        script, *arguments = config.command
        command = [script, *(each.replace(PLACE, str(number)) for each in arguments)]
        with tempfile.TemporaryFile() as output:
            try:
                outcome = simulate(
                    msgspec.structs.replace(config, command=command),
                    (output, output),
                    show_progress,
                )
            except InputError as error:
                output.seek(0)
                sys.stderr.buffer.write(output.read())
                known = [each for each, excess in needs.items() if excess <= 0]
                rest = (
                    f" If the script rejects this value, narrow the range: {max(known)} fits."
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
