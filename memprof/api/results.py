"""The analyses' results as users get them: they print well, in a terminal and in a notebook."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from memprof.analyses import explain, fragmentation, oom, peak
from memprof.analyses.evidence import require_flow
from memprof.analyses.groups import BY_CATEGORY
from memprof.analyses.modules import module_classes
from memprof.analyses.path import Step
from memprof.analyses.timeline import stack
from memprof.errors import EvidenceError
from memprof.inference import AllocationTable
from memprof.views.allocator import fragmentation_parts, out_of_memory
from memprof.views.document import Part, as_html, as_text
from memprof.views.explanation import NO_PATH, explanation_parts, path_parts
from memprof.views.peak import peak_parts
from memprof.views.phrases import note_parts
from memprof.views.suggestions import suggestion_parts

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def chart_tag(table: AllocationTable, device: object) -> str:
    from memprof.views import chart, figures

    figure = figures.new_figure()
    chart.draw(stack(table, device, BY_CATEGORY), figure.subplots())
    return figures.as_image_tag(figure)


def axes_or_new(ax: "Axes | None", height: float = 4.4, width: float = 10) -> "Axes":
    from memprof.views import figures

    if ax is not None:
        return ax
    figure = figures.new_figure(width, height)
    figures.show_in_notebook(figure)
    return figure.subplots()


class _Shown:
    @classmethod
    def _of(cls, result: Any) -> Self:
        return cls(**{each.name: getattr(result, each.name) for each in fields(result)})

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())


class Peak(_Shown, peak.Peak):
    """The moment of greatest memory on one device."""

    def _parts(self) -> list[Part]:
        classes = module_classes(self._table)
        return [*peak_parts(self, classes), *note_parts(self._table.notes)]

    def _repr_html_(self) -> str:
        return chart_tag(self._table, self.device) + super()._repr_html_()


class OutOfMemory(_Shown, oom.OutOfMemory):
    """The last request that failed, and why."""

    def _parts(self) -> list[Part]:
        return [*out_of_memory(self), *note_parts(self._table.notes)]

    def _repr_html_(self) -> str:
        return chart_tag(self._table, self.device) + super()._repr_html_()


class Path(_Shown, tuple[Step, ...]):
    """The chain in the data-flow graph that justifies a category."""

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the chain from top to bottom, with its tensors coloured by category."""
        from memprof.views import flow_chart

        if not self:
            raise EvidenceError(NO_PATH)
        ax = axes_or_new(ax, height=0.3 + 0.62 * min(len(self), flow_chart.MOST_STEPS), width=7)
        flow_chart.draw_path(self, ax)
        return ax

    def _parts(self) -> list[Part]:
        return path_parts(self)


class Explanation(_Shown, explain.Explanation):
    """What made one allocation, and what kept it alive."""

    path: Path

    @classmethod
    def _of(cls, result: Any) -> Self:
        return super()._of(replace(result, path=Path(result.path)))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the data-flow graph around the allocation, coloured by category."""
        from memprof.views import flow_chart

        require_flow(self._table, "Drawing the graph")
        ax = axes_or_new(ax, height=3.4)
        flow_chart.draw(*explain.neighbourhood(self), ax)
        if self._table.is_simulated:
            ax.set_title("Simulated", loc="left", fontsize=9)
        return ax

    def _parts(self) -> list[Part]:
        return explanation_parts(self)


class Fragmentation(_Shown, fragmentation.Fragmentation):
    """Reserved against allocated memory."""

    def _parts(self) -> list[Part]:
        return fragmentation_parts(self)


class Suggestions(pd.DataFrame):
    """It shows whole code and readable sizes, while it has the columns that it came with."""

    @classmethod
    def of(cls, dataframe: pd.DataFrame) -> Self:
        shown = cls(dataframe)
        shown.attrs = {
            **dataframe.attrs,
            "columns": list(dataframe.columns),
            "rows": len(dataframe),
        }
        return shown

    @property
    def _constructor(self) -> type[Self]:
        return type(self)

    def _is_whole(self) -> bool:
        has_columns = list(self.columns) == self.attrs.get("columns")
        was_emptied = self.empty and self.attrs.get("rows")
        return has_columns and self["peak_bytes"].dtype == "int64" and not was_emptied

    def __repr__(self) -> str:
        return as_text(suggestion_parts(self)) if self._is_whole() else super().__repr__()

    def _repr_html_(self) -> str | None:
        if self._is_whole():
            return as_html(suggestion_parts(self))
        return super()._repr_html_()  # type: ignore[misc,no-any-return]
