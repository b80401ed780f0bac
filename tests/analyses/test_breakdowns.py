import numpy as np
import pytest
import torch
from torch.profiler import record_function

import memprof
from memprof.analyses.timeline import thin
from memprof.units import format_size
from tests.support import MIB, level_at
from tests.support.runs import Loop, profiled


def test_modules_roll_up_and_fold(sample):
    peak = sample.peak()
    each, folded = peak.by("module", depth=2), peak.by("module", depth=2, fold=True)
    assert folded["layers.*"] == each[[f"layers.{n}" for n in range(4)]].sum()
    assert peak.by("module", depth=1)["layers"] == folded["layers.*"]
    assert sample.timeline(by="module", depth=1).loc[peak.time_ns, "layers"] == folded["layers.*"]
    with pytest.raises(memprof.MemprofError, match="Use one of: device"):
        peak.by("layer")


def test_a_step_carries_in_what_was_alive(sample):
    window = sample.window(step=2)
    timeline = window.timeline()
    for time in timeline.index[::50]:
        assert timeline.loc[time].sum() == level_at(sample, time).sum()
    assert set(window.allocations.dropna(subset="start_ns")["step"]) == {2}
    with pytest.raises(memprof.MemprofError, match="0 to 3"):
        sample.window(step=9)


def test_a_scope_that_repeats_leaves_out_what_is_between():
    def work():
        kept = torch.ones(100)
        for size in (1000, 3000):
            with record_function("part"):
                torch.ones(size)
            torch.ones(50_000)
        return kept

    result = memprof.categorize(profiled(work))
    assert result.window(scope="part").peak().bytes == 400 + 12000
    with pytest.raises(memprof.MemprofError, match="nearest are: part"):
        result.window(scope="prat")


def test_an_own_label_shows_everywhere_and_survives_saving(sample, tmp_path):
    rows = sample.allocations
    mask = (rows["module"] == "head") & (rows["category"] == "activation")
    sample.relabel(mask, "logits").save(tmp_path / "own.memprof")
    own = memprof.load(tmp_path / "own.memprof")
    assert (
        own.peak().by("category")["logits"]
        == own.usage("category")["peak_bytes"]["logits"]
        == 8 * MIB
    )
    assert own.timeline().columns[-1] == "logits" and "logits" in repr(own)
    assert "logits  8.00 MiB" in [text.get_text() for text in own.plot().get_legend().get_texts()]
    assert "logits" not in sample.timeline()
    for wrong in ([True], rows["bytes"], "head"):
        with pytest.raises(memprof.MemprofError, match="mask"):
            sample.relabel(wrong, "logits")


def test_diff_shows_what_grew():
    small, large = (memprof.categorize(profiled(Loop(n).step)) for n in (500, 1000))
    table = memprof.diff(small, large)
    assert table.index[0] == "activation" and table["change"]["parameter"] == 0
    assert table["change"]["input"] == 500 * (24 * 4 + 8)
    assert table["change"].sum() == large.peak().bytes - small.peak().bytes
    assert set(memprof.diff(small, large, ["step", "op"]).dtypes) == {np.dtype("int64")}


@pytest.mark.parametrize("seed", range(5))
def test_thinning_keeps_the_extremes(seed):
    generator = np.random.default_rng(seed)
    time, level = np.cumsum(generator.integers(1, 99, 50_000)), generator.integers(0, 2**50, 50_000)
    kept = thin(time, level, 20)
    assert len(kept) <= 80 and {0, len(time) - 1, level.argmax(), level.argmin()} <= set(kept)


def test_a_part_names_what_it_is_a_part_of(sample):
    assert sample.window(step=[1, 2]).window(step=1).peak().part == "step 1 of steps 1, 2"
    predicted = sample.what_if(batch_scale=4)
    whole = f"The whole prediction has a peak of {format_size(predicted.peak().bytes)}"
    assert whole in predicted.window(step=1).notes[0]
