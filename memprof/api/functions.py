"""The package's public functions."""

import multiprocessing
import os
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from memprof.analyses import ranks
from memprof.analyses.diff import diff as diff_peaks
from memprof.analyses.groups import Grouping
from memprof.api import loading, log
from memprof.api.charts import ChartRequest, plot_comparison
from memprof.api.edits import from_saved, labelled_estimates
from memprof.api.profile import By, Device, MemoryProfile, label_trace
from memprof.errors import FileError, InputError, MemprofError
from memprof.files import StrPath, decode_surrogates
from memprof.trace import progress
from memprof.trace.gc_pause import gc_paused
from memprof.views.dataframes import ReadableFrame
from memprof.views.progress import progress_bar

if TYPE_CHECKING:
    import torch
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TASK_FAILED = "its task failed: "


def categorize(
    result: Any, model: "torch.nn.Module | None" = None, strict: bool = True
) -> MemoryProfile:
    """Labels each allocation of a finished profiler with its category, module and source line.

    Args:
        result: A finished `memprof.record()` or `torch.profiler.profile`, its raw
            `kineto_results`, a legacy RPC profiler, or a path to pass to `load`.
        model: The profiled module, which supplies the names of modules and parameters.
            `record()` finds models by itself.
        strict: Whether to require `record_shapes=True` and `with_stack=True` as well as
            `profile_memory=True`. If False, the profile's `notes` say what is missing.

    Returns:
        The `MemoryProfile` of the run.

    Raises:
        InputError: If `result` is not a profiler or a path, if a required profiler option was
            off, or if `model` is given with a path or is not a module.
        EvidenceError: If the profiler has not finished a recording, or saw no memory.
        FileError: If `result` is a path that cannot be read.

    Example:
        >>> with memprof.record() as recording:
        ...     train_step()
        >>> profile = memprof.categorize(recording)
    """
    if isinstance(result, str | os.PathLike):
        if model is not None:
            raise InputError("model= works only with a live profiler. Leave it out for a file.")
        return load(result)
    if not any(hasattr(result, name) for name in ("profile_memory", "experimental_event_tree")):
        raise InputError(
            f"categorize takes a finished torch profiler, its kineto_results or a path, not "
            f"{type(result).__name__}. Record one with `with memprof.record() as recording:`."
        )
    from memprof.readers.live import result as live
    from memprof.readers.live import rpc
    from memprof.recording.variable_search import find_variables

    with progress_bar("Categorizing"), gc_paused():
        with log.stage("reading the profiler's events"):
            if rpc.is_legacy(result):
                trace = rpc.read(result)
            else:
                trace = live.read(result, model, strict, find_variables)
        return MemoryProfile(label_trace(trace))


def load(path: StrPath) -> MemoryProfile:
    """Opens a recording, and labels its memory. This does not need PyTorch.

    Args:
        path: A .memprof file, a Chrome trace, an allocator snapshot or its HTML page, or an
            `export_memory_timeline` file. The format is detected from the content, which may be
            compressed with gzip, xz or bzip2.

    Returns:
        The `MemoryProfile` of the run, with any labels, window or prediction saved in the file.

    Raises:
        FileError: If the file is missing, damaged or in another format, or would take more
            memory than the limit that the environment variable MEMPROF_READ_LIMIT overrides.
        EvidenceError: If it is a trace or a snapshot without any allocations.
        InputError: If `path` is not a path.

    Warns:
        MemprofWarning: If a Chrome trace is truncated. The events before the cut are loaded.
    """
    with progress_bar(f"Reading {os.path.basename(str(path))}"):
        return _load(path)


def _load(path: StrPath) -> MemoryProfile:
    with gc_paused():
        trace, edits = loading.read(path)
        whole = label_trace(trace, labelled_estimates(edits))
        whole = replace(whole, name=decode_surrogates(Path(path).name))
    try:
        return MemoryProfile(whole, from_saved(whole, edits, keeps_sizes=True))
    except (KeyError, TypeError, ValueError, MemprofError) as error:
        raise FileError(f"{path}: its saved edits are damaged ({error}). Copy it again.") from error


