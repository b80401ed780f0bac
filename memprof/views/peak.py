"""What a peak is made of."""

from __future__ import annotations

from typing import TYPE_CHECKING

from memprof.units import format_size
from memprof.views.common import NAME_WIDTH, shares
from memprof.views.document import Paragraph, Part, SideBySide, Table, shortened
from memprof.views.verdict import qualified

if TYPE_CHECKING:
    from memprof.analyses.peak import Peak
    from memprof.analyses.peak_contents import PeakContents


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
    found: Peak, contents: PeakContents, others: dict[str, int] | None = None
) -> list[Part]:
    """Returns the headline and the tables of a peak. `others` has the peak of each other device."""
    names = {name: f"{name} ({each})" for name, each in contents.classes.items()}
    names |= {name: f"{names.get(name, name)} itself" for name in contents.parents}
    modules = shares("top modules", contents.modules.rename(names), found.bytes)
    beside = [each for each in (_largest_tensors(contents), modules) if each.rows]
    lines = _top_lines(contents, found.bytes)
    return [
        headline(found, others),
        SideBySide(categories(found), beside),
        *([lines] if lines.rows else []),
    ]


def categories(found: Peak) -> Table:
    return shares("category", found.by("category"), found.bytes, found.partial_categories)


def _largest_tensors(contents: PeakContents) -> Table:
    rows = [
        (f"{dtype} {list(shape)}", category, f"{number} x " * (number > 1) + format_size(size))
        for size, dtype, shape, category, number in contents.tensors
    ]
    return Table(("largest tensors", "", "size"), rows, "llr")


def _top_lines(contents: PeakContents, whole: int) -> Table:
    table = shares("top lines", contents.lines, whole)
    if not contents.callers:
        return table
    rows = [
        (*row, shortened(contents.callers.get(line, ""), NAME_WIDTH // 2))
        for row, line in zip(table.rows, contents.lines.index, strict=True)
    ]
    return Table((*table.header, "called from"), rows, table.align + "l")
