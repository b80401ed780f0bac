"""Several runs on one scale, as timelines or as stacked bars of their peaks."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from memprof.units import fitting_unit
from memprof.views.charts import legend, space, style, timeline
from memprof.views.charts.fit import Fit
from memprof.views.charts.legend import Entry
from memprof.views.charts.marks import keep_below_top, peak_text
from memprof.views.charts.options import Options, Unit
from memprof.views.charts.scale import EVENTS, Chart, X, Y, add_chart, in_shared_unit
from memprof.views.charts.style import LITERAL_TEXT, MIN_FONT_SIZE, Theme
from memprof.views.document import printable, shortened

if TYPE_CHECKING:
    from memprof.analyses.stack import Stack

_BAR_WIDTH = 0.65


def default_size(kind: str, count: int) -> tuple[float, float]:
    """Returns the size in inches of a figure for `count` runs."""
    return (min(4.5 + 1.1 * count, 16), 4.4) if kind == "peak" else (10, 0.6 + 3.2 * count)


def draw_timelines(stacks: Mapping[str, Stack], figure: Figure, options: Options) -> None:
    """Draws a timeline for each name, one above the other on shared axes."""
    axes = figure.subplots(len(stacks), sharex=True, sharey=True, squeeze=False)[:, 0]
    # In a small figure, a legend for each chart would leave no room for the charts.
    width, height = space.axes_size(axes[0])
    size = style.font_size()
    shares_legend = options.legend is True and (width < 50 * size or height < 16 * size)
    own = replace(options, title=None, legend=False if shares_legend else options.legend)
    entries: dict[str, Entry] = {}
    for ax, (name, stack) in zip(axes, stacks.items(), strict=True):
        for each in timeline.draw(stack, ax, own):
            key = each.name.partition(", up to ")[0]
            if key not in entries or each.is_visible:
                entries[key] = replace(each, name=key, size="", is_zero=False)
        ax.set_title(_name(name, 80), loc="left", fontweight="bold", size=size, **LITERAL_TEXT)
        ax.xaxis.label.set_visible(ax is axes[-1])
    if shares_legend and entries:
        width, height = 72 * figure.get_size_inches()
        listed = sorted(entries.values(), key=lambda each: each.is_phase)
        legend.draw_below(figure, legend.in_rows(listed, None, width - 8, height * 0.6))
    if options.title is not None:
        figure.suptitle(options.title, **style.title_style(options.title))


def draw_peaks(stacks: Mapping[str, Stack], ax: Axes, options: Options) -> None:
    """Draws a stacked bar for each name. The stacks must have the same labels."""
    runs, theme = list(stacks.values()), Theme.of(ax, ax.figure)
    highest = max(each.top for each in runs)
    unit = options.unit or Unit(*fitting_unit(highest))
    chart = add_chart(ax, EVENTS, unit, is_unit_chosen=options.unit is not None)  # x has no unit
    options = in_shared_unit(chart, options)
    entries = _bars(runs, chart, theme, options)
    entries[:0] = _capacities(runs, chart, theme, options)
    ax.xaxis.grid(False)
    _BarFit(chart, stacks, entries, options).draw()
    if options.title is not None:
        ax.set_title(options.title, **style.title_style(options.title))


class _BarFit(Fit):
    def __init__(
        self, chart: Chart, stacks: Mapping[str, Stack], entries: list[Entry], options: Options
    ) -> None:
        super().__init__(chart, entries, options)
        self._names, self._runs = list(stacks), list(stacks.values())
        self._tick_labels: list[tuple[object, ...]] | None = None  # as last drawn

    def draw(self, axes_to_label: Sequence[int] = (X, Y)) -> list[Entry]:
        chart, runs, options, ax = self._chart, self._runs, self._options, self._chart.ax
        space.widen_margins(ax)
        width, height = space.axes_size(ax)
        taken = 0.0
        if options.legend and self._entries:
            title = None if runs[0].by == ("category",) else f"By {' and '.join(runs[0].by)}"
            layout = legend.choose_layout(ax, self._entries, title, options.legend)
            self._legend, taken = legend.draw(ax, layout), layout.height
            width -= self._legend.get_window_extent().width * 72 / ax.figure.dpi * layout.is_beside
        taken += _totals(runs, chart, Theme.of(ax, ax.figure), options, width / len(runs))
        if self._tick_labels in (None, _tick_labels(ax)):  # else they are the user's own
            height -= _name_bars(self._names, ax, width / len(runs))
            self._tick_labels = _tick_labels(ax)

        headroom = min(taken / max(height, 1), timeline.MAX_HEADROOM)
        highest = max(each.top for each in runs)
        chart.set_extent(len(runs) - 0.45, highest / (1 - headroom), start=-0.55)
        devices = {each.device for each in runs}
        where = f" on {style.escaped(printable(runs[0].device))}" * (len(devices) == 1)
        labels = [f"{text} ({{unit}})" for text in (f"Peak memory{where}", "Peak memory", "Peak")]
        chart.axis_labels[Y] = timeline.longest_that_fits(labels, height)
        if Y in axes_to_label:
            ax.yaxis.label.set_text(chart.axis_label(Y))
        return self._entries


def _tick_labels(ax: Axes) -> list[tuple[object, ...]]:
    return [(t.get_text(), t.get_rotation(), t.get_fontsize()) for t in ax.get_xticklabels()]


def _bars(runs: Sequence[Stack], chart: Chart, theme: Theme, options: Options) -> list[Entry]:
    ax, unit, labels, places = chart.ax, chart.units[Y], runs[0].labels, np.arange(len(runs))
    colours = style.group_colours(runs[0].by, labels, theme, options.colors)
    sizes = np.column_stack([each.levels[:, each.peak] for each in runs]) / unit.size
    floors = np.cumsum(sizes, axis=0) - sizes
    entries: list[Entry] = []
    for label, size, floor in zip(labels, sizes, floors, strict=True):
        if size.any():
            look = {"color": colours[label], "linewidth": 0}
            bars = ax.bar(places, size, _BAR_WIDTH, floor, **look)
            for bar in bars:
                bar.sticky_edges.y.clear()
            chart.data += bars
            bars.set_label(style.escaped(printable(shortened(label, 80))))
            is_visible = size.max() >= timeline.VISIBLE_SHARE * sizes.sum(axis=0).max()
            entries.insert(0, Entry(Patch(**look), label, is_visible=is_visible))
    if reserved := [each.reserved[1].max() / unit.size for each in runs if each.reserved]:
        left, right = places - _BAR_WIDTH / 2, places + _BAR_WIDTH / 2
        lines = ax.hlines(reserved, left, right, color=theme.text, ls="--", lw=1, label="reserved")
        chart.data.append(lines)
        entries.insert(0, Entry(lines, "reserved"))
    return entries


def _capacities(runs: Sequence[Stack], chart: Chart, theme: Theme, options: Options) -> list[Entry]:
    """Draws one line across each series of bars that have the same card."""
    entries: dict[str, Entry] = {}
    for _, series in groupby(enumerate(runs), lambda each: each[1].capacity):
        places, stacks = zip(*series, strict=True)
        span = places[0] - 0.5, places[-1] + 0.5
        for each in timeline.capacity_line(chart, stacks[0], span, theme, options):
            entries.setdefault(each.text(), each)
    return list(entries.values())


def _totals(
    runs: Sequence[Stack], chart: Chart, theme: Theme, options: Options, room: float
) -> float:
    """Writes each peak above its bar, and returns the points that the tallest label needs."""
    ax, in_bytes = chart.ax, chart.to_units + chart.ax.transData
    texts = [peak_text(each, options, "") + ", out of memory" * each.has_failed for each in runs]
    size = min(style.font_size(), max(MIN_FONT_SIZE + 1, space.axes_size(ax)[1] / 17))
    widest = max(style.text_width(options.size_text(each.peak_bytes), 1) for each in runs)
    size = min(size, max(MIN_FONT_SIZE, room / widest))
    if is_upright := widest * size > room:
        height = max(style.text_width(text, size) for text in texts)
    else:
        texts = [_wrapped(text, size, room) for text in texts]
        height = 1.25 * size * max(text.count("\n") + 1 for text in texts)
    look: dict[str, Any] = {"ha": "center", "va": "bottom", "rotation": 90 * is_upright}
    for at, (run, text) in enumerate(zip(runs, texts, strict=True)):
        colour = theme.alarm if run.has_failed else theme.text
        label = ax.annotate(
            text, (at, run.highest), (0, 2), in_bytes, "offset points", annotation_clip=True
        )
        chart.marks.append(label)
        own_height = height if is_upright else 1.25 * size * (text.count("\n") + 1)
        chart.adjustments.append(partial(keep_below_top, label, 2, own_height))
        label.set(fontsize=size, color=colour, in_layout=False, **look, **LITERAL_TEXT)
        if run.capacity:  # its line may pass behind the label
            label.set_bbox(theme.text_box)
    return height + 6


def _name_bars(names: Sequence[str], ax: Axes, room: float) -> float:
    """Labels the bars, and returns the points that this takes beyond one line."""
    largest = style.font_size("xtick.labelsize")
    texts = [_name(name, 60) for name in names]
    for size in largest, 0.85 * largest, 0.7 * largest:
        wrapped = [_wrapped(text, size, room) for text in texts]
        breaks = max(text.count("\n") for text in wrapped)
        if breaks < 3 and all(style.text_width(text, size) <= room for text in wrapped):
            level: dict[str, Any] = {"rotation": 0, "ha": "center", "rotation_mode": "default"}
            ax.set_xticks(range(len(names)), wrapped, fontsize=size, **level, **LITERAL_TEXT)
            return 1.2 * size * max(breaks - 1, 0)
    texts = [shortened(text, 30) for text in texts]
    tilt: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(names)), texts, fontsize=size, **tilt, **LITERAL_TEXT)
    return 0.65 * max(style.text_width(text, size) for text in texts) - 2 * size


def _name(name: str, width: int) -> str:
    return printable(shortened(name, width))


def _wrapped(text: str, size: float, room: float) -> str:
    """Breaks a text into lines of about `room` points, but never between a number and its unit."""
    width = max(int(len(text) * room / max(style.text_width(text, size), 1)), 1)
    joined = re.sub(r"(?<=\d) (?=\w*B\b)", "\N{NO-BREAK SPACE}", text)
    return textwrap.fill(joined, width, break_long_words=False).replace("\N{NO-BREAK SPACE}", " ")
