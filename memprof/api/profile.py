"""`MemoryProfile`, whose methods join an analysis to its view."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from memprof import inference
from memprof.analyses import dataframes, fragmentation
from memprof.analyses.devices import choose, devices
from memprof.analyses.explain import explain
from memprof.analyses.groups import Grouping
from memprof.analyses.leaks import leaks
from memprof.analyses.notes import texts_of
from memprof.analyses.oom import out_of_memory
from memprof.analyses.operator_graph import operator_graph
from memprof.analyses.peak import find_peak
from memprof.analyses.steps import step_table
from memprof.analyses.timeline import timeline
from memprof.analyses.whole_run import with_run_notes
from memprof.analyses.windows import step_numbers, time_span
from memprof.api import log, results
from memprof.api.charts import ChartRequest, default_png, plot_timeline
from memprof.api.edits import apply_edits, from_saved, to_saved
from memprof.api.report_data import page_of
from memprof.api.writers import WRITERS, WriteRequest, check_options, open_output
from memprof.errors import InputError, MemprofError
from memprof.files import StrPath
from memprof.inference import AllocationTable
from memprof.predict import Change
from memprof.predict.advice import suggest
from memprof.predict.checked import findings
from memprof.predict.summary import summarize
from memprof.storage import archive
from memprof.trace import Edit, Trace
from memprof.trace.edits import EstimatedRow
from memprof.units import is_positive, parse_size
from memprof.views import formats
from memprof.views.dataframes import ReadableFrame
from memprof.views.document import as_html, as_text
from memprof.views.notebook import embedded_report, image_tag
from memprof.views.progress import progress_bar
from memprof.views.report import as_page
from memprof.views.summary import summary

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.axes import Axes

Device = Any  # a name such as "cuda:0", a torch.device, or None for the default
By = str | Sequence[str]


class MemoryProfile:
    """The labelled memory of one run. Get one from `memprof.categorize` or `memprof.load`.

    Print it, or display it in a notebook, for a summary. Sizes are integer bytes, and times are
    integer nanoseconds on the profiler's clock. No method changes the profile: `window`, `relabel`
    and `what_if` return a new one.

    - What is in memory: `peak`, `timeline`, `plot`, `show`, `steps`, `usage`, `allocations`,
      `parameters`.
    - Why: `findings`, `explain`, `leaks`, `oom`, `fragmentation`, `graph`.
    - What to change: `suggest`, `what_if`.
    - Whether a simulation fits: `verdict`.
    """

    def __init__(self, whole: AllocationTable, edits: Sequence[Edit] = ()) -> None:
        self._whole, self._edits = whole, tuple(edits)
        self._table = apply_edits(with_run_notes(whole), edits)

    @property
    def devices(self) -> list[str]:
        """The names of the devices: accelerators by falling peak, and then "cpu".

        The first is the default wherever a method takes a `device`.
        """
        return devices(self._table)

    @cached_property
    def allocations(self) -> pd.DataFrame:
        """A DataFrame with a row for each allocation on every device, indexed by its id.

        A value is missing where it does not apply, or the trace does not record it. The columns:

        - `device`, `bytes`: Where the memory is, and its size.
        - `start_ns`, `end_ns`: When it was allocated and freed; missing outside the recording.
        - `allocation_id`: The same as the index.
        - `tensor_id`: Shared by the storages of one resized tensor.
        - `key`: Its `TensorKey`, as in `parameters` and `graph`.
        - `category`, `reason`: Its `Category`, and the rule that assigned it.
        - `op`, `input_shapes`: The top-level operator that allocated it, and that one's inputs.
        - `module`: The name from `named_modules()`, which is empty for the root module.
        - `scope`: The innermost `record_function` scope.
        - `source`: The innermost `file:line` outside torch.
        - `caller`: The innermost `file:line` outside installed packages.
        - `holder`: The variable or attribute that kept it alive.
        - `phase`: "forward", "backward", "optimizer" or "other".
        - `step`: The number of the step.
        - `shape`, `dtype`: Of the tensor as it was first seen.
        - `saved_for_backward`: Whether autograd saved this activation or input.
        - `backend`, `node`: The edge delegate, and the RPC worker.
        """
        return ReadableFrame._of(dataframes.allocations(self._table.rows, self._table.strings))

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """A DataFrame with a row for each parameter, indexed by its allocation id.

        The columns:

        - `name`: As in `named_parameters()`, if known.
        - `key`, `gradient_key`: The `TensorKey` of the parameter, and of its latest gradient.
        - `bytes`: The size of the parameter.
        - `gradient_bytes`, `optimizer_state_bytes`: Missing if the trace has no data flow.
        """
        return ReadableFrame._of(dataframes.parameters(self._table))

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A DataFrame with a row for each step on the default device, indexed by `step`.

        A run in which no steps were found has the one row 0. The columns:

        - `peak_bytes`, `phase`: The step's peak, and the phase in which it came.
        - `start_bytes`, `end_bytes`: The memory in use at its first and its last moment.
        - `duration_ns`: Without any unrecorded gap after it. Missing without real times, and for a
          step that is only a scan of the live tensors.
        - `script_step`: Its number among all of the script's steps, under `memprof run`.
        - `start_ns`, `end_ns`: On the clock of `timeline`.

        Raises:
            EvidenceError: If the profile has no timeline, which is the case for RPC profiles.
        """
        return ReadableFrame._of(step_table(self._table))

    @cached_property
    def graph(self) -> "nx.DiGraph[int]":
        """The data-flow graph of the whole recording, as an acyclic `networkx.DiGraph`.

        A node is an integer that stands for a top-level operator or a backward node, with the
        attributes `name`, `start_ns`, `end_ns`, `thread`, `sequence_number`, `phase`, `module` and
        `source`. An edge's `tensors` attribute lists its `(TensorKey, version)` pairs. The graph
        is a copy: editing it changes no label and no prediction.

        Raises:
            EvidenceError: If the trace has no data flow, as in a Chrome trace or a snapshot.
        """
        return operator_graph(self._whole)

    @property
    def notes(self) -> list[str]:
        """Every note on this profile, as sentences: what the trace lacks, and what is estimated.

        A summary shows only those that can change its answer, for its own device.
        """
        return texts_of(self._table.notes)

    @property
    def predicted(self) -> bool:
        """Whether this profile is a prediction from `what_if`, and not a measurement."""
        return self._table.prediction is not None

    @property
    def verdict(self) -> results.Verdict | None:
        """Whether a simulated run fits its GPU, as a `Verdict` with `fits` and `needed_bytes`.

        It is None for a recording, and for a window or a prediction of a simulation.
        """
        found = self._table.trace.simulation if self._table.is_whole else None
        return None if found is None else results.Verdict._of(found)

    def timeline(
        self,
        device: Device = None,
        by: By = "category",
        *,
        depth: int | None = None,
        fold: bool = False,
    ) -> pd.DataFrame:
        """Returns the memory in use over time.

        Args:
            device: A name such as "cuda:1", an index or a `torch.device`. By default `devices[0]`.
            by: The column of `allocations` to group by, or a list of columns.
            depth: When grouping by module, keep only this many parts of each dotted name.
            fold: When grouping by module, merge repeated layers, as in `layers.*.mlp`.

        Returns:
            A DataFrame of bytes, indexed by `time_ns`, with a column for each group. Each row
            holds until the time of the next row.

        Raises:
            InputError: If `device`, `by` or `depth` is invalid.
            EvidenceError: If the profile has no timeline, which is the case for RPC profiles.
        """
        return timeline(self._table, device, Grouping.of(by, depth, fold))

    def peak(self, device: Device = None) -> results.Peak:
        """Finds the first moment at which the most memory was in use.

        Args:
            device: A name such as "cuda:1", an index or a `torch.device`. By default `devices[0]`.

        Returns:
            A `Peak`, with `bytes`, `time_ns`, `phase`, `step`, `device`, the live `allocations`,
            and the method `by` for a breakdown.

        Raises:
            InputError: If the profile has no such device.
            EvidenceError: If the profile has no timeline, which is the case for RPC profiles.

        Example:
            >>> profile.peak().by("module", depth=2)
        """
        return results.Peak._of(find_peak(self._table, device))

    def usage(
        self, by: By, *, device: Device = None, depth: int | None = None, fold: bool = False
    ) -> pd.DataFrame:
        """Totals the allocations of each group.

        Args:
            by: The column of `allocations` to group by, or a list of columns.
            device: A name such as "cuda:1", an index or a `torch.device`. By default `devices[0]`.
            depth: When grouping by module, keep only this many parts of each dotted name.
            fold: When grouping by module, merge repeated layers, as in `layers.*.mlp`.

        Returns:
            A DataFrame indexed by group, with the largest at the peak first, and these columns:

            - `allocated_bytes`: The sum of all its allocations.
            - `retained_bytes`: Still alive at the end.
            - `peak_bytes`: Alive at the device's peak; missing for an RPC profile.
            - `count`: The number of allocations.

        Raises:
            InputError: If `device`, `by` or `depth` is invalid.
        """
        return ReadableFrame._of(
            dataframes.usage(self._table, device, Grouping.of(by, depth, fold))
        )

    def plot(
        self,
        device: Device = None,
        by: By | None = None,
        ax: "Axes | None" = None,
        *,
        depth: int | None = None,
        fold: bool | None = None,
        reserved: bool = False,
        unit: str | None = None,
        colors: Any = None,
        legend: bool | str = True,
        title: str | None = None,
        figsize: tuple[float, float] | None = None,
        x: str | None = None,
    ) -> "Axes":
        """Draws the timeline as a stacked area chart, in the matplotlib style that is in use.

        Data coordinates are in the units of the axis labels. Charts on shared axes share a unit.

        Args:
            device: A name such as "cuda:1", an index or a `torch.device`. By default `devices[0]`.
            by: The column of `allocations` to group by, or a list of columns. By default
                "category", or for code without a model "source", "holder" or "op".
            ax: The matplotlib axes to draw on. By default a new figure. In a notebook, or once
                pyplot is imported, that becomes pyplot's current figure.
            depth: When grouping by module, keep only this many parts of each dotted name. By
                default, a depth that leaves little for "(others)".
            fold: When grouping by module, merge repeated layers, as in `layers.*.mlp`. By default,
                if there are too many to show and no `depth` is given.
            reserved: Whether to add a line for the memory that the caching allocator reserved.
            unit: The unit of sizes, such as "GiB" or "MB". By default, one that suits the peak.
            colors: A dict from some groups to matplotlib colours, a list of colours from the
                bottom up, or a colormap or its name.
            legend: False for none, or a matplotlib location such as "lower right". By default it
                goes where it covers no data.
            title: The title, as for matplotlib's `set_title`.
            figsize: The width and height of a new figure, in inches.
            x: "time", which is the default, or "events" to give each allocation and free the same
                width, so that idle time takes none.

        Returns:
            The axes.

        Raises:
            InputError: If an argument is invalid, or `unit` or `x` conflicts with a chart on shared
                axes.
            EvidenceError: If the profile has no timeline, or `reserved` is set and the trace has
                no reserved total, as on the CPU.

        Example:
            >>> profile.plot(by="module", unit="MB", x="events", figsize=(6, 3))
        """
        request = ChartRequest(by, depth, fold, reserved, unit, colors, legend, title, figsize, x)
        return plot_timeline(self._table, device, request, ax)

    def show(self, device: Device = None, by: str | None = None, *, height: int = 720) -> None:
        """Displays the interactive report in the notebook's cell.

        The report is stored in the notebook, and needs no extension, server or network. An
        untrusted notebook shows a picture and the summary in its place.

        Args:
            device: The device to open the report on. By default `devices[0]`.
            by: What to group by at first: "category", "module", "holder", "phase", "source" or
                "op". By default, as for `plot`.
            height: The height of the report's frame, in pixels.

        Raises:
            InputError: If an argument is invalid.
            EvidenceError: If the profile has no timeline, which is the case for RPC profiles.
            MemprofError: If this is not running in IPython.
        """
        if not is_positive(height):
            raise InputError(f"height is a number of pixels, not {height!r:.80}.")
        if "IPython" not in sys.modules or sys.modules["IPython"].get_ipython() is None:
            raise MemprofError(
                "show() needs a notebook. Call save('report.html'), and open that in a browser."
            )
        from IPython.display import display

        page = as_page(page_of(self._table, device, by))
        parts, png = summary(summarize(self._table, device)), default_png(self._table, device, by)
        report = embedded_report(page, image_tag(png) + as_html(parts), int(height))
        display({"text/html": report, "image/png": png, "text/plain": as_text(parts)}, raw=True)

    def save(
        self,
        path: StrPath,
        *,
        device: Device = None,
        by: By | None = None,
        depth: int | None = None,
        fold: bool | None = None,
        reserved: bool = False,
        unit: str | None = None,
        colors: Any = None,
        legend: bool | str = True,
        title: str | None = None,
        figsize: tuple[float, float] | None = None,
        x: str | None = None,
        dpi: float | None = None,
    ) -> None:
        """Writes the profile to a file. A failed write leaves any existing file as it was.

        Args:
            path: The file to write. Its suffix selects the format:

                - `.memprof`: The whole recording, with your labels, window or prediction.
                - `.png`, `.svg`, `.pdf`: The chart.
                - `.html`: The interactive report.
                - `.md`: The summary and the steps as Markdown, as for a pull request.
                - `.csv`, `.parquet`: `allocations`, without the `key` column.
                - `.graphml`: `graph`, for tools such as Gephi.
                - `.perfetto.json`: Counter tracks for Perfetto.
                - `.json`, `.json.gz`, `.raw.json`, `.raw.json.gz`: The layouts of PyTorch's
                  `export_memory_timeline`.
            device: The device to chart or export, or to open the report on. By default
                `devices[0]`, except that tables then have every device. `.memprof`, `.graphml`
                and `.perfetto.json` files always have every device.
            by: What the chart or the report groups by, as for `plot`. Markdown gains a table.
            depth: As for `plot`; for a chart or Markdown.
            fold: As for `plot`; for a chart or Markdown.
            reserved: As for `plot`; for a chart.
            unit: As for `plot`; for a chart.
            colors: As for `plot`; for a chart.
            legend: As for `plot`; for a chart.
            title: The title of a chart, the report or Markdown.
            figsize: The width and height of a chart, in inches.
            x: As for `plot`; for a chart.
            dpi: A chart's pixels per inch. By default 160, unless `savefig.dpi` is set.

        Raises:
            InputError: If the suffix or an argument is invalid, or the format has no use for an
                argument.
            FileError: If the file cannot be written.
            EvidenceError: If the format needs a timeline or data flow, and the profile has none.
        """
        suffix = formats.suffix_of(path)
        chart = ChartRequest(by, depth, fold, reserved, unit, colors, legend, title, figsize, x)
        check_options(suffix, chart, dpi)
        choose(self._table, device)
        with open_output(path) as stream:
            if suffix == ".memprof":
                archive.write(stream, self._whole.trace, to_saved(self._table, self._edits))
            else:
                WRITERS[suffix](stream, WriteRequest(self._table, device, chart, dpi))

    def window(
        self,
        step: int | Iterable[int] | None = None,
        scope: str | None = None,
        time: tuple[int | str | None, int | str | None] | str | None = None,
        *,
        phase: str | None = None,
    ) -> "MemoryProfile":
        """Narrows the profile to a part of the run. Given several arguments, to their overlap.

        Args:
            step: A step number, as in the index of `steps`, or several. -1 is the last step.
            scope: The name of a `record_function` scope. Every run of the scope is included.
            time: A start and an end, which is excluded. None leaves a side open. Text such as
                "1.5s" is a time on this profile's chart, and a number is on the clock of
                `timeline()`. "1.5s:2s" gives both, and one time alone gives that moment.
            phase: "forward", "backward", "optimizer" or "other".

        Returns:
            A new profile. It includes the memory that was already alive when the part starts.

        Raises:
            InputError: If there is no such step, scope or phase, or the part is empty.
            EvidenceError: If the profile has no timeline, which is the case for RPC profiles, or
                `phase` is given and the trace does not show phases.

        Example:
            >>> profile.window(step=-1, phase="backward").peak()
            >>> profile.window(time=("1.5s", "2s")).peak()
        """
        if not isinstance(scope, str | None) or not isinstance(phase, str | None):
            raise InputError("scope and phase are names, such as 'encoder' and 'backward'.")
        steps = None if step is None else step_numbers(self._table, step)
        more: dict[str, Any] = {} if time is None else {"time": time_span(self._table, time)}
        more |= {} if phase is None else {"phase": str(phase)}
        return self._with_edit("window", steps=steps, scope=scope, **more)

    def relabel(
        self, mask: "pd.Series[bool] | Sequence[bool] | Callable[[pd.DataFrame], Any]", label: str
    ) -> "MemoryProfile":
        """Gives some allocations a category of your own.

        Args:
            mask: True for each row of `allocations` to relabel, or a function that takes
                `allocations` and returns such a mask. A missing value counts as False.
            label: The new category, which may be any name.

        Returns:
            A new profile. Its labels are kept in a saved `.memprof` file.

        Raises:
            InputError: If `mask` is not a boolean mask of `allocations`, or `label` is blank.

        Example:
            >>> profile.relabel(lambda rows: rows["op"] == "aten::gelu", "gelu").peak()
        """
        if not isinstance(label, str) or not label.strip():
            raise InputError(f"A label is a name such as 'kv_cache', not {label!r}.")
        ids = dataframes.chosen_ids(
            self._table.rows, mask(self.allocations) if callable(mask) else mask
        )
        return self._with_edit("relabel", ids=ids, label=label.encode(errors="replace").decode())

    def explain(self, allocation_id: int) -> results.Explanation:
        """Explains what made an allocation, why it has its category, and what kept it alive.

        Args:
            allocation_id: A value from the index of `allocations` or of `peak().allocations`.

        Returns:
            An `Explanation`. Print it, or call its `plot` for the surrounding data flow.

        Raises:
            InputError: If there is no such allocation.

        Example:
            >>> profile.explain(profile.peak().allocations.index[0])
        """
        with progress_bar("Explaining"):
            return results.Explanation._of(explain(self._table, allocation_id))

    def findings(self, device: Device = None) -> pd.DataFrame:
        """Finds avoidable memory, such as leaks and tensors that are kept after their last use.

        Args:
            device: A name such as "cuda:1", an index or a `torch.device`. By default `devices[0]`.

        Returns:
            A DataFrame with a row for each finding, largest first, and these columns:

            - `kind`: A stable name, such as "leak", "no_grad" or "old_gradients".
            - `bytes`: The memory concerned.
            - `source`, `holder`: The `file:line`, and the variable that keeps it alive, if known.
            - `message`, `fix`: The problem and its remedy, in words.

        Raises:
            InputError: If the profile is a prediction, or has no such device.
            EvidenceError: If the profile has no timeline, which is the case for RPC profiles.
        """
        return ReadableFrame._of(findings(self._table, device))

    def leaks(self, *, device: Device = None) -> pd.DataFrame:
        """Finds memory that grows from step to step.

        Args:
            device: A name such as "cuda:1", an index or a `torch.device`. By default `devices[0]`.

        Returns:
            A DataFrame, which is empty if nothing leaks, with the columns `source`, `category`,
            `bytes_per_step` and `op`. Its `attrs["notes"]` lists caveats about the answer.

        Raises:
            EvidenceError: If the profile has fewer than three steps, or no timeline.
            InputError: If the profile has no such device.
        """
        return ReadableFrame._of(leaks(self._table, device))

    def oom(
        self, *, capacity: int | str | None = None, device: Device = None
    ) -> results.OutOfMemory | None:
        """Explains the last allocation that failed for lack of memory.

        Args:
            capacity: The device's size, in bytes or as text such as "24GiB". It overrides the
                size in the trace, if there is one.
            device: Consider only this device. By default, every device.

        Returns:
            An `OutOfMemory` with the request, its cause and the live memory, or None if memory
            did not run out.

        Raises:
            InputError: If `capacity` is not a size, or the profile has no such device.
        """
        size = None if capacity is None else parse_size(capacity)
        found = out_of_memory(self._table, size, device)
        return None if found is None else results.OutOfMemory._of(found)

    def fragmentation(self, *, device: Device = None) -> results.Fragmentation:
        """Compares the memory that the caching allocator reserved with what tensors used.

        Args:
            device: A name such as "cuda:1", an index or a `torch.device`. By default `devices[0]`.

        Returns:
            A `Fragmentation` with both over time. From an allocator snapshot it also has the
            largest free block, and the small allocations that keep large segments reserved.

        Raises:
            EvidenceError: If the trace has no reserved total for the device, as on the CPU.
            InputError: If the profile has no such device.
        """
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
        """Predicts the memory of the run with some changes, without running it again.

        The changes can be combined. For another precision, sequence length or kind of attention,
        or for LoRA, change the script and use `memprof.simulate`.

        Args:
            checkpoint: A glob of module names such as "layers.*", or a list of globs. The
                outermost matches get non-reentrant activation checkpointing.
            batch_scale: The new batch size divided by the recorded one.
            fused_optimizer: Whether the optimizer is created with `fused=True`.
            accumulate: The number of forward and backward passes in each step, each with the
                recorded batch times `batch_scale`.
            optimizer: Another optimizer: "sgd", "sgd_momentum", "adam", "adamw", "adafactor", or
                "transformers_adafactor", which `Trainer` uses.
            no_grad: Whether module calls that are never run backward use `torch.no_grad()`.
            shard: The number of ranks to shard the model over with FSDP2. The result is one rank.

        Returns:
            A new profile whose `predicted` is True. Its `notes` say what could not be predicted.

        Raises:
            InputError: If an argument is invalid, or a glob matches no module.
            EvidenceError: If the trace lacks what a change needs, such as data flow, modules or a
                backward pass.

        Example:
            >>> profile.what_if(checkpoint="layers.*", batch_scale=0.5, accumulate=2).peak()
        """
        change = Change.of(
            checkpoint, batch_scale, fused_optimizer, accumulate, optimizer, no_grad, shard
        )
        # Predicted rows get new ids in each prediction, so labels go through their saved form.
        edits = [*to_saved(self._table, self._edits), ("what_if", change.arguments())]
        return MemoryProfile(self._whole, from_saved(self._whole, edits, keeps_sizes=False))

    def suggest(self, budget: int | str | None = None, *, device: Device = None) -> pd.DataFrame:
        """Ranks the changes that would lower the peak of the whole recording, cheapest first.

        Args:
            budget: The memory to fit in, in bytes or as text such as "24GiB". For a GPU, give
                the card's size. If the run does not fit, the first row is a plan: the cheapest
                combination of changes that fits, or else the closest.
            device: A name such as "cuda:1", an index or a `torch.device`. By default `devices[0]`.

        Returns:
            A DataFrame that prints as a list, with caveats in `attrs["notes"]`. Its columns:

            - `change`, `code`: The change in words, and code to paste.
            - `peak_bytes`, `saved_bytes`: The predicted peak, and how much lower that is.
            - `reserved_bytes`: The predicted reserved memory of the whole run, on a GPU.
            - `cost`: "free", "time", or "training" if the change affects the results.
            - `cost_ns`: The time spent on recomputation in each step; None for a simulation.
            - `fits`: Only with a budget; missing where the recording leaves it unknown.
            - `checkpoint`, `batch_scale`, `fused_optimizer`, `accumulate`, `optimizer`,
              `no_grad`: The arguments for `what_if`. They leave out fixes to your own code.

        Raises:
            InputError: If the profile is a prediction, or `budget` or `device` is invalid.
            EvidenceError: If the trace has no data flow, as in a Chrome trace or a snapshot.

        Example:
            >>> profile.suggest("100MiB")
        """
        if self.predicted:
            raise InputError(
                "Suggestions need a measurement. Call suggest() on the recorded profile, not on "
                "the result of what_if()."
            )
        size = None if budget is None else parse_size(budget)
        with log.stage("predicting the suggested changes"), progress_bar("Finding suggestions"):
            return results.Suggestions._of(suggest(self._whole, size, device))

    def _with_edit(self, kind: str, **arguments: Any) -> "MemoryProfile":
        return MemoryProfile(self._whole, (*self._edits, (kind, arguments)))

    def __repr__(self) -> str:
        return as_text(summary(summarize(self._table)))

    def _repr_html_(self) -> str:
        found = summarize(self._table)
        picture = image_tag(default_png(self._table, None)) if found.peak else ""
        return picture + as_html(summary(found))


def label_trace(trace: Trace, labelled: Collection[EstimatedRow] = ()) -> AllocationTable:
    """Runs `inference.build` as a logged stage."""
    sizes = len(trace.allocations), len(trace.ops)
    with log.stage("labelling {:,} allocations from {:,} operators".format(*sizes)):
        return inference.build(trace, labelled)
