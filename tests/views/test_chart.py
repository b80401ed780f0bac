from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.figure import Figure

import memprof
from memprof.units import format_size
from tests.support import MIB, made


def test_the_chart_shows_the_peak_its_parts_steps_and_phases(sample):
    ax, peak = sample.plot(), sample.peak()
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert {f"{name}  {format_size(size)}" for name, size in peak.by("category").items()} < set(
        legend
    )
    assert {"forward", "backward", "optimizer"} < set(legend)
    assert {"step 0", "step 3", f"peak {format_size(peak.bytes)}"} < {
        t.get_text() for t in ax.texts
    }
    assert ax.get_ylabel() == "Memory on cpu (MiB)"
    areas = ax.collections[: sample.timeline().shape[1]]
    assert areas[-1].get_paths()[0].vertices[:, 1].max() == pytest.approx(peak.bytes / MIB)


def test_many_groups_merge_and_a_given_axes_is_used(sample):
    ax = Figure().subplots()
    assert sample.plot(by="module", ax=ax) is ax
    assert ax.get_legend().get_texts()[0].get_text().startswith("(others)")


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
    ax = made.load(tmp_path, made.chrome(events)).plot(by="scope")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(tmp_path / "chart.svg")
    assert f"{name}  100 B" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
