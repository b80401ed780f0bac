"""What a peak is made of."""

from __future__ import annotations

from collections import Counter
from itertools import islice
from typing import TYPE_CHECKING

from memprof.trace.names import MISSING
from memprof.units import format_size
from memprof.views.common import NAME_WIDTH, shares
from memprof.views.document import Paragraph, Part, SideBySide, Table, shortened
from memprof.views.verdict import qualified

if TYPE_CHECKING:
    from memprof.analyses.peak import Peak

_MAX_ROWS, _MAX_TENSORS = 3, 10_000


def headline(found: Peak, others: dict[str, int] | None = None) -> Paragraph:
    kind = qualified("peak", found.is_predicted, found.is_simulated).capitalize()
    when = [f"in the {found.phase} phase"] if found.phase not in (None, "other") else []
    when += [f"{'of' if when else 'in'} step {found.step}"] if found.step is not None else []
    rest = ", ".join(f"{device} {format_size(size)}" for device, size in (others or {}).items())
    lead = f"{kind} {format_size(found.bytes)} on {found.device}"
    when += [f"(also {rest})"] if rest else []
    within = f"Within {found.part}: " if found.part else ""
    return Paragraph(within + lead, " ".join(when))


def peak_parts(
    found: Peak, classes: dict[str, str] | None, others: dict[str, int] | None = None
) -> list[Part]:
    """Returns the headline and the tables of a peak.

    `classes` has the class of each module whose name is only a number, and `others` the peak of
    each other device.
    """
    modules = found.by("module", fold=True)
    if not all(name.strip("*.") for name in modules.index[:4]):  # a bare Sequential folds to `*`
        modules = found.by("module")
    modules = modules.drop(MISSING, errors="ignore").head(_MAX_ROWS)
    modules = modules.rename({name: f"{name} ({each})" for name, each in (classes or {}).items()})
    beside = [
        each for each in (_largest(found), shares("top modules", modules, found.bytes)) if each.rows
    ]
    lines = _top_lines(found)
    return [
        headline(found, others),
        SideBySide(categories(found), beside),
        *([lines] if lines.rows else []),
    ]


def categories(found: Peak) -> Table:
    return shares("category", found.by("category"), found.bytes, found.partial_categories)


def _largest(found: Peak) -> Table:
    """Returns a table of the largest tensors. Tensors that differ only in their layer share a
    row."""
    rows = found.allocations.head(_MAX_TENSORS).dropna(subset="shape")
    counts = Counter(
        zip(*(rows[name] for name in ("bytes", "dtype", "shape", "category")), strict=True)
    )
    listed = [
        (f"{dtype} {list(shape)}", category, f"{count} x " * (count > 1) + format_size(size))
        for (size, dtype, shape, category), count in islice(counts.items(), _MAX_ROWS)
    ]
    return Table(("largest tensors", "", "size"), listed, "llr")


def _top_lines(found: Peak) -> Table:
    """Returns a table of the top source lines. A line in a library is shown with the line of user
    code that led to most of its memory."""
    lines = found.by("source").drop(MISSING, errors="ignore").head(_MAX_ROWS)
    table, pairs = shares("top lines", lines, found.bytes), found.by("source", "caller")
    callers = [next(iter(pairs[line].index)) for line in lines.index]
    beside = [
        "" if c in (MISSING, line) else c for line, c in zip(lines.index, callers, strict=True)
    ]
    if not any(beside):
        return table
    rows = [
        (*row, shortened(c, NAME_WIDTH // 2)) for row, c in zip(table.rows, beside, strict=True)
    ]
    return Table((*table.header, "called from"), rows, table.align + "l")
