"""Running the scripts in tests/programs, with memprof and without."""

import os
import subprocess
import sys

from tests.support import ROOT
from tests.support.ranks import ENVIRONMENT

PROGRAMS = ROOT / "tests" / "programs"
LOOP_WEIGHTS = 2 * (256 * 256 + 256) * 4  # of the model in run/loop.py


def python(folder, *arguments, **variables):
    environment = ENVIRONMENT | {
        "PYTHONPATH": os.pathsep.join(map(str, [PROGRAMS, PROGRAMS / "run", ROOT]))
    }
    environment.pop("KINETO_LOG_LEVEL", None)
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )


def run(folder, *arguments, launcher=(), **variables):
    return python(folder, *launcher, "-m", "memprof", "run", *arguments, **variables)


def simulate(folder, options, name, *arguments, **variables):
    command = *options.split(), PROGRAMS / "simulate" / name, *arguments
    return python(folder, "-m", "memprof", "simulate", *command, **variables)


def script(name):
    return PROGRAMS / "run" / name


def line_in(name, marker, folder="run"):
    lines = (PROGRAMS / folder / name).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return f"{name}:{number}"
