"""The result classes that users get. They wrap the analyses' results in text, HTML and plots."""

from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from memprof.analyses import explain, fragmentation, oom, peak
from memprof.analyses.evidence import require_flow
from memprof.analyses.notes import device_notes
from memprof.analyses.path import Step
from memprof.analyses.peak_contents import contents_of
from memprof.api.charts import axes_or_new, default_png
from memprof.errors import EvidenceError
from memprof.trace.model import Simulation
from memprof.views import json_data
from memprof.views.allocator import fragmentation_parts, out_of_memory_parts
from memprof.views.common import important_notes, minor_notes, note_parts, ranked_notes
from memprof.views.dataframes import ReadableFrame, ReadableSeries
from memprof.views.document import Part, as_html, as_text
from memprof.views.explanation import NO_PATH, explanation_parts, path_parts
from memprof.views.notebook import image_tag
from memprof.views.peak import peak_parts
from memprof.views.suggestions import suggestion_parts
from memprof.views.verdict import verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class _Displayable:
    """Gives a result a text and an HTML representation, both built from `_parts`."""

    @classmethod
    def _of(cls, result: Any) -> Self:
        return cls(**{each.name: getattr(result, each.name) for each in fields(result)})

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())


class Peak(_Displayable, peak.Peak):
    """The first moment at which the most memory was in use on one device.

    Attributes:
        bytes: The memory in use.
        time_ns: The moment, on the clock of `MemoryProfile.timeline`.
        phase: "forward", "backward", "optimizer" or "other", or None if unknown.
        step: The number of the step, or None if the run has no steps.
        device: A name such as "cuda:0".
        allocations: The rows of `MemoryProfile.allocations` that were alive, largest first.
        is_predicted: Whether the profile came from `what_if`.
        is_simulated: Whether the profile came from `memprof simulate`.
        part: For a profile from `window`, a description of the window. Otherwise None.
        partial_categories: The categories whose sizes are lower bounds, because some of their
            memory may be counted as untraced.
    """

    @property
    def allocations(self) -> pd.DataFrame:
        """The allocations alive at the peak, largest first."""
        return ReadableFrame._of(super().allocations)

    def by(self, *columns: str, depth: int | None = None, fold: bool = False) -> "pd.Series[int]":
        """Breaks the peak down by group.

        Args:
            *columns: The columns of `allocations` to group by. By default "category".
            depth: When grouping by module, keep only this many parts of each dotted name.
            fold: When grouping by module, merge repeated layers, as in `layers.*.mlp`.

        Returns:
            A Series of bytes, indexed by group, largest first. It adds up to `bytes`.

        Raises:
            InputError: If a column or `depth` is invalid.

        Example:
            >>> profile.peak().by("category", "module", fold=True)
        """
        return ReadableSeries._of(super().by(*columns, depth=depth, fold=fold))

    def _parts(self) -> list[Part]:
        lead, *tables = peak_parts(self, contents_of(self))
        notes = device_notes(self._table, self.device, self.bytes)
        return [lead, *important_notes(notes), *tables, *minor_notes(notes)]

    def _repr_html_(self) -> str:
        return image_tag(default_png(self._table, self.device)) + super()._repr_html_()