def record(**profiler_options: Any) -> "torch.profiler.profile":
    """Returns a PyTorch profiler that is set up for memory profiling.

    Unlike a plain profiler, it also records the tensors that already exist when it starts, and
    which variables keep each tensor alive. Use it as a context manager, optionally call `step()`
    after each training step, and then pass it to `categorize`.

    Args:
        **profiler_options: Arguments for `torch.profiler.profile`, such as `schedule`.
            `record_shapes`, `profile_memory` and `with_stack` default to True.

    Returns:
        A `torch.profiler.profile` that has not started yet.

    Raises:
        InputError: If `profile_memory` is False.
        MemprofError: If PyTorch is not installed.

    Example:
        >>> with memprof.record() as recording:
        ...     for _ in range(3):
        ...         train_step()
        ...         recording.step()
        >>> memprof.categorize(recording).leaks()
    """
    try:
        from memprof.recording.recorder import Recording
    except ModuleNotFoundError as error:
        raise MemprofError(f"Recording needs PyTorch ({error}). Install torch.") from error
    return Recording(**profiler_options)


def diff(
    before: MemoryProfile | StrPath,
    after: MemoryProfile | StrPath,
    by: By = "category",
    *,
    device: Device = None,
    depth: int | None = None,
    fold: bool = False,
) -> pd.DataFrame:
    """Compares two runs, each at its own peak.

    Args:
        before: The baseline profile, or the path of its file.
        after: The other profile, or the path of its file.
        by: The column of `allocations` to group by, or a list of columns.
        device: The device to compare. By default, each profile's own default device.
        depth: When grouping by module, keep only this many parts of each dotted name.
        fold: When grouping by module, merge repeated layers, as in `layers.*.mlp`.

    Returns:
        A DataFrame indexed by group, with the largest absolute change first. Its columns are in
        bytes: `before`, `after` and `change` (after minus before).

    Raises:
        InputError: If `by` or `depth` is invalid, or either profile lacks the device.
        FileError: If a file cannot be read.
        EvidenceError: If the profile has no timeline, which is the case for RPC profiles.

    Example:
        >>> memprof.diff(profile, profile.what_if(batch_scale=2), by="module", fold=True)
    """
    grouping = Grouping.of(by, depth, fold)
    old, new = (each if isinstance(each, MemoryProfile) else load(each) for each in (before, after))
    return ReadableFrame._of(diff_peaks(old.peak(device), new.peak(device), grouping))


def plot(
    profiles: Mapping[Any, MemoryProfile | StrPath] | Iterable[MemoryProfile | StrPath],
    kind: str = "timeline",
    *,
    device: Device = None,
    by: By | None = None,
    ax: "Axes | None" = None,
    depth: int | None = None,
    fold: bool | None = None,
    reserved: bool = False,
    unit: str | None = None,
    colors: Any = None,
    legend: bool | str = True,
    title: str | None = None,
    figsize: tuple[float, float] | None = None,
    x: str | None = None,
) -> "Figure":
    """Draws several runs on one scale, with the same groups and colours.

    Args:
        profiles: A dict from names to profiles or paths. In a list, each is named after its file.
        kind: "timeline" for one chart above the other, or "peak" for a stacked bar of each peak.
        device: The device to draw. By default, each profile's own default device.
        by: The column of `allocations` to group by, or a list of columns. By default "category",
            or for code without a model "source", "holder" or "op".
        ax: For "peak", the matplotlib axes to draw on. By default a new figure.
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
        x: "time", or "events" to give each allocation and free the same width. By default
            "time", unless one of several runs is simulated.

    Returns:
        The figure. In a notebook, or once pyplot is imported, a new one becomes pyplot's current
        figure.

    Raises:
        InputError: If there are no profiles, an argument is invalid, or a profile lacks the device.
        FileError: If a file cannot be read.
        EvidenceError: If a profile has no timeline, or `reserved` is set and one has no reserved
            total.

    Example:
        >>> memprof.plot({"now": profile, "doubled": profile.what_if(batch_scale=2)}, kind="peak")
    """
    request = ChartRequest(by, depth, fold, reserved, unit, colors, legend, title, figsize, x)
    tables = {name: each._table for name, each in named_profiles(profiles).items()}
    return plot_comparison(tables, kind, device, request, ax)


