"""Whole scripts on the libraries that people use, and on several ranks."""

import json
import os
import re

import pytest

import memprof
from tests.support import GIB, thorough
from tests.support.ranks import run_ranks
from tests.support.scripts import simulate


def summary(*arguments, **variables):
    done = simulate(*arguments, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_trainer_with_lora_on_weights_that_are_never_read(tmp_path):
    found, output = summary(tmp_path, "--gpu L4 --json", "finetune.py")
    layer, adapters = 4 * 4096 * 4096 + 3 * 4096 * 11008 + 2 * 4096, 15 * 2 * 16 * 4096 * 4
    weights = 2 * (15 * layer + 2 * 32000 * 4096 + 4096)
    assert found["categories"]["parameter"] == weights + adapters > 6 * GIB
    assert found["categories"]["optimizer_state"] == pytest.approx(2 * adapters, rel=0.01)
    assert int(re.search(r"resident (\d+)", output)[1]) < 2 * GIB
    assert "ran eagerly" in " ".join(found["notes"])
    assert re.fullmatch(
        r"all 375 steps \(\d+ of them simulated\) and a checkpoint", found["covered"]
    )
    assert os.listdir(tmp_path) == ["simulated.memprof"]


def test_lightning_reaches_an_evaluation_that_comes_every_few_epochs(tmp_path):
    done = simulate(tmp_path, "--gpu T4 --json", "lit.py")
    found = json.loads(done.stdout)
    assert (done.returncode, found["failing_step"]) == (1, 30 * 256)
    assert found["categories"]["optimizer_state"] == 2 * 1025 * 4096 * 4
    assert found["covered"].endswith("evaluation and a checkpoint") and not found["not_reached"]
    assert os.listdir(tmp_path) == ["simulated.memprof"]


@pytest.mark.thorough
def test_generation_runs_to_its_last_token_and_the_recording_follows(tmp_path):
    found, output = summary(tmp_path, "--gpu L4 --json", "generation.py")
    cache = 2 * 4 * 256 * 73 * 512 * 2
    assert (
        "74" in output.split()
        and found["run_peak_bytes"] - found["categories"]["parameter"] > cache
    )
    assert found["peak_bytes"] == pytest.approx(found["run_peak_bytes"], rel=0.02)
    assert "kv_cache" in [each["kind"] for each in found["findings"]]


@pytest.fixture(scope="module")
def real_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks("simulate/parallel.py", folder)
    return folder


@pytest.mark.xdist_group("simulated ranks")
@pytest.mark.parametrize("kind", ["fsdp2", *thorough("ddp", "tensor")])
def test_one_simulated_rank_has_a_real_ones_categories(tmp_path, real_ranks, kind):
    options = "--gpu L4 --ranks 2 --json"
    summary(tmp_path, options, "parallel.py", kind, CUBLAS_WORKSPACE_CONFIG=":0:0")
    own = memprof.load(tmp_path / "simulated.memprof").window(step=2).timeline().max()
    real = memprof.load(real_ranks / f"{kind}-0.memprof").window(step=1).timeline().max()
    if kind == "fsdp2":  # gloo copies a layer's gradients to scatter them, and NCCL does not
        real["communication"] -= (2 * 128 * 512 + 512 + 128) * 4
    for category in sorted({*own.index, *real.index} - {"temporary", "unknown", "untraced"}):
        assert own.get(category, 0) == pytest.approx(real.get(category, 0), rel=0.01), category
