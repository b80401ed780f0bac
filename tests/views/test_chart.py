import base64
import gc
import io
import pickle
import re
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imread
from torch import nn

import memprof
from memprof.units import format_size, parse_size
from tests.support import GIB, MIB, ROOT, made
from tests.support.findings import recorded
from tests.support.runs import profiled

THOROUGH = pytest.mark.thorough
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def large():
    return memprof.load(ROOT / "data" / "finetune-l4.memprof")


@pytest.fixture(scope="module")
def llama():
    return memprof.load(ROOT / "data" / "gpu-late-failure.memprof")


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def areas(ax):
    labelled = zip(*ax.get_legend_handles_labels(), strict=True)
    return {label: each for each, label in labelled if each not in ax.lines}


def capacity_lines(ax):
    """The height in bytes of each line at a card's capacity."""
    lines = (each for each in ax.lines if each.get_label().endswith("capacity"))
    return [round(each.get_ydata()[0] * unit_of(ax)) for each in lines]


def unit_of(ax):
    return parse_size("1" + re.search(r"\((\w+)\)$", ax.get_ylabel())[1])


def top_of(ax):
    """The height of the highest area, in data coordinates."""
    return max(each.get_paths()[0].vertices[:, 1].max() for each in areas(ax).values())


def peak_label(ax):
    return next(text for text in ax.texts if "peak" in text.get_text())


def test_the_chart_shows_the_peak_its_parts_steps_and_phases(sample):
    ax, peak = sample.plot(), sample.peak()
    sizes = {f"{name}  {format_size(size)}" for name, size in peak.by("category").items()}
    assert sizes | {"forward", "backward", "optimizer"} < set(legend_of(ax))
    assert "gradient" in legend_of(ax) and not any(" 0 B" in text for text in legend_of(ax))
    assert {"step 0", "step 3", f"peak {format_size(peak.bytes)}"} < {
        t.get_text() for t in ax.texts
    }
    assert ax.get_ylabel() == "Memory on cpu (MiB)"
    assert top_of(ax) == pytest.approx(peak.bytes / MIB)
    assert [text.get_text() for text in ax.legend().get_texts()] == list(sample.timeline())


@pytest.mark.parametrize("how", ["small first", "large first", "a line between", "shared later"])
def test_shared_axes_have_one_scale(sample, large, how):
    axes = Figure().subplots(1, 2, sharey=how != "shared later")
    runs = (large, sample) if how == "large first" else (sample, large)
    runs[0].plot(ax=axes[0])
    if how == "a line between":
        axes[0].axhline(100)
    runs[1].plot(ax=axes[1])
    if how == "shared later":
        axes[1].sharey(axes[0])
    axes = pickle.loads(pickle.dumps(axes[0].figure)).axes
    axes[0].figure.draw_without_rendering()
    assert unit_of(axes[0]) == unit_of(axes[1]) == (MIB if how == "a line between" else 1024 * MIB)
    for ax, run in zip(axes, runs, strict=True):
        assert top_of(ax) * unit_of(ax) == pytest.approx(run.peak().bytes)
        assert top_of(ax) < ax.get_ylim()[1] < 3 * large.peak().bytes / unit_of(ax)
        label = peak_label(ax)
        on_screen = label.xycoords.transform(label.xy)[1]
        assert on_screen == pytest.approx(ax.transData.transform((0, top_of(ax)))[1])


def test_shared_time_and_conflicting_options(sample):
    short, long = Figure().subplots(2, sharex=True, sharey=True)
    sample.window(step=1).plot(ax=short, unit="MB")
    sample.plot(ax=long)
    assert short.get_xlabel() == long.get_xlabel() == "Time (s)" and unit_of(long) == 10**6
    durations = sample.steps["duration_ns"] / 1e9
    assert short.lines[0].get_xdata()[-1] == pytest.approx(durations[1])
    assert short.get_xlim() == pytest.approx((0, durations.sum()))
    for options, message in ({"unit": "GiB"}, "same unit"), ({"x": "events"}, "same x"):
        with pytest.raises(memprof.MemprofError, match=message):
            sample.plot(ax=long, **options)