def named_profiles(given: Any) -> dict[str, MemoryProfile]:
    """Returns the `profiles` argument of `plot` as loaded profiles with distinct names."""
    if isinstance(given, MemoryProfile | str | os.PathLike) or not isinstance(given, Iterable):
        given = [given]
    pairs = list(given.items()) if isinstance(given, Mapping) else [(None, each) for each in given]
    if not pairs:
        raise InputError("There is nothing to plot. Give profiles as {'before': a, 'after': b}.")
    profiles = [each if isinstance(each, MemoryProfile) else load(each) for _, each in pairs]
    names = [
        (profile._table.name or "run") if name is None else str(name)
        for (name, _), profile in zip(pairs, profiles, strict=True)
    ]
    if len(set(names)) < len(names):
        names = [f"{number}: {name}" for number, name in enumerate(names, 1)]
    return dict(zip(names, profiles, strict=True))


def compare_ranks(
    paths: StrPath | Iterable[StrPath], executor: Executor | None = None
) -> pd.DataFrame:
    """Compares the peak memory of the ranks of a distributed job.

    Args:
        paths: A folder with a file for each rank, or a list of files and folders.
        executor: Reads the files, one in each task. By default, a pool of local processes.

    Returns:
        A DataFrame with a row for each file, ordered by rank, and these columns:

        - `rank`: From the trace, else from the file's name, else the lowest unused number.
        - `peak_bytes`, `phase`, `device`: The peak on the rank's default device.
        - `excess_bytes`: The peak minus the median peak.
        - `outlier`: Whether the peak is more than 5% from the median.
        - `category`, `module`: Where an outlier differs most from the median.
        - `<category>_bytes`: The bytes of each category at the peak.
        - `out_of_memory`: Whether the rank ran out of memory.
        - `path`, `error`: The file, and why it could not be read. That does not raise.

    Raises:
        InputError: If there are no files.
    """
    files = _rank_files(paths)
    with log.stage(f"reading the files of {len(files):,} ranks"), progress_bar("Comparing"):
        summaries = _gather(files, executor) if executor else _gather_locally(files)
    return ReadableFrame._of(ranks.compare(summaries))


def _rank_files(paths: StrPath | Iterable[StrPath]) -> list[str]:
    files = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(os.path.expanduser(given))
        inside = (each for each in path.glob("[!.]*") if each.is_file())
        files += (
            sorted(inside, key=lambda each: (len(each.name), each.name))
            if path.is_dir()
            else [path]
        )
    if not files:
        raise InputError("There are no files to compare. Give each rank's file, or their folder.")
    return [os.path.abspath(file) for file in files]  # a worker has its own working directory


def _summarize_rank(path: str) -> ranks.RankSummary:
    try:
        return ranks.summarize(path, _load(path)._table)
    except MemprofError as error:
        return ranks.RankSummary(path, error=str(error))


def _gather(files: list[str], executor: Executor) -> list[ranks.RankSummary]:
    summaries: list[ranks.RankSummary] = []
    tasks = [executor.submit(_summarize_rank, file) for file in files]
    for file, task in zip(files, tasks, strict=True):
        done = len(summaries)
        progress.report(f"{done:,} of {len(files):,} ranks read", done, len(files), not done)
        try:
            summaries.append(task.result())
        except Exception as error:  # a crashed worker must affect only its own row
            summaries.append(ranks.RankSummary(file, error=f"{_TASK_FAILED}{error!r}"))
    return summaries


def _gather_locally(files: list[str]) -> list[ranks.RankSummary]:
    # Forking spares scripts a __main__ guard, but is safe only on Linux.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")

    def run(batch: list[str]) -> list[ranks.RankSummary]:
        with ProcessPoolExecutor(min(len(batch), os.cpu_count() or 1, 8), context) as pool:
            return _gather(batch, pool)

    # A killed worker fails every task of its pool, so each failed task is retried in its own pool.
    return [
        run([each.path])[0] if _TASK_FAILED in (each.error or "") else each for each in run(files)
    ]