class OutOfMemory(_Displayable, oom.OutOfMemory):
    """The last allocation that failed, and why. A value is None where the trace does not give it.

    Attributes:
        requested_bytes: The size of the request.
        cause: "too_large" if the request alone exceeds the device, "full" if live tensors leave
            no room, "fragmented" if the free memory is cached in unusable pieces, "outside" if
            memory outside PyTorch's allocator took the room, or "unknown".
        verdict: The cause in words, with the numbers behind it.
        device: A name such as "cuda:0".
        time_ns: When the request failed.
        phase: "forward", "backward", "optimizer" or "other".
        op: The operator that made the request.
        module: The module that the operator ran in.
        source: The `file:line` of the request.
        allocated_bytes: The memory in use at that moment.
        reserved_bytes: The memory that the caching allocator had reserved.
        free_bytes: The free memory of the device, according to the driver.
        capacity_bytes: The size of the device.
        alive: A Series of the bytes in use, by category.
        count: The number of requests that failed.
        partial_categories: The categories in `alive` whose sizes are lower bounds, because some
            of their memory may be counted as untraced.
    """

    @classmethod
    def _of(cls, result: Any) -> Self:
        return super()._of(replace(result, alive=ReadableSeries._of(result.alive)))

    def _parts(self) -> list[Part]:
        simulated = note_parts(["This comes from a simulation."] * self._table.is_simulated)
        notes = ranked_notes(device_notes(self._table, self.device))
        return [*out_of_memory_parts(self), *simulated, *notes]

    def _repr_html_(self) -> str:
        return image_tag(default_png(self._table, self.device)) + super()._repr_html_()


@dataclass(frozen=True, repr=False)
class Verdict(_Displayable):
    """Whether a simulated run fits its GPU. Print it for the same in words.

    Attributes:
        gpu: The name of the card.
        ranks: The number of processes in the job, of which the first was simulated.
        fits: Whether all that ran fits. See `not_reached` for what did not run.
        needed_bytes: The memory that the run takes on the card: `reserved_bytes` and
            `context_bytes`.
        allocated_bytes: The peak of the whole run, as `torch.cuda.max_memory_allocated` counts it.
        reserved_bytes: The peak with the allocator's cache.
        context_bytes: What is assumed for CUDA's context, and for NCCL.
        room_bytes: The card's size minus `needed_bytes`, which is negative for a lack.
        offloaded_bytes: The weights that `device_map="auto"` would put on the host.
        covered: What the verdict covers, in words.
        not_reached: A list of the parts of the job that it does not cover.
        failing_step: The step that runs out of memory. None if there is none, or if memory runs
            out before the first.
        changed_files: How many files the script would have changed, or None if it was not
            isolated.
    """

    gpu: str
    ranks: int
    fits: bool
    needed_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    context_bytes: int
    room_bytes: int
    offloaded_bytes: int
    covered: str
    not_reached: list[str]
    failing_step: int | None
    changed_files: int | None
    _simulation: Simulation = field(compare=False)

    @classmethod
    def _of(cls, result: Simulation) -> Self:
        return cls(**json_data.verdict(result), _simulation=result)

    def _parts(self) -> list[Part]:
        return verdict(self._simulation)


