"""`MemoryProfile`: a thin facade over the analyses and views."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd

from memprof.analyses import dataframes, fragmentation
from memprof.analyses.devices import choose, devices
from memprof.analyses.explain import explain
from memprof.analyses.findings import findings
from memprof.analyses.groups import Grouping
from memprof.analyses.leaks import leak_notes, leaks
from memprof.analyses.oom import out_of_memory
from memprof.analyses.operators import operator_graph
from memprof.analyses.peak import find_peak
from memprof.analyses.summary import summarize
from memprof.analyses.timeline import stack, timeline
from memprof.analyses.whole_run import with_run_notes
from memprof.analyses.windows import time_span
from memprof.api import results
from memprof.api.edits import apply_edits, from_saved, to_saved
from memprof.api.writers import WRITERS, Request
from memprof.errors import InputError
from memprof.files import StrPath, atomic_write
from memprof.inference import AllocationTable
from memprof.predict import Change
from memprof.predict.advice import suggest
from memprof.storage import archive
from memprof.trace import Edit
from memprof.units import parse_size
from memprof.views import formats
from memprof.views.document import as_html, as_text
from memprof.views.summary import summary

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.axes import Axes

Device = Any  # a name such as "cuda:0", a torch.device, or None for the default
By = str | Sequence[str]


class MemoryProfile:
    """The labelled memory of one run. `memprof.categorize` and `memprof.load` make one.

    Where a method groups by module, `depth` keeps that many parts of each name, and `fold`
    merges repeated layers into one group, such as `layers.*.mlp`.
    """

    def __init__(self, whole: AllocationTable, edits: Sequence[Edit] = ()) -> None:
        self._whole, self._edits = whole, tuple(edits)
        self._table = apply_edits(with_run_notes(whole), edits)

    @property
    def devices(self) -> list[str]:
        """The default device first: the accelerator with the highest peak, else the CPU."""
        return devices(self._table)

    @cached_property
    def allocations(self) -> pd.DataFrame:
        """A row for each allocation, on every device."""
        return dataframes.allocations(self._table.rows, self._table.strings)

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """A row for each parameter, with its gradient and its optimizer state."""
        return dataframes.parameters(self._table)

    @cached_property
    def graph(self) -> "nx.DiGraph[int]":
        """The whole recording's operators, joined by the tensor versions that they pass on.

        It is a copy: editing it changes no label and no prediction.
        """
        return operator_graph(self._whole)

    @property
    def notes(self) -> list[str]:
        """What this trace cannot show."""
        return list(self._table.notes)

    @property
    def predicted(self) -> bool:
        """Whether this came from `what_if`, and not from a measurement."""
        return self._table.prediction is not None

    def timeline(
        self,
        device: Device = None,
        by: By = "category",
        *,
        depth: int | None = None,
        fold: bool = False,
    ) -> pd.DataFrame:
        """Bytes for each group, indexed by `time_ns`. A row holds until the next."""
        return timeline(self._table, device, Grouping.of(by, depth, fold))

    def peak(self, device: Device = None) -> results.Peak:
        """The first moment of greatest memory."""
        return results.Peak._of(find_peak(self._table, device))

    def usage(
        self, by: By, *, device: Device = None, depth: int | None = None, fold: bool = False
    ) -> pd.DataFrame:
        """For each group: bytes in all, alive at the end and alive at the peak, and a count."""
        return dataframes.usage(self._table, device, Grouping.of(by, depth, fold))

    def plot(
        self,
        device: Device = None,
        by: By = "category",
        ax: "Axes | None" = None,
        *,
        depth: int | None = None,
        fold: bool = False,
        reserved: bool = False,
    ) -> "Axes":
        """Draws the stacked timeline. `reserved` adds the allocator's reserved total."""
        from memprof.views import chart

        areas = stack(self._table, device, Grouping.of(by, depth, fold))
        line = fragmentation.reserved_line(self._table, areas.device) if reserved else None
        ax = results.axes_or_new(ax)
        chart.draw(areas, ax, line)
        return ax

    def save(self, path: StrPath, *, device: Device = None) -> None:
        """Writes the format that the suffix names, whole or not at all."""
        suffix = formats.suffix_of(path)
        choose(self._table, device)
        with atomic_write(path) as stream:
            if suffix == ".memprof":
                archive.write(stream, self._whole.trace, to_saved(self._table, self._edits))
            else:
                WRITERS[suffix](stream, Request(self._table, device))

    def window(
        self,
        step: int | Iterable[int] | None = None,
        scope: str | None = None,
        time: tuple[int | None, int | None] | None = None,
    ) -> "MemoryProfile":
        """One or more steps, every run of a scope, or the `time` from a start up to an end, on the
        clock of `timeline()`. Memory already live is carried in."""
        steps = None if step is None else list(step) if isinstance(step, Iterable) else [step]
        if not all(isinstance(each, Integral) for each in steps or ()) or not isinstance(
            scope, str | None
        ):
            raise InputError("window takes a step's number, or several, and a scope's name.")
        span = {} if time is None else {"time": time_span(time)}
        return self._with("window", steps=steps and list(map(int, steps)), scope=scope, **span)

    def relabel(
        self, mask: "pd.Series[bool] | Sequence[bool] | Callable[[pd.DataFrame], Any]", label: str
    ) -> "MemoryProfile":
        """A profile with `label` as the category of the rows of `allocations` that `mask` picks."""
        if not isinstance(label, str) or not label.strip():
            raise InputError(f"A label is a name such as 'kv_cache', not {label!r}.")
        ids = dataframes.chosen_ids(
            self._table.rows, mask(self.allocations) if callable(mask) else mask
        )
        return self._with("relabel", ids=ids, label=label.encode(errors="replace").decode())

    def explain(self, allocation_id: int) -> results.Explanation:
        """What made an allocation, why it has its category, and what kept it alive."""
        return results.Explanation._of(explain(self._table, allocation_id))

    def findings(self, device: Device = None) -> pd.DataFrame:
        """What to change, most bytes first, each with its line, its holder and a fix."""
        return findings(self._table, device)

    def leaks(self, *, device: Device = None) -> pd.DataFrame:
        """Bytes gained in each step, by source line and category. Empty if nothing leaks.

        Its `attrs["notes"]` lists what qualifies that answer.
        """
        dataframe = leaks(self._table, device)
        dataframe.attrs["notes"] = leak_notes(self._table)
        return dataframe

    def oom(
        self, *, capacity: int | str | None = None, device: Device = None
    ) -> results.OutOfMemory | None:
        """Why memory ran out, or None. `capacity` is the device's size, if the trace lacks it."""
        size = None if capacity is None else parse_size(capacity)
        found = out_of_memory(self._table, size, device)
        return None if found is None else results.OutOfMemory._of(found)

    def fragmentation(self, *, device: Device = None) -> results.Fragmentation:
        """Reserved against allocated bytes; from a snapshot, free blocks and pinned segments."""
        return results.Fragmentation._of(fragmentation.fragmentation(self._table, device))

    def what_if(
        self,
        checkpoint: str | Sequence[str] | None = None,
        batch_scale: float = 1,
        fused_optimizer: bool = False,
        *,
        accumulate: int = 1,
        optimizer: str | None = None,
        no_grad: bool = False,
        shard: int = 1,
    ) -> "MemoryProfile":
        """The predicted profile with these changes made.

        For another precision, sequence length or kind of attention, or for LoRA, change the script
        and run `memprof simulate`.
        """
        change = Change.of(
            checkpoint, batch_scale, fused_optimizer, accumulate, optimizer, no_grad, shard
        )
        # The ids of predicted rows differ between predictions, so labels move by description.
        edits = [*to_saved(self._table, self._edits), ("what_if", change.arguments())]
        return MemoryProfile(self._whole, from_saved(self._whole, edits))

    def suggest(self, budget: int | str | None = None, *, device: Device = None) -> pd.DataFrame:
        """Changes that lower the peak, cheapest first. With a budget, a plan that fits leads."""
        if self.predicted:
            raise InputError("Suggestions need a measurement. Ask the profile that was recorded.")
        size = None if budget is None else parse_size(budget)
        return results.Suggestions.of(suggest(self._whole, size, device))

    def _with(self, kind: str, **arguments: Any) -> "MemoryProfile":
        return MemoryProfile(self._whole, (*self._edits, (kind, arguments)))

    def __repr__(self) -> str:
        return as_text(summary(summarize(self._table)))

    def _repr_html_(self) -> str:
        found = summarize(self._table)
        picture = results.chart_tag(self._table, None) if found.peak else ""
        return picture + as_html(summary(found))
