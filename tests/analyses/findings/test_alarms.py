"""A quick part of benchmarks/accuracy/alarms.py."""

import subprocess
import sys

import pytest

from tests.support import ROOT

QUICK = (
    "leak first_step gan lbfgs ema checkpoint_nonreentrant gradient_penalty accumulation_no_update "
    "gru_cell_unrolled distillation generate mistral t5"
)


@pytest.mark.thorough
def test_clean_programs_raise_no_alarm():
    command = [sys.executable, "alarms.py", *QUICK.split()]
    done = subprocess.run(command, cwd=ROOT / "benchmarks/accuracy", capture_output=True, text=True)
    assert f"of {len(QUICK.split())} programs: 0 wrong" in done.stdout, done.stdout + done.stderr
