import subprocess
import sys

import pytest

import memprof
from tests.support import ROOT
from tests.support.ranks import ENVIRONMENT

PROGRAMS = ROOT / "tests" / "programs"
SCRIPT = str(PROGRAMS / "train.py")
WEIGHTS = (100 * 200 + 200) * 4


def run(folder, *arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "memprof", "run", *arguments]
    environment = ENVIRONMENT | {"PYTHONPATH": str(PROGRAMS)}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )


def test_steps_after_warm_up_are_recorded_and_the_script_finishes(tmp_path):
    done = run(tmp_path, "--steps", "4", SCRIPT, "9", "exit", "--steps", "-o")
    assert done.returncode == 7, done.stderr
    assert "finished as __main__ ['--steps', '-o']" in done.stdout and "Peak" in done.stdout
    profile = memprof.load(tmp_path / "run.memprof")
    assert sorted(profile.allocations["step"].dropna().unique()) == [0, 1, 2, 3]
    assert profile.timeline()["optimizer_state"].iloc[0] == 2 * WEIGHTS + 8
    assert profile.parameters["name"].tolist() == ["0.weight", "0.bias"]


def test_running_out_of_memory_in_the_first_step_is_saved(tmp_path):
    done = run(tmp_path, "-o", "oom.memprof", "-m", "train", "5", "oom")
    assert done.returncode == 1 and "RuntimeError" in done.stderr
    assert "program.py" not in done.stderr and "could never fit" in done.stdout
    oom = memprof.load(tmp_path / "oom.memprof").oom()
    assert oom.requested_bytes == 1 << 60 and oom.alive["parameter"] == WEIGHTS
    assert oom.source.startswith("train.py:")


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        ([SCRIPT, "2", "train"], "ended early"),
        ([SCRIPT, "2", "infer"], ""),
        (["--seconds", "0.3", SCRIPT, "0", "forever"], "stopped at its limit"),
        ([SCRIPT, "6", "profiles"], ""),
    ],
)
def test_a_script_outside_the_usual_pattern_still_gives_a_file(tmp_path, arguments, note):
    done = run(tmp_path, *arguments)
    assert done.returncode == 0, done.stderr
    profile = memprof.load(tmp_path / "run.memprof")
    assert profile.peak().by("category")["parameter"] == WEIGHTS
    assert note in " ".join(profile.notes)


def test_a_failure_after_the_recording_is_noted(tmp_path):
    assert run(tmp_path, SCRIPT, "8", "late").returncode == 1
    assert "--skip 8" in memprof.load(tmp_path / "run.memprof").notes[0]


def test_each_rank_of_torchrun_writes_its_own_file(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    done = run(tmp_path, SCRIPT, "6", "ddp", launcher=launcher)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "run.rank0.memprof",
        "run.rank1.memprof",
    ]
    assert memprof.compare_ranks(tmp_path)["communication_bytes"].tolist() == [WEIGHTS] * 2
