"""Whole scripts on the libraries that people use, and on several ranks."""

import json
import os
import re

import pytest

import memprof
from tests.support import GIB, MIB, thorough
from tests.support.ranks import run_ranks
from tests.support.scripts import line_in, simulate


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
    assert re.fullmatch(
        r"all 375 steps \(\d+ of them simulated\) and a checkpoint", found["covered"]
    )
    assert os.listdir(tmp_path) == ["simulated.memprof"]


@pytest.mark.thorough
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


def test_a_device_map_that_spills_does_not_fit(tmp_path):
    """Of its 6 GiB, the context leaves room for five layers, and one is kept for offloaded ones."""
    done = simulate(tmp_path, "--gpu 6GiB", "device_map.py")
    text = " ".join(done.stdout.split())
    assert done.returncode == 1, done.stderr
    assert "Does not fit" in text and "would offload 5.00 GiB of weights to the host" in text
    assert (
        memprof.load(tmp_path / "simulated.memprof").peak().by("category")["parameter"] == 8 * GIB
    )


@pytest.mark.thorough
def test_a_device_map_may_spill_although_all_would_fit_or_by_the_scripts_choice(tmp_path):
    done = simulate(tmp_path, "--gpu 9GiB --json", "device_map.py")
    found = json.loads(done.stdout)
    assert (done.returncode, found["fits"], found["failing_step"]) == (1, False, None)
    assert found["offloaded_bytes"] >= GIB and found["room_bytes"] > 0
    found, _ = summary(tmp_path, "--gpu L4 --json", "device_map.py", "3GiB")
    assert found["offloaded_bytes"] == 0 and found["run_peak_bytes"] < 3.1 * GIB
    assert "offloads 6.00 GiB" in " ".join(found["notes"])


@pytest.mark.thorough
def test_flash_attn_is_provided_only_where_it_is_required(tmp_path):
    found, _ = summary(tmp_path, "--gpu L4 --json", "optional_flash.py")
    assert line_in("optional_flash.py", "optional", "simulate") in " ".join(found["notes"])


@pytest.mark.libraries
@pytest.mark.parametrize(("stage", "place"), [(1, "cuda"), (2, "cpu"), (3, "cuda")])
def test_zero_keeps_the_shares_that_its_paper_gives(tmp_path, stage, place):
    found, _ = summary(tmp_path, "--gpu L4 --ranks 4 --json", "zero.py", stage, place)
    most = memprof.load(tmp_path / "simulated.memprof").timeline(device="cuda:0").max()
    weights, share = 1 << 25, (1 << 25) // 4 * (place == "cuda")
    half = 2 * weights // (4 if stage == 3 else 1)
    assert found["covered"].startswith("all 4 steps")
    assert found["peak_bytes"] == found["run_peak_bytes"]
    assert most.get("optimizer_state", 0) == pytest.approx(8 * share, abs=MIB)
    assert most["parameter"] == pytest.approx(half + 4 * share, abs=MIB)


@pytest.mark.libraries
@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_trl_trains_with_its_defaults(tmp_path, kind):
    found, _ = summary(tmp_path, "--gpu L4 --json", "alignment.py", kind)
    profile = memprof.load(tmp_path / "simulated.memprof")
    weights = 4 * (2 * 32768 * 512 + 7 * 512 * 512 + 3 * 512)
    assert found["covered"].startswith("all 2 steps") and not found["not_reached"]
    assert "evaluation" not in found["covered"]
    assert profile.timeline().max()["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)
    assert os.listdir(tmp_path) == ["simulated.memprof"]


@pytest.mark.libraries
def test_a_diffusers_pipeline(tmp_path):
    found, output = summary(tmp_path, "--gpu L4 --json", "diffusion.py")
    weights = int(re.search(r"weights (\d+)", output)[1])
    assert found["categories"]["parameter"] == pytest.approx(2 * weights, rel=0.01)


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
