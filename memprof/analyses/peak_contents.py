"""The largest tensors, modules and source lines of a peak, as its summary lists them."""

from collections import Counter
from itertools import islice
from typing import NamedTuple

import pandas as pd

from memprof.analyses.modules import module_classes
from memprof.analyses.peak import Peak
from memprof.trace.names import MISSING

_MAX_ROWS, _MAX_TENSORS = 3, 10_000


class EqualTensors(NamedTuple):
    """Tensors that differ only in where they are used, as those of repeated layers do."""

    bytes: int  # of each
    dtype: str
    shape: tuple[int, ...]
    category: str
    number: int


class PeakContents(NamedTuple):
    """Each part has its largest few entries, largest first."""

    tensors: list[EqualTensors]
    modules: "pd.Series[int]"
    classes: dict[str, str]  # the class of each module whose name is only a number
    parents: set[str]  # the modules whose submodules have memory, which their sizes leave out
    lines: "pd.Series[int]"
    # For each line in a library, the line of the user's code that led to most of its memory.
    callers: dict[str, str]


def contents_of(peak: Peak) -> PeakContents:
    modules = peak.by("module", fold=True)
    if not all(name.strip("*.") for name in modules.index[:4]):  # a bare Sequential folds to `*`
        modules = peak.by("module")
    lines, pairs = _largest(peak.by("source")), peak.by("source", "caller")
    callers = {line: pairs[line].index[0] for line in lines.index}
    largest = _largest(modules)
    return PeakContents(
        tensors=_largest_tensors(peak),
        modules=largest,
        parents={
            name
            for name in largest.index
            if any(other.startswith(f"{name}.") for other in modules.index)
        },
        classes=module_classes(peak._table),
        lines=lines,
        callers={line: each for line, each in callers.items() if each not in (MISSING, line)},
    )


def _largest(sizes: "pd.Series[int]") -> "pd.Series[int]":
    return sizes.drop(MISSING, errors="ignore").head(_MAX_ROWS)


def _largest_tensors(peak: Peak) -> list[EqualTensors]:
    rows = peak.allocations.head(_MAX_TENSORS).dropna(subset="shape")
    counts = Counter(
        zip(rows["bytes"], rows["dtype"], rows["shape"], rows["category"], strict=True)
    )
    return [EqualTensors(*kind, number) for kind, number in islice(counts.items(), _MAX_ROWS)]