def test_the_users_limits_and_margins_stay(sample):
    figure = Figure(figsize=(3.3, 2.2))
    figure.subplots_adjust(left=0.05, bottom=0.02)
    ax = figure.subplots()
    ax.set(xlim=(1, 1.5), ylim=(0, 100))
    assert sample.plot(ax=ax) is ax
    assert (ax.get_xlim(), ax.get_ylim()) == ((1, 1.5), (0, 100))
    assert (ax.get_position().x0, ax.get_position().y0) == pytest.approx((0.05, 0.02))


@pytest.mark.parametrize(
    ("size", "grid", "layout", "font"),
    [
        ((3.3, 2.2), (1, 1), None, 10),
        ((3.3, 2.2), (1, 1), "constrained", 8),
        ((6.4, 4.8), (1, 2), None, 10),
        pytest.param((10, 4), (1, 2), "tight", 10, marks=THOROUGH),
        pytest.param((10, 7), (2, 2), None, 10, marks=THOROUGH),
        pytest.param((10, 5), (1, 1), "constrained", 22, marks=THOROUGH),
        pytest.param((14, 4), (1, 2), "constrained", 10, marks=THOROUGH),
    ],
)
def test_nothing_is_cut_off_or_covered(sample, llama, size, grid, layout, font):
    with matplotlib.rc_context({"font.size": font}):
        figure = Figure(figsize=size, layout=layout)
        axes = figure.subplots(*grid, squeeze=False).ravel()
        for at, ax in enumerate(axes):
            (sample, llama)[at % 2].plot(ax=ax, by=("category", "module")[at % 2], title="A title")
        figure.draw_without_rendering()
    assert sum(np.prod(ax.get_position().size) for ax in axes) > 0.4
    for ax in axes:
        texts = [ax.get_legend(), ax.title, ax.xaxis.label, ax.yaxis.label, *ax.texts]
        boxes = [each.get_window_extent() for each in texts if each.get_visible()]
        assert all(figure.bbox.padded(1).count_contains(box.corners()) == 4 for box in boxes)
        assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
        assert not any(box.overlaps(o.bbox) for box in boxes for o in axes if o is not ax)
        data_top = ax.transData.transform((0, top_of(ax)))[1]
        assert boxes[0].x0 > ax.bbox.x1 or boxes[0].y0 > data_top > ax.bbox.y0 + ax.bbox.height / 3


def test_a_resized_figure_is_fitted_again(sample):
    ax, direct = sample.plot(), sample.plot(figsize=(3.3, 2.2))
    ax.set_xlabel("mine")
    ax.figure.set_size_inches(3.3, 2.2)
    ax.figure.savefig(io.BytesIO(), format="pdf", bbox_inches="tight")
    assert np.prod(ax.get_position().size) > 0.5 and ax.get_xlabel() == "mine"
    assert (legend_of(ax), len(ax.texts)) == (legend_of(direct), len(direct.texts))
    assert ax.get_ylim() == pytest.approx(direct.get_ylim())


@pytest.mark.parametrize("sizes", [((10, 4.4), (3.3, 2.6)), ((3.3, 2.6), (10, 4.4))])
def test_resized_bars_are_fitted_again(sample, sizes):
    runs = {f"with_activation_checkpointing_{each}": sample for each in range(3)}
    (ax,), (direct,) = (memprof.plot(runs, kind="peak", figsize=each).axes for each in sizes)

    def look(ax):
        texts = *ax.get_xticklabels(), *ax.texts, *ax.get_legend().get_texts(), ax.yaxis.label
        return [(each.get_text(), each.get_rotation(), each.get_fontsize()) for each in texts]

    assert look(ax) != look(direct)
    ax.figure.set_size_inches(sizes[1])
    ax.figure.savefig(io.BytesIO(), format="svg")
    assert [each[:2] for each in look(ax)] == [each[:2] for each in look(direct)]
    assert ax.get_ylim() == pytest.approx(direct.get_ylim(), rel=0.02)
    ax.set_xticks(range(3), "abc")
    ax.figure.set_size_inches(sizes[0])
    ax.figure.draw_without_rendering()
    assert [each.get_text() for each in ax.get_xticklabels()] == ["a", "b", "c"]


def test_the_legend_makes_room_for_a_later_twin_axis(sample):
    ax = sample.plot()
    twin = ax.twinx()
    twin.set(ylim=(0, 50_000), ylabel="tokens")
    ax.figure.draw_without_rendering()
    legend = ax.get_legend().get_window_extent()
    assert twin.yaxis.get_tightbbox().x1 < legend.x0 < legend.x1 <= ax.figure.bbox.x1


