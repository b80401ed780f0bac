"""Compares predictions with really making each change: a quick subset of benchmarks/what_if."""

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import memprof
from benchmarks.what_if.models import CASES
from benchmarks.what_if.runs import Run, measure
from tests.support import FILES, SAMPLE
from tests.support.gpu import device, on_gpu
from tests.support.runs import Loop, profiled

LAYERS = ("model.layers.*",)


@pytest.mark.parametrize(
    ("name", "run", "change"),
    [
        ("llama_autocast", Run(4), {"checkpoint": LAYERS, "batch_scale": 2, "accumulate": 3}),
        ("gpt2", Run(1), {"batch_scale": 8}),
        ("gpt2", Run(1), {"optimizer": "adafactor"}),
        ("gpt2", Run(1), {"optimizer": "sgd_momentum"}),
        ("vit", Run(1, recorded_optimizer="sgd"), {"optimizer": "adam"}),
        ("whisper", Run(4, trains=False), {"no_grad": True, "batch_scale": 2}),
        ("bloom", Run(4, trains=False), {"no_grad": True}),
        ("clip", Run(2), {"batch_scale": 3}),
    ],
)
def test_the_predicted_peak_is_the_real_one(name, run, change):
    recorded, real = (
        measure(CASES[name], run).profile,
        measure(CASES[name], run.changed(**change)).peak,
    )
    assert abs(real / recorded.peak().bytes - 1) > 0.04
    assert recorded.what_if(**change).peak().bytes == pytest.approx(real, rel=0.02)


@pytest.mark.xdist_group("gpu")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama_autocast", {"checkpoint": LAYERS, "batch_scale": 3, "accumulate": 2}),
        ("vit", {"shard": 4, "fused_optimizer": True}),
    ],
)
@on_gpu
def test_the_peak_and_reserved_memory_are_predicted_on_a_gpu(name, change):
    predicted = measure(CASES[name], Run(2), device(), 4).profile.what_if(**change)
    real = measure(CASES[name], Run(2).changed(**change), device(), 4, wants_profile=False)
    assert predicted.peak().bytes == pytest.approx(real.peak, rel=0.02)
    reserved = predicted.fragmentation().timeline["reserved"].max()
    assert reserved == pytest.approx(real.reserved, rel=0.02)


@pytest.mark.slow
def test_an_output_that_is_indexed_shows_that_its_layers_were_collected():
    recorded = measure(CASES["deberta"], Run(4, trains=False)).profile
    real = measure(CASES["deberta"], Run(4, trains=False, no_grad=True)).peak
    assert recorded.what_if(no_grad=True).peak().bytes == pytest.approx(real, rel=0.001)


@pytest.mark.xdist_group("gpu")
@pytest.mark.parametrize(("size", "new_size"), [(96, 8), (96, 4096), (4096, 512)])
@on_gpu
def test_casts_and_workspaces_do_not_scale_and_partial_sums_follow_their_kernel(size, new_size):
    def run(size):
        device().reset()
        model = torch.nn.Sequential(*(torch.nn.Linear(1100, 1100) for _ in range(3))).cuda()
        with memprof.record() as first_step:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(torch.randn(size, 1100, device="cuda")).sum()
            loss.backward()
        return memprof.categorize(first_step), torch.cuda.max_memory_allocated()

    predicted = run(size)[0].what_if(batch_scale=new_size / size)
    assert predicted.peak().bytes == pytest.approx(run(new_size)[1], rel=0.02)


@pytest.mark.parametrize(
    "path",
    [
        *sorted(SAMPLE.parent.glob("*.memprof")),
        *(FILES / f"{n}.memprof" for n in ("gpu-trainer", "version5")),
    ],
    ids=lambda path: path.stem,
)
def test_with_no_change_the_replay_is_the_recording(path):
    recorded = memprof.load(path)
    columns = ["device", "bytes", "start_ns", "end_ns", "category", "shape"]
    pd.testing.assert_frame_equal(
        recorded.what_if().allocations[columns], recorded.allocations[columns]
    )


