import numpy as np
import pytest
import torch
from torch.profiler import record_function

import memprof
from memprof.analyses.timeline import thin
from memprof.units import format_size
from tests.support import MIB, ROOT, level_at, made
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


def test_steps_agree_with_the_timeline_and_with_windows(sample):
    failed = memprof.load(ROOT / "data" / "gpu-late-failure.memprof")
    for profile in sample, failed, sample.what_if(batch_scale=2), sample.window(phase="forward"):
        total = profile.timeline().sum(axis=1)
        assert profile.steps["peak_bytes"].max() == total.max()
        for step, row in profile.steps.iterrows():
            peak = profile.window(step=step).peak()
            assert (row["peak_bytes"], row["start_bytes"]) == (
                peak.bytes,
                total[total.index <= row["start_ns"]].iloc[-1],
            )
            assert row["end_bytes"] == total[total.index < row["end_ns"]].iloc[-1]
    assert sample.steps["phase"].tolist() == ["backward"] * 4
    assert failed.steps["script_step"].tolist() == [2, 3, 4, 20]
    assert failed.steps["duration_ns"][2] < 2 * failed.steps["duration_ns"][1]  # without its gap


def test_a_scanned_step_has_no_duration():
    profile = memprof.load(ROOT / "data" / "gpu-late-failure.memprof")
    assert profile.steps["duration_ns"].isna().tolist() == [False, False, False, True]
    assert "2 ns" not in repr(profile.steps)
    scan, recorded = (profile.window(step=each).plot() for each in (3, 2))
    assert (scan.get_xlabel(), len(scan.get_xticks())) == ("One moment only", 0)
    assert recorded.get_xlabel().startswith("Time (ms)")
    with pytest.raises(memprof.MemprofError, match="script's step 20 is step 3 here"):
        profile.window(step=20)


def test_a_word_of_the_summary_leads_to_its_column(sample, tmp_path):
    words = {"line": "source", "top lines": "source", "modules": "module", "called from": "caller"}
    for word, column in (words | {"size": "bytes", "input shapes": "input_shapes"}).items():
        with pytest.raises(memprof.MemprofError, match=f"Did you mean '{column}'"):
            sample.peak().by(word)
        assert sample.peak().by(column).sum() == sample.peak().bytes
    with pytest.raises(memprof.MemprofError, match="Did you mean 'source'"):
        sample.save(tmp_path / "page.html", by="lines")
    with pytest.raises(memprof.MemprofError, match=r"'colour'\. Use one of"):
        sample.usage("colour")


def test_negative_steps_count_from_the_end(sample, tmp_path):
    assert sample.window(step=[-1, -4]).steps.index.tolist() == [0, 3]
    sample.window(step=[1, 2]).window(step=-1, phase="forward").save(tmp_path / "a.memprof")
    assert (
        memprof.load(tmp_path / "a.memprof").peak().part.startswith("the forward phase of step 2")
    )
    for wrong in -5, 1.0, "last", []:
        with pytest.raises(memprof.MemprofError, match="step"):
            sample.window(step=wrong)


def test_a_phase_has_only_its_own_spikes():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            torch.empty(3 * MIB, dtype=torch.uint8)
            return x + 1

        @staticmethod
        def backward(_, gradient):
            torch.empty(2 * MIB, dtype=torch.uint8)
            return gradient

    class Optimizer(torch.optim.SGD):
        def step(self):
            torch.empty(MIB, dtype=torch.uint8)

    weight = torch.ones(1, requires_grad=True)
    optimizer = Optimizer([weight])

    def work():
        for _ in range(3):
            Spike.apply(weight * 2).backward()
            optimizer.step()

    profile = memprof.categorize(profiled(work))
    for phase, size in ("forward", 3), ("backward", 2), ("optimizer", 1):
        for part in profile.window(phase=phase), profile.window(step=-1, phase=phase):
            assert (part.peak().bytes // MIB, part.peak().phase) == (size, phase)
    legend = profile.window(phase="backward").plot(by="category").get_legend()
    assert "outside the window" in [text.get_text() for text in legend.get_texts()]
    with pytest.raises(memprof.MemprofError, match="Use one of: forward"):
        profile.window(phase="backwards")


def test_a_time_is_read_off_the_chart_of_the_same_profile(sample):
    failed = memprof.load(ROOT / "data" / "gpu-late-failure.memprof")
    parts = sample.window(step=2), sample.window(phase="backward"), failed.window(step=[0, 3])
    for profile in sample, failed, *parts:
        ax = profile.plot(unit="B", legend=False)
        unit = ax.get_xlabel().partition("(")[2].partition(")")[0]
        x, y = ax.lines[0].get_data()
        wide = np.flatnonzero(np.diff(x) > x[-1] / 400)
        assert len(wide) > 10
        for at in (*wide[:: len(wide) // 5], wide[-1]):
            moment = f"{x[at] + x[-1] / 1e5:.9f}{unit}"
            assert profile.window(time=moment).peak().bytes == y[at]


def test_times_as_text(tmp_path):
    events = [made.memory(10**6, 7, 64)]
    for second, size in (2, 500), (3, 100), (4, 300):
        events += [
            made.memory(second * 10**6, size, 128),
            made.memory(second * 10**6 + 9, -size, 128),
        ]
    profile = made.load(tmp_path, made.chrome(events))
    spans = {("1.5s", "2500 ms"): 107, "1.5s:": 307, (None, "0.5s"): 7, ":": 507, "1.5s": 7}
    assert {time: profile.window(time=time).peak().bytes for time in spans} == spans
    for wrong in "1.5", "soon", ("2s", "1s"), "9s", "1s:2s:3s", "", (1.5, 2.0), "1e99s":
        with pytest.raises(memprof.MemprofError, match="time"):
            profile.window(time=wrong)
    with pytest.raises(memprof.MemprofError, match="no real times"):
        memprof.load(ROOT / "data" / "finetune-l4.memprof").window(time="1ms")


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
