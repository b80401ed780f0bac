"""The report, in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest

from memprof.saving import page as gathering
from tests.support import made

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("Chromium is not on PATH; set CHROMIUM")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, profile, folder):
    """The page. It must log nothing, and ask for nothing but itself."""
    path, noise = folder / "report.html", []
    profile.save(path)
    page = browser.new_page(viewport={"width": 1300, "height": 900})
    for event in ("console", "pageerror", "dialog", "request"):
        page.on(event, lambda what: noise.append(getattr(what, "url", what)))
    page.goto(path.as_uri())
    yield page
    assert noise == [path.as_uri()]


def click_at(page, share):
    box = page.locator(".u-over").bounding_box()
    page.mouse.click(box["x"] + box["width"] * share, box["y"] + 200)


def test_clicking_the_peak_lists_its_bytes(browser, sample, tmp_path):
    peak, time = sample.peak(), sample.timeline().index
    with opened(browser, sample, tmp_path) as page:
        click_at(page, 0.02)
        assert f"{peak.bytes:,}" not in page.inner_text("#moment")
        click_at(page, (peak.time_ns - time[0]) / (time[-1] - time[0]))
        assert f"({peak.bytes:,} bytes) in {len(peak.allocations)} allocations" in page.inner_text(
            "#moment"
        )
        assert "layers" in page.inner_text("#tree") and "Checkpoint layers.*" in page.inner_text(
            "#findings"
        )
        page.click("#allocations th:has-text('size')")
        assert page.inner_text("#allocations tbody td") == "4 B"
        page.select_option("#by", "module")
        assert "layers.*.mlp.up" in page.inner_text("#legend")
        page.select_option("#by", "holder")
        assert "logits in main" in page.inner_text("#legend")
    assert (tmp_path / "report.html").stat().st_size < 2_000_000


def test_dragging_zooms_without_picking(browser, sample, tmp_path):
    with opened(browser, sample, tmp_path) as page:
        box, span = (
            page.locator(".u-over").bounding_box(),
            "chart.plot.scales.x.max - chart.plot.scales.x.min",
        )
        whole = page.evaluate(span)
        page.mouse.move(box["x"] + 100, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 200, box["y"] + 100, steps=4)
        page.mouse.up()
        assert page.evaluate(span) < whole / 4 and "the peak" in page.inner_text("#moment")


def test_devices_verdicts_and_names_as_text(browser, tmp_path):
    name = "</script><img src=x onerror=alert(1)>"
    events = [
        made.op(f"nn.Module: {name}", 1, 9, "python_function"),
        made.memory(2, 100, 64),
        made.memory(3, 900, 64, 0, 900, 900),
        made.memory(4, 1 << 60, 0, 0, 900, 900, "[OutOfMemory]"),
    ]
    with opened(browser, made.load(tmp_path, made.chrome(events)), tmp_path) as page:
        assert "(900 bytes)" in page.inner_text("#moment") and "Out of memory" in page.inner_text(
            "#findings"
        )
        page.select_option("#device", "cpu")
        assert "(100 bytes)" in page.inner_text("#moment") and name in page.inner_text(
            "#allocations"
        )


def test_a_merged_page_keeps_the_exact_peak_and_says_so(browser, sample, tmp_path, monkeypatch):
    monkeypatch.setattr(gathering, "_MOST_ROWS", 300)
    monkeypatch.setattr(gathering, "_MOST_KINDS", 20)
    with opened(browser, sample, tmp_path) as page:
        assert f"({sample.peak().bytes:,} bytes)" in page.inner_text("#moment")
        assert f"merges {len(sample.allocations):,} allocations" in page.inner_text("#findings")
