"""The stacked-area chart."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from memprof.units import fitting_time_unit, fitting_unit
from memprof.views.charts import legend, space, style
from memprof.views.charts.fit import Fit
from memprof.views.charts.legend import Entry
from memprof.views.charts.marks import Marks
from memprof.views.charts.options import Options, Unit
from memprof.views.charts.scale import EVENTS, Chart, X, Y, add_chart, charts_on, in_shared_unit
from memprof.views.charts.style import Theme
from memprof.views.document import printable, shortened
from memprof.views.verdict import capacity_name, order_of_events, qualified

if TYPE_CHECKING:
    from memprof.analyses.stack import Stack

VISIBLE_SHARE = 0.01  # of the peak; a thinner area cannot be seen
MAX_HEADROOM = 0.7  # of the axes
_PLAIN: dict[str, Any] = {"marker": "", "linestyle": "-"}  # a style's cycle may set either


def draw(stack: Stack, ax: Axes, options: Options) -> list[Entry]:
    """Draws the chart on `ax`, and returns the entries of its legend."""
    x_unit = EVENTS if stack.counts_events else Unit(*fitting_time_unit(stack.end))
    y_unit = options.unit or Unit(*fitting_unit(stack.top))
    chart = add_chart(ax, x_unit, y_unit, is_unit_chosen=options.unit is not None)
    options = in_shared_unit(chart, options)
    theme = Theme.of(ax, ax.figure)
    areas = _areas(chart, stack, theme, options)
    entries = [*_reserved(chart, stack, theme, options), *areas]
    entries[:0] = capacity_line(chart, stack, (0, stack.end), theme, options)
    x, y = chart.to_units.transform((stack.time[stack.peak], stack.peak_bytes))
    chart.data += ax.plot(x, y, "o", markersize=3.5, color=theme.text, zorder=3.1)
    if not stack.has_clock and not stack.counts_events:
        ax.tick_params(axis="x", bottom=False, labelbottom=False)
        if len(ax.get_shared_x_axes().get_siblings(ax)) == 1:
            ax.set_xticks([])
    if options.title is not None:
        ax.set_title(options.title, **style.title_style(options.title))
    return _TimelineFit(chart, stack, entries, options).draw()


class _TimelineFit(Fit):
    def __init__(self, chart: Chart, stack: Stack, entries: list[Entry], options: Options) -> None:
        super().__init__(chart, entries, options)
        self._stack = stack

    def draw(self, axes_to_label: Sequence[int] = (X, Y)) -> list[Entry]:
        chart, stack, options, ax = self._chart, self._stack, self._options, self._chart.ax
        space.widen_margins(ax)
        marks = Marks(chart, stack, Theme.of(ax, ax.figure))
        entries, layout = [*self._entries, *marks.gaps(), *marks.phase_entries()], None
        if options.legend and entries:
            layout = legend.choose_layout(ax, entries, legend_title(stack), options.legend)
        if layout is None or any(each.is_phase for each in layout.entries):
            marks.phases()  # but not if the legend has no room to explain them
        marks.steps()
        if layout is not None:
            self._legend = legend.draw(ax, layout, marks.top)
            marks.top += layout.height
            if layout.is_beside:
                chart.adjustments.append(partial(_avoid_right_axis, self._legend, ax, [0.0]))
        marks.failures()
        headroom = (marks.top + marks.peak(options)) / space.axes_size(ax)[1]
        chart.set_extent(stack.end, stack.top / (1 - min(headroom, MAX_HEADROOM)))
        for artist in (*chart.data, *chart.marks):  # they are inside, and measuring them is slow
            artist.set_in_layout(False)
        chart.axis_labels = _axis_labels(ax, stack)
        for axis in axes_to_label:
            (ax.xaxis, ax.yaxis)[axis].label.set_text(chart.axis_label(axis))
        return entries


def legend_title(stack: Stack) -> str:
    return "At the peak" + f", by {' and '.join(stack.by)}" * (stack.by != ("category",))


def _areas(chart: Chart, stack: Stack, theme: Theme, options: Options) -> list[Entry]:
    ax = chart.ax
    in_figure: dict[str, Any] = {}
    for other in charts_on(ax.figure.axes):
        in_figure |= other.colours.get(stack.by, {})
    colours = style.group_colours(stack.by, stack.labels, theme, options.colors, in_figure)
    chart.colours[stack.by] = colours

    x = np.append(stack.time, stack.end) / chart.units[X].size
    floor = np.zeros(len(x))
    entries: list[Entry] = []
    for label, level in zip(stack.labels, stack.levels, strict=True):
        if level.any():
            top = floor + np.append(level, level[-1]) / chart.units[Y].size
            area = ax.fill_between(x, floor, top, step="post", color=colours[label], linewidth=0)
            area.set_label(style.escaped(printable(shortened(label, 80))))
            chart.data.append(area)
            at_peak, is_partial = int(level[stack.peak]), label in stack.partial
            size = "at least " * is_partial + options.size_text(at_peak)
            is_visible = level.max() >= VISIBLE_SHARE * stack.peak_bytes
            entries.insert(0, Entry(area, label, size, not at_peak, is_visible))
            floor = top
    # The outline keeps a spike visible even if it is narrower than a pixel.
    chart.data += ax.step(x, floor, where="post", color=theme.faded(0.87), lw=0.35, **_PLAIN)
    return entries


def _reserved(chart: Chart, stack: Stack, theme: Theme, options: Options) -> list[Entry]:
    if stack.reserved is None:
        return []
    time, level = stack.reserved
    x = np.append(time, stack.end) / chart.units[X].size
    y = np.append(level, level[-1]) / chart.units[Y].size
    (line,) = chart.ax.step(x, y, where="post", color=theme.text, lw=1, label="reserved", **_PLAIN)
    line.set_linestyle("--")
    chart.data.append(line)
    return [Entry(line, f"reserved, up to {options.size_text(int(level.max()))}")]


def capacity_line(
    chart: Chart, stack: Stack, span: tuple[float, float], theme: Theme, options: Options
) -> list[Entry]:
    """Draws the card's capacity, if the stack has one, across `span` of the x axis."""
    if stack.capacity is None:
        return []
    name, size = capacity_name(stack.capacity), stack.capacity.bytes
    x, y = chart.to_units.transform([(each, size) for each in span]).T
    line = Line2D(x, y, color=theme.alarm, linewidth=1.3, linestyle="-.", marker="", zorder=2.55)
    line.set_label(style.escaped(printable(name)))
    chart.ax.add_artist(line)  # unlike `plot`, this leaves the limits of the axes as they are
    chart.data.append(line)
    name += "" if stack.shows_capacity else " (off scale)"
    return [Entry(line, name, options.size_text(size), is_visible=stack.shows_capacity)]


