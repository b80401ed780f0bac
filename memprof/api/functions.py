"""The package's public functions."""

import multiprocessing
import os
import sys
from collections.abc import Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from memprof import inference
from memprof.analyses import diff as comparing
from memprof.analyses import ranks
from memprof.analyses.groups import Grouping
from memprof.api import loading
from memprof.api.edits import from_saved, labelled_estimates
from memprof.api.profile import By, Device, MemoryProfile
from memprof.errors import FileError, InputError, MemprofError
from memprof.files import StrPath, readable
from memprof.readers.streams import Progress
from memprof.trace.collector import collector_paused
from memprof.views.progress import progress_bar

if TYPE_CHECKING:
    import torch

_LOST = "its task failed: "


def categorize(
    result: Any, model: "torch.nn.Module | None" = None, strict: bool = True
) -> MemoryProfile:
    """Labels the memory of a finished profiler, of its raw `kineto_results`, or of a file.

    `model` gives modules and parameters their real names. With `strict=False`, only
    `profile_memory=True` is required, and `notes` says what is lost.
    """
    if isinstance(result, str | os.PathLike):
        if model is not None:
            raise InputError("model= needs a live profiler: a file cannot be matched to objects.")
        return load(result)
    if not any(hasattr(result, name) for name in ("profile_memory", "experimental_event_tree")):
        raise InputError(
            f"categorize takes a finished torch profiler, its kineto_results or a path, not "
            f"{type(result).__name__}. Record one with `with memprof.record() as recording:`."
        )
    from memprof.readers.live import result as live
    from memprof.readers.live import rpc

    with collector_paused():
        trace = rpc.read(result) if rpc.is_legacy(result) else live.read(result, model, strict)
        return MemoryProfile(inference.build(trace))


def load(path: StrPath) -> MemoryProfile:
    """Opens a .memprof file, a Chrome trace, an allocator snapshot or a timeline export."""
    with progress_bar(f"Reading {os.path.basename(str(path))}") as progress:
        return _load(path, progress)


def _load(path: StrPath, progress: Progress | None) -> MemoryProfile:
    with collector_paused():
        trace, edits = loading.read(path, progress)
        whole = inference.build(trace, labelled_estimates(edits))
        whole = replace(whole, name=readable(Path(path).name))
    try:
        return MemoryProfile(whole, from_saved(whole, edits))
    except (KeyError, TypeError, ValueError, MemprofError) as error:
        raise FileError(f"{path}: its saved edits are damaged ({error}). Copy it again.") from error


def record(**profiler_options: Any) -> "torch.profiler.profile":
    """A `torch.profiler.profile` with the needed flags on, which also lists the live tensors."""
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
    """Bytes for each group at each run's own peak, and the change."""
    grouping = Grouping.of(by, depth, fold)
    old, new = (each if isinstance(each, MemoryProfile) else load(each) for each in (before, after))
    return comparing.diff(old.peak(device), new.peak(device), grouping)


def compare_ranks(
    paths: StrPath | Iterable[StrPath], executor: Executor | None = None
) -> pd.DataFrame:
    """A row for each rank's file, or for each file in a folder, naming where outliers differ.

    Each file is read in a task of its own, by `executor` or else by local processes.
    """
    files = _rank_files(paths)
    summaries = _gather(files, executor) if executor else _gather_locally(files)
    return ranks.compare(summaries)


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
        return ranks.summarize(path, _load(path, None)._table)
    except MemprofError as error:
        return ranks.RankSummary(path, error=str(error))


def _gather(files: list[str], executor: Executor) -> list[ranks.RankSummary]:
    summaries = []
    tasks = [executor.submit(_summarize_rank, file) for file in files]
    for file, task in zip(files, tasks, strict=True):
        try:
            summaries.append(task.result())
        except Exception as error:  # a lost worker must cost no more than its own row
            summaries.append(ranks.RankSummary(file, error=f"{_LOST}{error!r}"))
    return summaries


def _gather_locally(files: list[str]) -> list[ranks.RankSummary]:
    # Forking spares scripts a __main__ guard, but is safe only on Linux.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")

    def run(batch: list[str]) -> list[ranks.RankSummary]:
        with ProcessPoolExecutor(min(len(batch), os.cpu_count() or 1, 8), context) as pool:
            return _gather(batch, pool)

    # A worker that is killed takes its pool's other tasks with it, so those get a pool each.
    return [run([each.path])[0] if _LOST in (each.error or "") else each for each in run(files)]