class Path(_Displayable, tuple[Step, ...]):
    """The chain in the data-flow graph that justifies a category, as a tuple of steps.

    It is empty if the trace has no data flow, and for estimated or recomputed allocations. Each
    step is a tensor, an operator or a backward node, with these fields:

    - `link`: How the previous step leads to this one, in words. None for the first.
    - `name`: Its name, or for an unnamed tensor "#" and the allocation id.
    - `key`, `version`, `category`: For a tensor. The category ignores `relabel`.
    - `module`, `source`: For an operator or a backward node.
    """

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the chain from top to bottom, with its tensors coloured by category.

        Args:
            ax: The matplotlib axes to draw on. By default a new figure.

        Returns:
            The axes.

        Raises:
            EvidenceError: If the path is empty.
        """
        from memprof.views import flow_chart

        if not self:
            raise EvidenceError(NO_PATH)
        ax = axes_or_new(ax, (7, 0.3 + 0.62 * min(len(self), flow_chart.MAX_STEPS)))
        flow_chart.draw_path(self, ax)
        return ax

    def _parts(self) -> list[Part]:
        return path_parts(self)


class Explanation(_Displayable, explain.Explanation):
    """What made one allocation, why it has its category, and what kept it alive.

    A value is None where it does not apply, or the trace does not record it.

    Attributes:
        allocation_id: Its index in `MemoryProfile.allocations`.
        bytes: Its size.
        device: A name such as "cuda:0".
        shape: The shape of the tensor as it was first seen.
        dtype: The element type, such as "float32".
        category: Its `Category`, or your own label.
        reason: The rule that assigned the category.
        path: The `Path` through the data-flow graph that justifies the category.
        op: The top-level operator that allocated it.
        module: The module that it belongs to.
        source: The innermost `file:line` outside torch.
        caller: The innermost `file:line` outside installed packages.
        stack: The call stack, outermost first, as a tuple of "file:line in function".
        start_ns: When it was allocated, or None if that was outside the recording.
        made_in_gap: Whether it was allocated between two parts that `memprof run` recorded.
        end_ns: When it was freed, or None if it was still alive at the end.
        last_use_op: The last operator that used it.
        last_use_source: The `file:line` of that operator.
        last_use_ns: The time of the last use.
        waits_for: The backward node that it is saved for.
        held_ns: The time from its last use until it was freed, or until the recording ended.
        holder: The variable or attribute that kept it alive.
    """

    path: Path

    @classmethod
    def _of(cls, result: Any) -> Self:
        return super()._of(replace(result, path=Path(result.path)))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the operators that made and used the allocation, with their tensors.

        Args:
            ax: The matplotlib axes to draw on. By default a new figure.

        Returns:
            The axes.

        Raises:
            EvidenceError: If the trace has no data flow, as in a Chrome trace or a snapshot.
        """
        from memprof.views import flow_chart

        require_flow(self._table, "Drawing the graph")
        ax = axes_or_new(ax, (10, 3.4))
        flow_chart.draw(*explain.neighbourhood(self), ax)
        if self._table.is_simulated:
            ax.set_title("Simulated", loc="left", fontsize=9)
        return ax

    def _parts(self) -> list[Part]:
        return explanation_parts(self)


class Fragmentation(_Displayable, fragmentation.Fragmentation):
    """The memory that the caching allocator reserved, compared with what tensors used.

    Attributes:
        device: A name such as "cuda:0".
        timeline: A DataFrame of `allocated` and `reserved` bytes, indexed by `time_ns`.
        peak_bytes: The most memory that was allocated in `timeline`.
        reserved_at_peak_bytes: The memory that was reserved at that moment.
        max_reserved_bytes: The most memory that was reserved.
        largest_free_block: The bytes of the largest cached block at the end. None unless the
            profile is from an allocator snapshot, and includes its end.
        pinned: A DataFrame of the allocations that keep a mostly empty segment reserved, indexed
            by id, with `bytes`, `segment_bytes`, `segment_free_bytes`, `category` and `source`.
            None whenever `largest_free_block` is.
    """

    @classmethod
    def _of(cls, result: Any) -> Self:
        pinned = None if result.pinned is None else ReadableFrame._of(result.pinned)
        return super()._of(replace(result, pinned=pinned))

    def _parts(self) -> list[Part]:
        return fragmentation_parts(self)


class Suggestions(ReadableFrame):
    """The DataFrame that `MemoryProfile.suggest` returns, which documents its columns.

    It prints as a list with complete code and readable sizes. Once its columns are changed, it
    prints as a table.
    """

    @classmethod
    def _of(cls, dataframe: pd.DataFrame) -> Self:
        shown = super()._of(dataframe)
        shown.attrs = {
            **dataframe.attrs,
            "columns": list(dataframe.columns),
            "rows": len(dataframe),
        }
        return shown

    def _is_unmodified(self) -> bool:
        has_columns = list(self.columns) == self.attrs.get("columns")
        was_emptied = self.empty and self.attrs.get("rows")
        return has_columns and self["peak_bytes"].dtype == "int64" and not was_emptied

    def __repr__(self) -> str:
        return as_text(suggestion_parts(self)) if self._is_unmodified() else super().__repr__()

    def _repr_html_(self) -> str | None:
        if self._is_unmodified():
            return as_html(suggestion_parts(self))
        return super()._repr_html_()
