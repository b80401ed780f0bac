"""Comparing the peaks of many ranks, from a small summary of each."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from statistics import median_low
from typing import Any

import pandas as pd

from memprof.analyses.dataframes import TEXT
from memprof.analyses.groups import stacking_order
from memprof.analyses.peak import find_peak
from memprof.files import decode_surrogates
from memprof.inference import AllocationTable
from memprof.trace.names import MISSING

_OUTLIER_PERCENT = 5  # of the median peak
_MAX_GROUPS = 5000
_RANK_IN_NAME = re.compile(r"(?:rank|worker)[-_]?(\d{1,9})", re.IGNORECASE)


@dataclass(frozen=True)
class RankSummary:
    path: str
    error: str | None = None
    rank: int | None = None
    device: str | None = None
    phase: str | None = None
    peak: int | None = None
    has_failed: bool = False
    is_simulated: bool = False
    categories: dict[str, int] = field(default_factory=dict)
    modules: dict[tuple[str, str], int] = field(default_factory=dict)  # by category and module


def summarize(path: str, table: AllocationTable) -> RankSummary:
    peak = find_peak(table)
    modules = peak.by("category", "module").head(_MAX_GROUPS)
    return RankSummary(
        path=path,
        rank=table.trace.rank,
        device=peak.device,
        phase=peak.phase,
        peak=peak.bytes,
        has_failed=bool(len(table.ooms)),
        is_simulated=table.is_simulated,
        categories={str(name): size for name, size in peak.by("category").items()},
        modules=dict(zip(modules.index, modules.tolist(), strict=True)),
    )


def compare(summaries: list[RankSummary]) -> pd.DataFrame:
    summaries = [
        replace(
            each,
            path=decode_surrogates(each.path),
            error=each.error and decode_surrogates(each.error),
        )
        for each in summaries
    ]
    read = [each for each in summaries if each.peak is not None]
    median_peak = median_low([each.peak or 0 for each in read]) if read else 0
    medians = _medians([each.categories for each in read])
    module_medians = _medians([each.modules for each in read])
    rows = []
    for rank, each in zip(_ranks(summaries), summaries, strict=True):
        excess = None if each.peak is None else each.peak - median_peak
        is_outlier = bool(excess and abs(excess) * 100 > _OUTLIER_PERCENT * median_peak)
        category = module = None
        if excess and is_outlier:
            sign = 1 if excess > 0 else -1
            differences = _differences(each.categories, medians, sign)
            category = max(differences, key=differences.__getitem__)
            differences = _differences(each.modules, module_medians, sign)
            module = _responsible_module(
                (name, difference)
                for (of, name), difference in differences.items()
                if of == category
            )
        rows.append(
            {
                "rank": rank,
                "peak_bytes": each.peak,
                "excess_bytes": excess,
                "outlier": is_outlier,
                "category": category,
                "module": module,
                "phase": each.phase,
                "device": each.device,
                **{
                    f"{name}_bytes": None if each.error else each.categories.get(name, 0)
                    for name in sorted(medians, key=stacking_order)
                    if name not in ("peak", "excess")
                },
                "path": each.path,
                "error": each.error,
                "out_of_memory": each.has_failed,
            }
        )
    dataframe = pd.DataFrame(rows, dtype=object)
    kinds = {name: "Int64" if name.endswith("_bytes") else TEXT for name in dataframe.columns}
    dataframe = dataframe.astype(
        kinds | {"rank": "int64", "outlier": "bool", "out_of_memory": "bool"}
    )
    dataframe.attrs["is_simulated"] = any(each.is_simulated for each in summaries)
    return dataframe.sort_values("rank", kind="stable", ignore_index=True)


def _ranks(summaries: list[RankSummary]) -> list[int]:
    """Returns each file's rank: from its trace, else from its name, else the lowest unused
    number."""
    named = [_RANK_IN_NAME.search(PurePath(each.path).name) for each in summaries]
    stated = [each.rank for each in summaries]
    in_names = [int(name[1]) if name else None for name in named]
    known = [b if a is None else a for a, b in zip(stated, in_names, strict=True)]
    free = iter(sorted(set(range(len(known))) - set(known)))
    return [next(free) if rank is None else rank for rank in known]


def _medians(tables: list[dict[Any, int]]) -> dict[Any, int]:
    keys = dict.fromkeys(key for sizes in tables for key in sizes)
    return {key: median_low([sizes.get(key, 0) for sizes in tables]) for key in keys}


def _differences(own: Mapping[Any, int], medians: Mapping[Any, int], sign: int) -> dict[Any, int]:
    return {key: sign * (own.get(key, 0) - size) for key, size in medians.items()}


def _responsible_module(differences: Iterable[tuple[str, int]]) -> str:
    """Returns the deepest module that accounts for two thirds of the difference, or else the module
    with the largest share."""
    below: Counter[tuple[str, ...]] = Counter()
    leaves: Counter[str] = Counter({MISSING: 0})
    for module, difference in differences:
        leaves[module] += difference
        parts = tuple(module.split("."))
        for depth in range(len(parts) + 1):
            below[parts[:depth]] += difference
    most = [
        path for path, difference in below.items() if path and difference * 3 >= below[()] * 2 > 0
    ]
    most.sort(key=len)
    return ".".join(most[-1]) if most else leaves.most_common(1)[0][0]