def test_the_options(sample, tmp_path):
    ax = sample.plot(unit="gb", colors={"input": "red"}, legend=False, title="T", figsize=(5, 3))
    assert top_of(ax) == pytest.approx(sample.peak().bytes / 1e9) and ax.get_title() == "T"
    assert peak_label(ax).get_text() == "peak 0.152 GB" and ax.get_legend() is None
    assert to_hex(areas(ax)["input"].get_facecolor()) == "#ff0000"
    assert ax.figure.get_size_inches().tolist() == [5, 3]
    sample.save(tmp_path / "a.png", by="phase", colors=["lime"], figsize=(4, 2), dpi=50)
    pixels = imread(tmp_path / "a.png")
    assert pixels.shape[:2] == (100, 200) and (pixels == (0, 1, 0, 1)).all(axis=2).mean() > 0.1


@pytest.mark.parametrize(
    "options",
    [
        *({"unit": "Gb/s"}, {"x": "steps"}, {"legend": "there"}, {"title": 3}, {"ax": [1]}),
        *({"colors": each} for each in ("nosuch", [], {"input": "nosuch"})),
        *({"figsize": each} for each in (3, (3, 0), ("3", "2"))),
        {"figsize": (3, 2), "ax": Figure().subplots()},
    ],
)
def test_a_bad_option_leaves_no_figure(sample, options):
    with pytest.raises(memprof.MemprofError, match=f"{next(iter(options))}|colour"):
        sample.plot(**options)
    assert not plt.get_fignums()


def test_events_take_the_same_width_however_long_the_wait(tmp_path):
    events = [
        made.memory(t, size, 64) for t, size in ((1, 8), (2, -8), (10**9, 50), (10**9 + 1, -50))
    ]
    ax = made.load(tmp_path, made.chrome(events)).plot(x="events")
    x, y = ax.lines[0].get_data()
    assert set(np.diff(x)) == {1} and [each for each in y if each] == [8, 50]


def test_a_dark_style_is_followed_everywhere(sample):
    with plt.style.context("dark_background"):
        ax, shown = sample.plot(), sample.peak()._repr_html_()
    label = peak_label(ax)
    assert to_hex(label.get_color()) == "#ffffff"
    assert to_hex(label.get_bbox_patch().get_facecolor()) == "#000000"
    assert to_hex(areas(ax)["input"].get_facecolor()) != to_hex(ax.lines[0].get_color())
    pixels = imread(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', shown)[1])))
    assert pixels[0, 0].tolist() == [0, 0, 0, 1]


def test_modules_get_a_useful_depth(large, llama):
    layers = nn.Sequential(*(each for _ in range(20) for each in (nn.Linear(64, 64), nn.GELU())))
    deep = memprof.categorize(profiled(lambda: layers(torch.ones(99, 64)).sum().backward()), layers)
    assert {"Linear layers", "GELU layers"} <= set(areas(deep.plot(by="module")))
    for profile in large, llama:
        ax = memprof.plot([profile], "peak", by="module").axes[0]
        heights = {bars.get_label(): bars[0].get_height() for bars in ax.containers}
        assert len(heights) > 5 and heights.get("(others)", 0) < 0.1 * sum(heights.values())
    assert "transformer.h" in areas(large.plot(by="module", depth=2))
    assert not any("*" in name for name in areas(large.plot(by="module", fold=False)))


def test_numbered_modules_have_their_class_and_keep_the_users_colour():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU())
    profile = recorded(lambda: model(torch.ones(99, 64)).sum().backward())
    ax = profile.plot(by="module", colors={"0": "red"})
    assert to_hex(areas(ax)["0 (Linear)"].get_facecolor()[0]) == "#ff0000"
    for each in ax, profile.plot(by="step"):
        assert not any(re.match(r"\d+ +\d", text) for text in legend_of(each))


def test_an_unregistered_module_without_weights_counts_as_its_caller():
    class Block(nn.Linear):
        def forward(self, x):
            return self.functions["activation"](super().forward(x))

    model = nn.Sequential(Block(64, 64), Block(64, 64))
    for block in model:
        block.functions = {"activation": nn.GELU()}
    profile = recorded(lambda: model(torch.ones(99, 64)).sum().backward())
    assert profile.allocations.query("op == 'aten::gelu'")["module"].tolist() == ["0", "1"]


