"""The entry point of the simulating process. If it crashes, the command prints one line."""

import faulthandler
import json
import os
import signal
import sys

import msgspec

from memprof.recording import guard
from memprof.simulation.config import UNSUPPORTED, SimulationConfig
from memprof.simulation.isolation import libc
from memprof.simulation.result_files import ResultFiles

_SELF_TEST_SECONDS = 300


def main(folder: str) -> None:
    files = ResultFiles(folder)
    config = msgspec.convert(json.loads(files.config.read_text()), SimulationConfig)
    libc.prctl(libc.SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    faulthandler.dump_traceback_later(_SELF_TEST_SECONDS, exit=True)
    try:
        from memprof.simulation.run import SimulationRun

        run = SimulationRun(config, files)
    except Exception as error:  # another torch can fail in any way, and the user is told how
        version = getattr(sys.modules.get("torch"), "__version__", "")
        files.problem.write_text(
            UNSUPPORTED.format(f"torch {version}: {guard.describe_error(error)}")
        )
        os._exit(0)
    faulthandler.cancel_dump_traceback_later()
    os.dup2(stderr, 2)
    files.passed.touch()
    run.run()
