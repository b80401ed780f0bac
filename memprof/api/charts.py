"""Joins the timelines that `analyses` computes to the charts that `views` draws.

matplotlib takes half a second to import, so each function imports the views when it is called.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from memprof.analyses.scans import has_clock
from memprof.analyses.stack import Stack, stacks
from memprof.errors import InputError
from memprof.inference import AllocationTable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from memprof.views.charts.options import Options

KINDS = ("timeline", "peak")


@dataclass(frozen=True, eq=False)
class ChartRequest:
    """The options of `MemoryProfile.plot`, as the user gave them."""

    by: str | Sequence[str] | None = None
    depth: int | None = None
    fold: bool | None = None
    reserved: bool = False
    unit: str | None = None
    colors: Any = None
    legend: bool | str = True
    title: str | None = None
    figsize: tuple[float, float] | None = None
    x: str | None = None

    def options(self) -> "Options":
        from memprof.views.charts.options import Options

        return Options.of(self.unit, self.colors, self.legend, self.title, self.figsize)

    def stacks(self, tables: Sequence[AllocationTable], device: object) -> list[Stack]:
        if self.x not in (None, "time", "events"):
            raise InputError(f"x is 'time' or 'events', not {self.x!r:.80}.")
        # A run without real times can share only an axis of events with other runs.
        is_mixed = len(tables) > 1 and not all(map(has_clock, tables))
        counts_events = self.x == "events" or (self.x is None and is_mixed)
        return stacks(tables, device, self.by, self.depth, self.fold, self.reserved, counts_events)


def plot_timeline(
    table: AllocationTable,
    device: object,
    request: ChartRequest,
    ax: "Axes | None" = None,
    *,
    is_for_file: bool = False,
) -> "Axes":
    from memprof.views import figures
    from memprof.views.charts import timeline

    options, (stack,) = request.options(), request.stacks([table], device)
    if is_for_file:
        ax = figures.new_figure(options.figsize).subplots()
    else:
        ax = axes_or_new(ax, options.figsize or figures.DEFAULT_SIZE, options.figsize is not None)
    timeline.draw(stack, ax, options)
    return ax


def plot_comparison(
    tables: Mapping[str, AllocationTable],
    kind: str,
    device: object,
    request: ChartRequest,
    ax: "Axes | None" = None,
    *,
    is_for_file: bool = False,
) -> "Figure":
    from memprof.views import figures
    from memprof.views.charts import comparison

    if kind not in KINDS:
        raise InputError(f"kind is 'timeline' or 'peak', not {kind!r:.80}.")
    if ax is not None and kind != "peak":
        raise InputError(
            "ax is for kind='peak'. For timelines on your own axes, make them with sharey=True "
            "and call plot(ax=...) on each profile."
        )
    options = request.options()
    named = dict(zip(tables, request.stacks(list(tables.values()), device), strict=True))
    size = options.figsize or comparison.default_size(kind, len(named))
    if ax is not None:
        ax = axes_or_new(ax, size, options.figsize is not None)
        comparison.draw_peaks(named, ax, options)
        return ax.figure.figure
    figure = (figures.new_figure if is_for_file else figures.user_figure)(size)
    if kind == "peak":
        comparison.draw_peaks(named, figure.subplots(), options)
    else:
        comparison.draw_timelines(named, figure, options)
    return figure


def axes_or_new(
    ax: "Axes | None", size: tuple[float, float], is_size_chosen: bool = False
) -> "Axes":
    from matplotlib.axes import Axes

    from memprof.views import figures

    if ax is None:
        return figures.user_figure(size).subplots()
    if not isinstance(ax, Axes):
        raise InputError(f"ax is one matplotlib Axes, such as axes[0], not {type(ax).__name__}.")
    if is_size_chosen:
        raise InputError("figsize is for a new figure. Leave out either figsize or ax.")
    return ax


def default_png(table: AllocationTable, device: object, by: str | None = None) -> str:
    """Returns the timeline for a notebook, as a PNG in base64."""
    from memprof.views import figures

    ax = plot_timeline(table, device, ChartRequest(by), is_for_file=True)
    return figures.as_png(ax.figure.figure)
