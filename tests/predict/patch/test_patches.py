"""`memprof suggest --patch` on real runs: what it edits, leaves out and refuses."""

import gc
import linecache
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

import memprof
from benchmarks import patches
from memprof.cli import main
from memprof.trace.gc_pause import gc_paused
from tests.support import FILES, ROOT

pytestmark = pytest.mark.slow

SETUP = """import torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def batch(rows=64):
    return torch.randn(rows, 64)
def train():
    model(batch()).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
kept = []
for step in range(4):
"""
LATE = "    loss = model(batch()).mean()\n{}    loss.backward()\n    optimizer.step()\n"
LATE_ZERO_GRAD = SETUP + LATE.format("    optimizer.zero_grad()\n")
METRIC = """    out = model[0](batch(512))
    kept.append(out.square().mean())
    model[1:](out).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def record(tmp_path, monkeypatch, alone):
    """Saves files, and records the first. It returns that file."""
    monkeypatch.chdir(tmp_path)

    def record(files, is_old=True):
        paths = [tmp_path / name for name in files]
        for path, content in zip(paths, files.values(), strict=True):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            if is_old:  # as if it had been saved before this process began
                os.utime(path, (0, 0))
        monkeypatch.syspath_prepend(paths[0].parent)
        linecache.clearcache()
        gc.collect()
        code, module = compile(paths[0].read_bytes(), paths[0], "exec"), ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", module)
        with gc_paused(), memprof.record() as recording:
            exec(code, vars(module))
        memprof.categorize(recording).save("run.memprof")
        vars(module).clear()
        for path in paths[1:]:
            sys.modules.pop(path.stem, None)
        return paths[0]

    return record


@pytest.fixture
def suggest(capfdbinary):
    def suggest(*arguments, file="run.memprof"):
        capfdbinary.readouterr()
        status = main(["suggest", "--patch", str(file), *arguments])
        out, err = capfdbinary.readouterr()
        return status, out, err.decode()

    return suggest


def added(patch):
    lines = patch.decode("latin-1").splitlines()
    return [each[1:].strip() for each in lines if each[:1] == "+" and each[:3] != "+++"]


QUICK = {
    "teacher_and_student": "with th.no_grad():",
    "running_sum": "self.total += (value * count).detach()",
    "output_outlives_its_step": "del logits",
    "view_of_a_result": "features[number] = encoder(torch.randn(8, 197, 32))[:, 0].clone()",
}
THOROUGH = {
    "losses_in_a_dict": "detach()",
    "validation_in_a_comprehension": "with torch.no_grad():",
    "gradients_through_evaluation": "optimizer.zero_grad()",
    "retained_graph": "retain_graph=False",
    "unused_cache": "use_cache=False",
    "all_hidden_states": "output_hidden_states=False",
    "autocast_cache_off": "cache_enabled=True",
    "ddp_bucket_copy": "gradient_as_bucket_view=True",
}


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(each, marks=pytest.mark.thorough) for each in THOROUGH)]
)
def test_a_patch_keeps_the_results_and_gives_its_peak(name, record, suggest, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    source = next(each for each in patches.SCRIPTS if each.stem == name).read_bytes()
    path = record({f"{name}.py": source})
    status, patch, err = suggest()
    assert status == 0 and path.read_bytes() == source
    assert any((QUICK | THOROUGH)[name] in each for each in added(patch)), (patch, err)
    outcome = patches.apply_and_measure(path, patch)
    assert outcome.holds, outcome


@pytest.mark.thorough
def test_the_benchmark_records_with_the_command(tmp_path):
    assert patches.check(patches.PROGRAMS / "causes" / "late_zero_grad.py", tmp_path).holds


@pytest.mark.thorough
def test_a_patch_also_frees_the_graphs_of_steps_before_the_recording(tmp_path):
    (script,) = patches.PROGRAMS.rglob("losses_in_a_dict.py")
    outcome = patches.check(script, tmp_path)
    assert outcome.holds and outcome.is_bound and outcome.results == "same"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "    loss = model(batch()).mean()\n"
            "    optimizer.zero_grad(); loss.backward(); optimizer.step()\n",
            "optimizer.zero_grad()",
        ),
        (
            "    train()\n    score = lambda: model(batch(512)).mean()\n"
            "    if step >= 0: print(score().item())\n",
            "print(score().item())",
        ),
    ],
    ids=["semicolons", "a lambda in a one-line if"],
)
def test_unusual_source(body, expected, record, suggest):
    text = "# coding: latin-1\n# é\n" + SETUP + body
    content = text.replace("    ", "\t").replace("\n", "\r\n").rstrip().encode("latin-1")
    path = record({"my train.py": content})
    _, patch, err = suggest()
    assert expected in added(patch), (patch, err)
    assert patches.apply_and_measure(path, patch).holds


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (METRIC + "    if step == 99:\n        sum(kept).backward()\n", "backward may run on"),
        (METRIC + "    kept.append(model[0].bias.norm())\n", "several values go into"),
        (
            "    train()\n    extra = model(batch(512)).mean()\n"
            "    if step == 99:\n        extra.backward()\n",
            "train.py:16 may need the graph",
        ),
        ("    train()\n    if model(batch(512)).mean() > 9:\n        break\n", "header of a block"),
        (
            LATE.format("    if step < 99:\n        optimizer.zero_grad()\n"),
            "no call of `zero_grad` can be moved",
        ),
        (
            LATE.format(
                "    if step == 99:\n        print(model[0].bias.grad)\n    optimizer.zero_grad()\n"
            ),
            "may use the gradients",
        ),
        (
            "    with torch.autocast('cpu'):\n        extra = model(batch(512)).mean()\n"
            "        loss = model(batch()).float().mean()\n"
            "    loss.backward()\n    optimizer.step()\n    optimizer.zero_grad()\n",
            "no patch",
        ),
    ],
    ids=["detach", "two values", "no_grad", "header", "conditional", "logging", "autocast"],
)
def test_an_edit_that_may_change_the_results_is_left_out(body, reason, record, suggest):
    record({"train.py": SETUP + body})
    status, patch, err = suggest()
    assert status == 0 and reason in err, (patch, err)
    assert not any(word in line for line in added(patch) for word in ("_grad(", "detach"))


def test_several_files_are_found_below_the_current_folder(record, suggest):
    steps = "def step(model, optimizer, batch):\n" + LATE.format("    optimizer.zero_grad()\n")
    script = f"import steps\n{SETUP}    steps.step(model, optimizer, batch)\n"
    script = script.replace("kept = []", "scale = torch.ones(9999)\nprint(scale.sum())")
    path = record({"my project/train.py": script, "my project/steps.py": steps})
    _, patch, err = suggest()
    assert b"--- a/my project/steps.py\t" in patch and b"--- a/my project/train.py\t" in patch, err
    shutil.copytree("my project", "copy")
    assert "both match the recording" in suggest()[2]
    assert suggest("--source", str(path))[1] == patch
    path.with_name("steps.py").write_text(f"\n{steps}")
    status, patch, err = suggest("--source", "my project")
    assert (status, patch) == (2, b"") and "steps.py has changed since the recording" in err


def test_the_script_must_be_at_hand_and_unchanged(record, suggest, tmp_path_factory):
    path, elsewhere = record({"train.py": LATE_ZERO_GRAD}), tmp_path_factory.mktemp("elsewhere")
    _, patch, _ = suggest()
    moved = Path(shutil.move(path, elsewhere))
    status, out, err = suggest()
    assert (status, out) == (2, b"") and "train.py was not found" in err
    _, out, err = suggest("--source", str(elsewhere))
    assert out == patch != b"" and f"apply the patch in {elsewhere}" in err
    path.write_text(moved.read_text().replace("0.1", "0.2"))
    status, out, err = suggest()
    assert (status, out) == (2, b"") and "train.py has changed" in err


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_file_that_is_edited_while_it_runs_has_no_patch(is_edited, record, suggest):
    steps = "def step(model, optimizer, batch):\n" + LATE.format("    optimizer.zero_grad()\n")
    script = f"import steps\n{SETUP}    steps.step(model, optimizer, batch)\n"
    script += f"open(steps.__file__, 'w').write({chr(10) * is_edited + steps!r})\n"
    record({"train.py": script, "steps.py": steps})
    _, patch, err = suggest()
    assert bool(patch) != is_edited, err


@pytest.mark.thorough
def test_a_notebook_has_no_patch(suggest, tmp_path):
    cell = f"%%memprof\n{LATE_ZERO_GRAD}"
    shell = (
        "from IPython import InteractiveShell; shell = InteractiveShell.instance()\n"
        f"for cell in ['%load_ext memprof', {cell!r}]:\n"
        "    result = shell.run_cell(cell, store_history=True)\n"
        "result.result.save('cell.memprof')"
    )
    environment = os.environ | {"IPYTHONDIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", shell], cwd=tmp_path, env=environment, check=True)
    status, out, err = suggest(file=tmp_path / "cell.memprof")
    assert (status, out) == (2, b"") and "ran in a notebook" in err


def test_options_and_files_that_give_no_patch(suggest):
    for arguments, message in [
        ((), "cannot show that"),
        (("--json",), "Leave out --budget and --json"),
        (("--source", "no such folder"), "does not exist"),
    ]:
        status, out, err = suggest(*arguments, file=FILES / "version4.memprof")
        assert (status, out) == (2, b"") and message in err