@THOROUGH
def test_a_llama_has_only_the_names_of_its_own_modules():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.ones(2, 8, dtype=torch.int64)
    gc.unfreeze()  # transformers made some modules when an earlier test imported it
    profile = recorded(lambda: model(ids, labels=ids).loss.backward())
    assert set(profile.allocations["module"].dropna()) <= set(dict(model.named_modules()))


def test_a_fraction_of_the_unit_has_three_digits_on_every_chart_of_the_axis(sample):
    _, axes = plt.subplots(1, 2, sharey=True, figsize=(12, 4))
    sample.plot(ax=axes[0], unit="GB")
    sample.plot(ax=axes[1])
    for ax in axes:
        _, value, unit = peak_label(ax).get_text().split()
        assert unit == "GB" and len(value.lstrip("0.")) == 3
        assert float(value) == pytest.approx(sample.peak().bytes / 1e9, rel=0.005)


@pytest.mark.parametrize("kind", ["timeline", "peak"])
def test_the_peaks_label_stays_inside_limits_that_the_user_set(kind, sample):
    (ax,) = memprof.plot([sample], kind, unit="MB", legend=False).axes
    ax.set_ylim(0, 1.01 * sample.peak().bytes / 1e6)
    ax.figure.draw_without_rendering()
    (label,) = (each for each in ax.texts if "MB" in each.get_text())
    assert ax.bbox.y1 - 50 < label.get_window_extent().y1 <= ax.bbox.y1


def test_code_without_a_model_is_drawn_by_line(alone):
    points = torch.ones(300, 200)
    with memprof.record() as recording:
        distances = points @ points.T
        distances.exp()
    profile = memprof.categorize(recording)
    drawn = list(areas(profile.plot()))
    assert sum("test_chart.py:" in name for name in drawn) == 2
    assert any(name.startswith("points") for name in drawn) and "(none)" not in drawn
    assert set(areas(profile.plot(by="category"))) <= set(memprof.Category)
    assert "mine" in areas(profile.relabel(lambda rows: rows["op"] == "aten::exp", "mine").plot())


def test_runs_are_compared_on_one_scale_in_the_same_colours(sample, large):
    runs = {"small": sample, r"$\large$": large}
    axes = memprof.plot(runs, by="source").axes
    assert axes[0].get_ylim() == axes[1].get_ylim() and axes[0].get_xlim() == axes[1].get_xlim()
    colours = [{n: to_hex(a.get_facecolor()) for n, a in areas(ax).items()} for ax in axes]
    assert len(set((colours[0] | colours[1]).values())) == len(
        {*colours[0].items(), *colours[1].items()}
    )
    (bars,) = memprof.plot(runs, kind="peak").axes
    assert [text.get_text() for text in bars.get_xticklabels()] == list(runs)
    for at, (ax, run) in enumerate(zip(axes, runs.values(), strict=True)):
        assert top_of(ax) * unit_of(ax) == pytest.approx(run.peak().bytes)
        sizes = {
            each.get_label(): each[at].get_height() * unit_of(bars) for each in bars.containers
        }
        assert {k: round(v) for k, v in sizes.items() if v} == run.peak().by("category").to_dict()
    bars.figure.draw_without_rendering()
    for wrong in {"profiles": {}}, {"profiles": runs, "kind": "pie"}, {"profiles": [3]}:
        with pytest.raises(memprof.MemprofError):
            memprof.plot(**wrong)


def test_bars_on_shared_axes_have_one_scale(sample, large):
    axes = Figure().subplots(1, 2, sharey=True)
    for ax, run in zip(axes, (sample, large), strict=True):
        memprof.plot([run], "peak", ax=ax)
    for ax, run in zip(axes, (sample, large), strict=True):
        top = max(bar.get_y() + bar.get_height() for bar in ax.patches)
        assert top * 1024 * MIB == pytest.approx(run.peak().bytes) and unit_of(ax) == 1024 * MIB
        assert top < ax.get_ylim()[1] < 100


L4_BYTES = 23_583_784_960


