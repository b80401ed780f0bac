"""A peak outside the recorded steps, and growth that they do not show."""

import re

import pytest

import memprof
from tests.support import KIB, MIB
from tests.support.findings import of_kind
from tests.support.scripts import line_in, run, script, simulate

thorough = pytest.mark.thorough
WEIGHTS = 6 * 4 * MIB  # of the model in outside.py


def recorded(folder, name, *arguments):
    done = run(folder, script(name), *arguments)
    assert done.returncode == 0 and "stopped" not in done.stderr, done.stderr
    return memprof.load(folder / "run.memprof")


def simulated(folder, name, *arguments):
    done = simulate(folder, "--gpu L4 -o run.memprof", script(name), *arguments, "cuda")
    assert done.returncode == 0, done.stderr
    return memprof.load(folder / "run.memprof")


@pytest.mark.parametrize(
    ("case", "marker", "peak", "when", "fix"),
    [
        ("load", "load", 2 * WEIGHTS, "before the first step", "mmap=True"),
        ("save", "save", 3 * WEIGHTS, "step 13", "in pieces"),
        pytest.param("after", "after", 2 * WEIGHTS, "after the last", "state_dict", marks=thorough),
        pytest.param("distances", "subtract", 32 * MIB, "`gaps`", "in pieces", marks=thorough),
    ],
)
def test_a_peak_outside_the_steps_has_its_line(tmp_path, case, marker, peak, when, fix):
    profile = recorded(tmp_path, "outside.py", case)
    (found,) = of_kind(profile, "outside_steps")
    assert found.source == line_in("outside.py", marker)
    assert when in found.message and fix in found.fix
    assert profile.peak().bytes == pytest.approx(peak, rel=0.1)


def test_a_script_without_a_model_gets_its_peak_and_holder(tmp_path):
    profile = recorded(tmp_path, "outside.py", "average")
    (found,) = profile.findings().itertuples()
    assert profile.peak().bytes == 12 * 4 * MIB and found.holder.startswith("states[*]")
    assert found.source == line_in("outside.py", "read") and "one file at a time" in found.fix
    assert line_in("outside.py", "collect") in found.message


@pytest.mark.parametrize(
    "arguments",
    [["none"], *(pytest.param([each, "fixed"], marks=thorough) for each in ("load", "average"))],
)
def test_a_start_up_that_needs_no_more_than_the_steps_is_no_finding(tmp_path, arguments):
    assert not of_kind(recorded(tmp_path, "outside.py", *arguments), "outside_steps")


@thorough
def test_a_simulated_peak_outside_the_steps(tmp_path):
    (found,) = of_kind(simulated(tmp_path, "outside.py", "save"), "outside_steps")
    assert found.source == line_in("outside.py", "save")


@pytest.mark.parametrize(
    ("case", "holder", "fix"),
    [
        ("epoch", "kept[*] in main", "only what you need"),
        pytest.param("late", "kept[*] in main", "only what you need", marks=thorough),
        pytest.param("joined", "joined in main", "only what you need", marks=thorough),
        pytest.param("evaluation", "the graph behind kept[*] in main", "detach", marks=thorough),
    ],
)
def test_growth_in_unrecorded_steps_is_a_leak(tmp_path, case, holder, fix):
    profile = recorded(tmp_path, "growing.py", case, 60)
    (found,) = of_kind(profile, "leak")
    assert (found.source, found.holder) == (line_in("growing.py", case), holder)
    assert fix in found.fix and not profile.leaks().empty
    if case == "epoch":
        assert "`leak` finding" in profile.suggest().attrs["important_notes"][0]
        size, since, until = re.search(
            r"([\d.]+) MiB .* step (\d+) to (\d+)", found.message
        ).groups()
        assert float(size) == (int(until) - int(since)) / 10  # a MiB in every tenth step


@pytest.mark.parametrize(
    ("case", "steps"),
    [
        ("replay", 60),
        ("truncated", 7),
        *(
            pytest.param(each, 60, marks=thorough)
            for each in ("bounded cache", "recent", "lengths")
        ),
    ],
)
def test_bounded_growth_and_longer_inputs_are_no_leak(tmp_path, case, steps):
    assert not of_kind(recorded(tmp_path, "growing.py", case, steps), "leak")


@pytest.mark.parametrize(
    ("case", "holder", "fix"),
    [
        ("zipped", "itertools.cycle", "itertools.count()"),
        pytest.param("cycle", "batches[*]", "`itertools.cycle` keeps", marks=thorough),
        pytest.param("keys", "cache[*] in main", "`cache` in main", marks=thorough),
        pytest.param("average", "average[*] in main", "torch.no_grad()", marks=thorough),
    ],
)
def test_the_fix_suits_the_holder(tmp_path, case, holder, fix):
    (found,) = of_kind(recorded(tmp_path, "growing.py", case, 7), "leak")
    assert found.holder.startswith(holder) and fix in found.fix


def test_three_steps_show_a_leak_and_a_number_beside_it_is_no_fault(tmp_path):
    profile = recorded(tmp_path, "growing.py", "every step", 3)
    (leak,) = profile.leaks().itertuples()
    assert (leak.source, leak.bytes_per_step) == (line_in("growing.py", "every step"), 64 * KIB)
    assert len(profile.steps) == 3 and len(of_kind(profile, "leak")) == 1


def test_a_scan_just_below_the_true_peak_is_a_minor_note(tmp_path):
    (tmp_path / "late.py").write_text(
        "import torch\n"
        "model, kept = torch.nn.Linear(4, 1024), []\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "for step in range(60):\n"
        "    model(torch.ones(256, 4)).sum().backward(); optimizer.step()\n"
        "    kept += [torch.ones(1 << 18)] * (10 <= step < 50)\n"
    )
    run(tmp_path, "late.py")
    profile = memprof.load(tmp_path / "run.memprof")
    assert any("closest" in note for note in profile.notes)
    assert "The whole run reached" in repr(profile) and "closest" not in repr(profile)
