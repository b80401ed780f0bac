"""`memprof run` answers for the whole run."""

import json
import re
import signal

import pytest

import memprof
from memprof.cli import main
from tests.support import KIB, MIB
from tests.support.scripts import LOOP_WEIGHTS, line_in, python, run, script


def recorded(folder, name, *arguments, options=(), status=0):
    done = run(folder, *options, script(name), *arguments)
    assert done.returncode == status, done.stderr
    return memprof.load(folder / "run.memprof")


def check(folder, limit):
    return main(["check", str(folder / "run.memprof"), "--max-peak", limit])


def test_a_late_evaluation_is_recorded_to_its_end(tmp_path):
    profile = recorded(tmp_path, "late.py", "evaluation")
    peak = profile.peak().by("category")
    assert peak["activation"] == 100 * MIB and peak["parameter"] == LOOP_WEIGHTS
    assert check(tmp_path, "50MiB") == 1 and check(tmp_path, "102MiB") == 0
    assert len(profile.parameters) == 4 and profile.leaks().empty  # one row each, across the gap
    assert "step 3 here is the script's step 30" in " ".join(profile.notes)
    ax = profile.plot()
    assert "25 steps" in [text.get_text() for text in ax.texts]
    assert "not recorded" in [text.get_text() for text in ax.get_legend().get_texts()]
    assert profile.window(step=[0, 1, 2]).peak().bytes < 3 * MIB
    assert profile.what_if(fused_optimizer=True).peak().bytes == profile.peak().bytes


def test_a_much_larger_batch_is_recorded(tmp_path):
    assert recorded(tmp_path, "late.py", "longer").peak().by("category")["input"] == 4 * MIB


def test_a_rarer_optimizer_gives_the_peak_of_a_recording_of_everything(tmp_path):
    everything = int(python(tmp_path, script("paces.py"), "record").stdout)
    assert recorded(tmp_path, "paces.py").peak().bytes == everything


def test_running_out_of_memory_long_after_the_recording(tmp_path):
    oom = recorded(tmp_path, "late.py", "failure", status=1).oom()
    assert (oom.requested_bytes, oom.source) == (1 << 50, line_in("late.py", "too much"))
    assert oom.phase is None and oom.alive.to_dict() == {
        "parameter": LOOP_WEIGHTS,
        "optimizer_state": 2 * LOOP_WEIGHTS + 4 * 4,
        "activation": 2 * 512 * 256 * 4,  # the result, and the input that its graph keeps
    }
    assert check(tmp_path, "1GiB") == 2


def test_a_killed_job_leaves_its_last_finished_step(tmp_path):
    (tmp_path / "run.memprof").write_text("older")
    profile = recorded(tmp_path, "late.py", "killed", status=-signal.SIGKILL)
    assert "script's steps 2 to 3" in " ".join(profile.notes) and "killed" in profile.notes[0]
    assert check(tmp_path, "1GiB") == 2
    left = sorted(path.name for path in tmp_path.iterdir())
    assert left == [".run.memprof.lock", ".run.memprof.old", "run.memprof"]


def test_a_loop_without_an_optimizer_has_steps_and_leaks(tmp_path):
    profile = recorded(tmp_path, "serving.py", 20, 1)
    leak = [line_in("serving.py", "kept"), "activation", 64 * KIB, "aten::linear"]
    assert profile.leaks().to_numpy().tolist() == [leak]
    assert profile.peak().step == 19 and profile.notes == []


@pytest.mark.thorough
def test_a_loop_that_is_cut_short_says_how_it_grows_and_how_to_record_its_end(tmp_path):
    profile = recorded(tmp_path, "serving.py", 400, 1, options=["--seconds", "1e-9"])
    assert "stopped at its limit" in " ".join(profile.notes)
    (growing,) = [note for note in profile.notes if "still growing by 64.0 KiB a step" in note]
    assert check(tmp_path, "25MiB") == 1 and check(tmp_path, "26MiB") == 0
    flag = growing.rstrip(".").split()[-2:]
    profile = recorded(tmp_path, "serving.py", 400, 1, options=["--seconds", "1e-9", *flag])
    assert 400 * 64 * KIB < profile.peak().bytes < 403 * 64 * KIB
    assert "still growing" not in " ".join(profile.notes)


def test_counters_give_the_true_peak_and_slow_growth(tmp_path, capsys):
    notes = " ".join(recorded(tmp_path, "counted.py").notes)
    assert (
        "in the script's step 1777, outside what was recorded. Record it with --skip 1777." in notes
    )
    since, rate = re.search(r"from the script's step (\d+) to 2499, ([\d.]+) KiB", notes).groups()
    assert abs(int(since) - 500) < 10 and float(rate) == pytest.approx(1024, rel=0.01)
    assert main(["summary", str(tmp_path / "run.memprof"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["run_peak_bytes"] == (100 + 1278 + 5000) * MIB
    assert check(tmp_path, "6377MiB") == 1 and check(tmp_path, "6378MiB") == 0


@pytest.mark.parametrize(
    ("source", "note"),
    [
        ("kept = torch.ones(1000)", "ran no model"),
        ("torch.nn.Linear(8, 8, device='meta')(torch.ones(8, device='meta'))", "meta or fake"),
    ],
)
def test_a_run_that_measures_nothing_cannot_pass(tmp_path, source, note):
    (tmp_path / "idle.py").write_text(f"import torch\n{source}")
    assert note in run(tmp_path, "idle.py").stdout and check(tmp_path, "1GiB") == 2


def test_a_cell_that_runs_many_times_before_a_hand_written_update_is_no_leak(tmp_path):
    (leak,) = recorded(tmp_path, "by_hand.py").leaks().to_dict("records")
    assert (leak["source"], leak["bytes_per_step"]) == (line_in("by_hand.py", "kept"), 4000)


def test_a_longer_run_of_a_known_loop_is_recorded_to_its_end(tmp_path):
    assert 100 * MIB < recorded(tmp_path, "late.py", "longer test").peak().bytes < 102 * MIB


def test_a_leak_outside_the_recorded_steps_shows_at_the_end(tmp_path):
    profile = recorded(tmp_path, "late.py", "rare leak", options=["--skip", "99"])
    assert profile.peak().bytes == 4 * 4 * MIB + 3 * LOOP_WEIGHTS + 4 * 4
    assert "after 30 step(s)" in " ".join(profile.notes) and check(tmp_path, "1GiB") == 2
