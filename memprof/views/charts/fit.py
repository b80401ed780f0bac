"""The parts of a chart that are drawn again when its figure is resized."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from matplotlib import rc_context, rcParams
from matplotlib.legend import Legend

from memprof.views.charts.legend import Entry
from memprof.views.charts.options import Options
from memprof.views.charts.scale import Chart, X, Y

_SETTINGS = ("font.", "text.", "legend.", "hatch.", "axes.label", "xtick.label", "ytick.label")


class Fit(ABC):
    """Draws all that depends on the size of the axes: the marks, the legend and the axis labels."""

    def __init__(self, chart: Chart, entries: list[Entry], options: Options) -> None:
        self._chart, self._entries, self._options = chart, entries, options
        self._legend: Legend | None = None
        self._settings: Any = {k: rcParams[k] for k in rcParams if k.startswith(_SETTINGS)}
        chart.refit = self._draw_again

    @abstractmethod
    def draw(self, axes_to_label: Sequence[int] = (X, Y)) -> list[Entry]:
        """Returns the entries of the legend."""

    def _draw_again(self) -> None:
        """Draws it again in the original style. A legend or label of the user's own stays."""
        chart, ax = self._chart, self._chart.ax
        for artist in chart.marks:
            if artist.axes is not None:
                artist.remove()
        chart.marks, chart.adjustments = [], []
        if ax.get_legend() is not self._legend:
            self._options = replace(self._options, legend=False)
        labels = ax.get_xlabel(), ax.get_ylabel()
        with rc_context(self._settings):
            self.draw([axis for axis in (X, Y) if labels[axis] == chart.axis_label(axis)])
