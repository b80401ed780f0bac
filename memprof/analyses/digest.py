"""A device's allocations, few enough for a web page. What is alive at a kept moment is exact."""

from dataclasses import dataclass

import numpy as np

from memprof.analyses.devices import rows_on
from memprof.analyses.timeline import thin, totals
from memprof.ledger import Ledger
from memprof.trace import NONE, Ints
from memprof.trace.columns import group_ids, total

KIND_COLUMNS = ("category", "phase", "module", "op", "source", "shape", "holder")
_MOST_MOMENTS = 30_000
_FIRST_BINS = 4_000


@dataclass(frozen=True, eq=False)
class Digest:
    device: str
    time: Ints
    peak: int  # an index into `time`
    kinds: Ints  # a row of text codes for each distinct set of KIND_COLUMNS
    # One entry for each group of allocations of a kind that are alive at the same kept moments.
    kind: Ints
    first: Ints
    stop: Ints
    bytes: Ints
    count: Ints
    id: Ints  # of the group's first allocation
    all_moments: int
    all_allocations: int
    unnamed: int  # allocations that kept only their category and phase


def digest(ledger: Ledger, device: str, most_rows: int, most_kinds: int) -> Digest:
    rows = rows_on(ledger, device)
    time, level = totals(rows, ledger.start)
    columns = [getattr(rows, name) for name in KIND_COLUMNS]
    kind, examples = group_ids(*columns)
    rank = np.argsort(np.argsort(-total(kind, rows.bytes, len(examples)), kind="stable"))
    unnamed = rank[kind] >= most_kinds
    if unnamed.any():
        columns[2:] = [np.where(unnamed, NONE, column) for column in columns[2:]]
        kind, examples = group_ids(*columns)

    bins = len(time) if len(time) <= _MOST_MOMENTS else _FIRST_BINS
    while True:
        kept = thin(time, level, bins)
        first, stop = np.searchsorted(time[kept], rows.start), np.searchsorted(time[kept], rows.end)
        shown = np.flatnonzero(first < stop)
        group, leaders = group_ids(first[shown], stop[shown], kind[shown])
        if len(leaders) <= most_rows or bins == 1:
            break
        bins = min(bins, _FIRST_BINS) // 2
    leaders = shown[leaders]
    return Digest(
        device=device,
        time=time[kept],
        peak=int(level[kept].argmax()),
        kinds=np.stack([column[examples] for column in columns], axis=1),
        kind=kind[leaders],
        first=first[leaders],
        stop=stop[leaders],
        bytes=total(group, rows.bytes[shown], len(leaders)),
        count=total(group, 1, len(leaders)),
        id=rows.id[leaders],
        all_moments=len(time),
        all_allocations=len(rows),
        unnamed=int(unnamed.sum()),
    )
