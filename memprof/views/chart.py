"""The stacked-area chart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from memprof.trace import Ints, Phase
from memprof.units import fitting_time_unit, fitting_unit, format_size
from memprof.views.document import printable, shortened
from memprof.views.figures import LITERAL_TEXT, new_figure
from memprof.views.palette import PHASE_COLOURS, colours
from memprof.views.verdict import NOT_TIME, qualified

if TYPE_CHECKING:
    from memprof.analyses.timeline import Stack

_HEADROOM = 1.2
_PHASE_STRIP = (0.965, 0.035)  # the bottom and height of the phase strip, as fractions of the axes
_STEP_LABEL_SHARE = 0.07  # of the width
_MAX_STEP_LABELS = 12
_LINE_COLOUR, _OOM_COLOUR = "#222222", "#C00000"


@dataclass(frozen=True)
class _Scale:
    origin: int
    time_unit: int
    size_unit: int

    def x(self, time: Any) -> Any:
        return (time - self.origin) / self.time_unit

    def y(self, size: Any) -> Any:
        return size / self.size_unit


def draw(
    stack: Stack,
    ax: Axes,
    reserved: tuple[Ints, Ints] | None = None,
    extent: tuple[int, int] | None = None,
) -> None:
    """Draws the chart on `ax`. `extent` fixes the axes' duration and size, so charts can share
    scales."""
    peak = int(stack.levels[:, stack.peak].sum())
    highest = max(peak, int(reserved[1].max()) if reserved else 0, 1)
    duration, highest = extent or (stack.end - int(stack.time[0]), highest)
    (time_name, time_unit), (size_name, size_unit) = (
        fitting_time_unit(duration),
        fitting_unit(highest),
    )
    scale = _Scale(int(stack.time[0]), time_unit, size_unit)

    entries = _areas(stack, ax, scale)
    if reserved:
        x, y = (
            scale.x(np.append(reserved[0], stack.end)),
            scale.y(np.append(reserved[1], reserved[1][-1])),
        )
        (line,) = ax.step(x, y, where="post", color=_LINE_COLOUR, linewidth=1, linestyle="--")
        entries.insert(0, (line, f"reserved, up to {format_size(int(reserved[1].max()))}"))
    entries += _gaps(stack, ax, scale)
    entries += _phases(stack, ax, scale)
    _steps(stack, ax, scale)
    _peak_and_failures(stack, ax, scale, peak, duration)

    for artist in (*ax.collections, *ax.lines):  # they are clipped, and measuring them is slow
        artist.set_in_layout(False)
    ax.set_xlim(0, duration / time_unit)
    ax.set_ylim(0, scale.y(highest) * _HEADROOM)
    ax.set_xlabel(f"Time ({time_name}){', gaps not to scale' if len(stack.gaps) else ''}")
    if stack.is_simulated:
        ax.set(xlabel=NOT_TIME, xticks=[])
    kind = qualified("memory", stack.is_predicted, stack.is_simulated).capitalize()
    ax.set_ylabel(f"{kind} on {printable(stack.device)} ({size_name})", **LITERAL_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    legend = ax.legend(
        [handle for handle, _ in entries],
        ["-"] * len(entries),  # matplotlib would hide a name that starts with an underscore
        title="At the peak",
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize=9,
        alignment="left",
        borderaxespad=0,
    )
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, **LITERAL_TEXT)


def comparison(stacks: dict[str, Stack]) -> Figure:
    """Returns a figure with a chart for each title, one above the other on the same scales."""
    duration = max(each.end - int(each.time[0]) for each in stacks.values())
    highest = max(int(each.levels[:, each.peak].sum()) for each in stacks.values())
    labels = list(dict.fromkeys(label for each in stacks.values() for label in each.labels))
    figure = new_figure(10, 3.8 * len(stacks))
    for ax, (title, stack) in zip(figure.subplots(len(stacks)), stacks.items(), strict=True):
        draw(stack.over(labels), ax, extent=(duration, max(highest, 1)))
        ax.set_title(printable(title), loc="left", fontweight="bold", pad=16, **LITERAL_TEXT)
    return figure


def _areas(stack: Stack, ax: Axes, scale: _Scale) -> list[tuple[Artist, str]]:
    x = scale.x(np.append(stack.time, stack.end))
    floor = np.zeros(len(x))
    entries: list[tuple[Artist, str]] = []
    for label, level, colour in zip(
        stack.labels, stack.levels, colours(stack.by, stack.labels), strict=True
    ):
        if level.any():
            top = floor + scale.y(np.append(level, level[-1]))
            area = ax.fill_between(x, floor, top, step="post", color=colour, linewidth=0)
            name = printable(shortened(label, 44))
            size = "at least " * (label in stack.partial) + format_size(int(level[stack.peak]))
            entries.insert(0, (area, f"{name}  {size}"))
            floor = top
    # The outline keeps a spike visible even if it is narrower than a pixel.
    ax.step(x, floor, where="post", color=_LINE_COLOUR, linewidth=0.35)
    return entries


def _gaps(stack: Stack, ax: Axes, scale: _Scale) -> list[tuple[Artist, str]]:
    gaps, x_transform = stack.gaps, ax.get_xaxis_transform()
    style: dict[str, Any] = {"facecolor": "white", "edgecolor": "#BBBBBB", "hatch": "////"}
    for start, end, steps in zip(
        scale.x(gaps.start), scale.x(gaps.end), gaps.steps.tolist(), strict=True
    ):
        ax.axvspan(start, end, linewidth=0, zorder=2.5, **style)
        if steps > 0:
            box = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
            text = ax.text((start + end) / 2, 0.5, f"{steps:,} step{'s' * (steps > 1)}", bbox=box)
            text.set(transform=x_transform, rotation=90, ha="center", va="center", fontsize=8)
    return [(Patch(**style), "not recorded")] if len(gaps) else []


def _phases(stack: Stack, ax: Axes, scale: _Scale) -> list[tuple[Artist, str]]:
    entries: list[tuple[Artist, str]] = []
    for phase in (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER):
        bars = [
            (scale.x(a), scale.x(b) - scale.x(a)) for name, a, b in stack.phases if name == phase
        ]
        if bars:
            colour = PHASE_COLOURS[phase]
            ax.broken_barh(
                bars, _PHASE_STRIP, color=colour, linewidth=0, transform=ax.get_xaxis_transform()
            )
            entries.append((Patch(color=colour), str(phase)))
    heading = [(Patch(alpha=0), ""), (Patch(alpha=0), "Phase (top strip)")]
    return [*heading, *entries] if entries else []


def _steps(stack: Stack, ax: Axes, scale: _Scale) -> None:
    steps, x_transform = stack.steps, ax.get_xaxis_transform()
    every = -(-len(steps) // _MAX_STEP_LABELS) or 1
    starts = scale.x(steps.start[::every])
    ax.vlines(
        starts[1:], 0, 1, transform=x_transform, color="#555555", linewidth=0.6, linestyle=":"
    )
    next_free_x, width = -np.inf, float(scale.x(stack.end)) * _STEP_LABEL_SHARE
    for number, x in zip(steps.name[::every].tolist(), starts.tolist(), strict=True):
        if x >= next_free_x:
            ax.text(x, 1.01, f"step {number}", transform=x_transform, fontsize=8, color="#555555")
            next_free_x = x + width


def _peak_and_failures(stack: Stack, ax: Axes, scale: _Scale, peak: int, duration: int) -> None:
    def side(time: int) -> tuple[str, int]:
        return ("right", -5) if time - scale.origin > duration * 0.7 else ("left", 5)

    time = int(stack.time[stack.peak])
    align, offset = side(time)
    point = scale.x(time), scale.y(peak)
    ax.plot(*point, marker="o", markersize=4, color=_LINE_COLOUR, clip_on=False)
    text = f"{qualified('peak', stack.is_predicted, stack.is_simulated)} {format_size(peak)}"
    if stack.run_peak > peak and format_size(stack.run_peak) != format_size(peak):
        text = f"recorded {text}; the run reached {format_size(stack.run_peak)}"
        align, offset = ("right", -5) if time - scale.origin > duration / 2 else ("left", 5)
    label = ax.annotate(text, point, (offset, 5), textcoords="offset points", ha=align)
    label.set(fontweight="bold", bbox={"facecolor": "white", "linewidth": 0, "pad": 0.5})
    if len(stack.failures):
        x_transform, time = ax.get_xaxis_transform(), int(stack.failures[-1])
        ax.vlines(
            scale.x(stack.failures), 0, 1, transform=x_transform, color=_OOM_COLOUR, clip_on=False
        )
        align, offset = side(time)
        style: dict[str, Any] = {
            "ha": align,
            "va": "top",
            "color": _OOM_COLOUR,
            "fontweight": "bold",
        }
        place = scale.x(time), _PHASE_STRIP[0]
        ax.annotate("out of memory", place, (offset, -2), x_transform, "offset points", **style)