def _avoid_right_axis(drawn: Legend, ax: Axes, shift: list[float], renderer: Any) -> None:
    """Moves the legend past the ticks and label of a twin axis, which may be added at any time.

    `shift` holds the last distance, so that a legend that the user has moved stays in place.
    """
    twins = [
        each
        for each in ax.get_shared_x_axes().get_siblings(ax)
        if each.bbox.bounds == ax.bbox.bounds and each.yaxis.get_label_position() == "right"
    ]
    boxes = filter(None, (each.yaxis.get_tightbbox(renderer) for each in twins))
    points = max((box.x1 - ax.bbox.x1 for box in boxes), default=0) * 72 / ax.figure.dpi
    if abs(points - shift[0]) > 0.5:
        shift[0] = points
        legend.move_right(drawn, ax, points)


def _axis_labels(ax: Axes, stack: Stack) -> list[str]:
    gaps = ", gaps not to scale" * bool(len(stack.gaps))
    across = [f"Time ({{unit}}){gaps}"]
    if stack.counts_events:
        across = [f"Allocations and frees{gaps}", f"Events{gaps}"]
    elif stack.is_one_scan:
        across = ["One moment only"]
    elif not stack.has_clock:
        brief = "Order of events" + " (simulated)" * stack.is_simulated
        across = [order_of_events(stack.is_simulated), brief]
    kind = qualified("memory", stack.is_predicted, stack.is_simulated).capitalize()
    up = [f"{kind} on {style.escaped(printable(stack.device))} ({{unit}})", f"{kind} ({{unit}})"]
    width, height = space.axes_size(ax)
    return [
        longest_that_fits(across, width),
        longest_that_fits([*up, "Memory ({unit})"], height),
    ]


def longest_that_fits(labels: list[str], length: float) -> str:
    """Returns the first axis label that fits in `length` points, or else the last."""
    size = style.font_size("axes.labelsize")
    fitting = (s for s in labels if style.text_width(s.replace("{unit}", "MiB"), size) <= length)
    return next(fitting, labels[-1])