@settings(max_examples=25)
@given(
    checkpoint=st.sampled_from([None, "layers.*", "layers.[02]"]),
    scale=st.sampled_from([0.25, 1, 3]),
    accumulate=st.sampled_from([1, 2, 9]),
    optimizer=st.sampled_from([None, "sgd", "sgd_momentum", "adam", "adafactor"]),
    shard=st.sampled_from([1, 2, 8]),
)
def test_any_changes_combine_and_keep_what_the_model_needs(
    sample, checkpoint, scale, accumulate, optimizer, shard
):
    more = {"accumulate": accumulate, "optimizer": optimizer, "shard": shard}
    predicted = sample.what_if(checkpoint, scale, **more)
    levels, weights = predicted.timeline(), sample.parameters["bytes"].sum() / shard
    assert (levels >= 0).all(axis=None) and levels.index.is_monotonic_increasing
    assert levels["parameter"].min() == levels["parameter"].max() == weights
    assert levels["gradient"].max() >= weights
    tensors = {None: 2, "adam": 2, "sgd_momentum": 1}.get(optimizer, 0)
    state = predicted.peak().by("category").get("optimizer_state", 0)
    assert state == pytest.approx(tensors * weights, abs=0.03 * weights * shard)
    in_turn = sample.what_if(**more).what_if(checkpoint).what_if(batch_scale=scale)
    assert in_turn.peak().bytes == predicted.peak().bytes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"accumulate": 0}, "whole number from 1"),
        ({"shard": 2.5}, "number of ranks"),
        ({"optimizer": "lion"}, "'adafactor', not 'lion'.*memprof simulate"),
        ({"optimizer": "adafactor", "fused_optimizer": True}, "no fused adafactor"),
    ],
)
def test_the_error_for_a_bad_argument_gives_the_remedy(sample, change, cause):
    with pytest.raises(memprof.MemprofError, match=cause):
        sample.what_if(**change)


def test_a_prediction_is_marked_and_works_as_a_profile(sample, tmp_path):
    sample.what_if("layers.*").save(tmp_path / "predicted.memprof")
    predicted = memprof.load(tmp_path / "predicted.memprof")
    assert predicted.predicted and not sample.predicted
    assert (
        repr(predicted).startswith("Predicted peak")
        and "Predicted" in predicted.plot().get_ylabel()
    )
    assert memprof.diff(sample, predicted)["change"].idxmin() == "activation"
    assert (predicted.timeline() >= 0).all(axis=None) and predicted.leaks().empty
    again = predicted.allocations.query("phase == 'backward' and category == 'activation'")
    assert (
        set(again["step"]) == {0, 1, 2, 3}
        and predicted.explain(again["start_ns"].idxmin()).module == "layers.3.norm1"
    )


def test_what_cannot_be_predicted_is_refused(sample):
    with pytest.raises(memprof.MemprofError, match=r"nearest are: layers\.\*"):
        sample.what_if("layer.*")
    with pytest.raises(memprof.MemprofError, match="above 0"):
        sample.what_if(batch_scale=0)
    with pytest.raises(memprof.MemprofError, match=r"data flow.*memprof\.record"):
        memprof.load(FILES / "modules.json").what_if(batch_scale=2)
    with pytest.raises(memprof.MemprofError, match="RMSprop has no fused"):
        memprof.categorize(profiled(Loop(optimizer=torch.optim.RMSprop).step)).what_if(
            fused_optimizer=True
        )

    loop = Loop()
    inner, loop.model = loop.model, torch.compile(loop.model, backend="aot_eager")
    loop.step()
    compiled = memprof.categorize(profiled(loop.step), model=inner)
    for change in ({"checkpoint": "layers.*"}, {"checkpoint": "*"}, {"batch_scale": 2}):
        with pytest.raises(memprof.MemprofError, match=r"torch\.compile hides"):
            compiled.what_if(**change)
