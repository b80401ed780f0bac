import json

import pytest

import memprof
from memprof.cli import main
from tests.support.scripts import PROGRAMS, run

SCRIPT = str(PROGRAMS / "train.py")
WEIGHTS = (100 * 200 + 200) * 4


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


@pytest.mark.parametrize(("mode", "note"), [("train", "ended early"), ("infer", "")])
def test_a_script_that_ends_in_the_warm_up_gives_all_its_steps(tmp_path, mode, note):
    done = run(tmp_path, "--json", SCRIPT, "2", mode)
    summary = json.loads(done.stdout.partition("\n")[2])
    assert summary["categories"]["parameter"] == WEIGHTS and note in " ".join(summary["notes"])
    assert memprof.load(tmp_path / "run.memprof").allocations["step"].max() == 1


def test_an_older_file_neither_passes_for_this_run_nor_is_lost(tmp_path):
    (tmp_path / "run.memprof").write_text("older")
    (tmp_path / "idle.py").write_text("")
    done = run(tmp_path, "idle.py")
    assert done.returncode == 0 and "nothing was saved" in done.stderr
    assert not (tmp_path / "run.memprof").exists()
    assert (tmp_path / ".run.memprof.old").read_text() == "older"
    assert ".run.memprof.old" in done.stderr


def test_a_failure_after_the_recording_is_noted(tmp_path):
    assert run(tmp_path, SCRIPT, "8", "late").returncode == 1
    assert "--skip 8" in memprof.load(tmp_path / "run.memprof").notes[0]
    assert main(["check", str(tmp_path / "run.memprof"), "--max-peak=1GiB"]) == 2


def test_an_early_failure_passes_no_check_and_a_private_file_stays_so(tmp_path):
    saved = tmp_path / "run.memprof"
    saved.touch(0o600)
    assert run(tmp_path, SCRIPT, "1", "late").returncode == 1
    assert saved.stat().st_mode & 0o777 == 0o600
    assert main(["check", str(saved), "--max-peak=1GiB"]) == 2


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