def test_every_chart_of_a_simulation_has_the_cards_capacity(sample, large):
    part = large.window(step=0, phase="forward")
    charts = [large.plot(), part.plot(unit="GB"), *memprof.plot([large, large], "peak").axes]
    _, shared = Figure().subplots(2, sharey=True)
    charts += [large.plot(ax=shared), memprof.plot({"a": sample, "b": large}).axes[1]]
    for ax in charts:
        assert capacity_lines(ax) == [L4_BYTES] and ax.get_ylim()[1] * unit_of(ax) > L4_BYTES
    assert "L4 capacity  22.0 GiB" in legend_of(charts[0])
    small = large.window(step=0, phase="optimizer").plot()
    assert capacity_lines(small) == [L4_BYTES] and small.get_ylim()[1] < 4
    assert "L4 capacity (off scale)  22.0 GiB" in legend_of(small)
    assert not capacity_lines(large.plot("cpu")) and not capacity_lines(sample.plot())


@pytest.mark.parametrize(
    ("allocated", "reserved", "fails", "entry"),
    [
        (3, 3, False, None),
        (9, 9, False, "GPU capacity  16.0 GiB"),
        (3, 15, False, "GPU capacity  16.0 GiB"),
        (1, 1, True, "GPU capacity (off scale)  16.0 GiB"),
    ],
)
def test_a_real_card_is_drawn_where_it_matters(tmp_path, allocated, reserved, fails, entry):
    totals = allocated * GIB, reserved * GIB
    events = [made.memory(1, allocated * GIB, 64, 0, *totals)]
    events += [made.memory(2, 99 * GIB, 0, 0, *totals, "[OutOfMemory]")] * fails
    cards = [{"id": 0, "name": "A card", "totalGlobalMem": 16 * GIB}]
    ax = made.load(tmp_path, made.chrome(events, deviceProperties=cards)).plot()
    assert [text for text in legend_of(ax) if "capacity" in text] == [entry] * bool(entry)
    assert (ax.get_ylim()[1] > 16) == (entry == "GPU capacity  16.0 GiB")


def test_a_snapshot_without_timestamps_gets_no_times(tmp_path):
    history = [made.entry("alloc", MIB, at << 30) for at in range(1, 9)]
    profile = made.load(tmp_path, made.snapshot(history))
    profile.save(tmp_path / "saved.memprof")
    for each in profile, memprof.load(tmp_path / "saved.memprof"):
        ax = each.plot()
        assert "no timestamps" in ax.get_xlabel() and not len(ax.get_xticks())
        assert each.steps["duration_ns"].isna().all()
        with pytest.raises(memprof.MemprofError, match="no real times"):
            each.window(time="3ns")


def test_pyplot_saves_the_chart_and_saving_leaves_it_no_figure(sample, tmp_path):
    sample.save(tmp_path / "a.png", dpi=20)
    assert not plt.get_fignums()
    ax = sample.plot()
    plt.savefig(tmp_path / "b.png", dpi=20)
    assert plt.gca() is ax and (imread(tmp_path / "b.png")[..., :3] < 0.9).any(axis=2).mean() > 0.2


@pytest.mark.parametrize(
    ("suffix", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")]
)
def test_pictures_are_saved_without_touching_settings(sample, tmp_path, suffix, magic):
    before = dict.copy(matplotlib.rcParams)
    sample.save(tmp_path / f"chart.{suffix}")
    assert (tmp_path / f"chart.{suffix}").read_bytes().startswith(magic)
    assert dict.copy(matplotlib.rcParams) == before


def test_an_unknown_suffix_lists_the_known_ones(sample, tmp_path):
    with pytest.raises(memprof.MemprofError, match=r"'\.docx'.*\.memprof, \.png"):
        sample.save(tmp_path / "chart.docx")
    assert not list(tmp_path.iterdir())


def test_names_are_not_mathematics(tmp_path):
    name = r"_cost $\nosuch$"
    events = [made.op(name, 1, 9, "user_annotation"), made.memory(2, 100, 64)]
    ax = made.load(tmp_path, made.chrome(events)).plot(by="scope", title=name)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(tmp_path / "chart.svg")
    assert f"{name}  100 B" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    ax.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(tmp_path / "chart.svg")
    texts = ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    assert [text.strip() for text in texts].count(name) == 2  # the title and the user's legend
