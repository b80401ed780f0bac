"""The results of analyses, in words and small tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import pandas as pd

from memprof.trace.names import MISSING, TOTAL
from memprof.units import format_duration, format_size
from memprof.views.document import Beside, Listing, Paragraph, Part, Table, shortened
from memprof.views.verdict import qualified

if TYPE_CHECKING:
    from memprof.analyses.budget import Check
    from memprof.analyses.explain import Explanation
    from memprof.analyses.fragmentation import Fragmentation
    from memprof.analyses.oom import OutOfMemory
    from memprof.analyses.path import Step
    from memprof.analyses.peak import Peak

_SIZE_COLUMNS = ("bytes", "before", "after", "change", "bytes_per_step")
_SIGNED_COLUMNS = ("change", "excess_bytes")
_NAME_WIDTH = 58
_COSTS = {"free": "Free", "time": "Costs time", "training": "Changes training"}
_MOST_ROWS, _MOST_TENSORS = 3, 10_000
NO_PATH = (
    "This allocation is not in the data-flow graph: it is inferred or predicted, or its source has "
    "no tensor ids. memprof.record() and `memprof run` record them."
)


def notes(sentences: Sequence[str]) -> list[Part]:
    return [Paragraph("Note:", sentence) for sentence in sentences]


def headline(found: Peak, others: dict[str, int] | None = None) -> Paragraph:
    kind = qualified("peak", found.is_predicted, found.is_simulated).capitalize()
    when = [f"in the {found.phase} phase"] if found.phase not in (None, "other") else []
    when += [f"{'of' if when else 'in'} step {found.step}"] if found.step is not None else []
    rest = ", ".join(f"{device} {format_size(size)}" for device, size in (others or {}).items())
    lead = f"{kind} {format_size(found.bytes)} on {found.device}"
    return Paragraph(lead, " ".join([*when, *([f"(also {rest})"] if rest else [])]))


def peak(
    found: Peak, classes: dict[str, str] | None, others: dict[str, int] | None = None
) -> list[Part]:
    """`classes` are for the modules whose names do not say what they are."""
    modules = found.by("module", fold=True)
    if not all(name.strip("*.") for name in modules.index[:4]):  # a bare Sequential folds to `*`
        modules = found.by("module")
    modules = modules.drop(MISSING, errors="ignore").head(_MOST_ROWS)
    modules = modules.rename({name: f"{name} ({each})" for name, each in (classes or {}).items()})
    beside = [
        each for each in (_largest(found), shares("top modules", modules, found.bytes)) if each.rows
    ]
    categories, lines = _categories(found), _top_lines(found)
    return [headline(found, others), Beside(categories, beside), *([lines] if lines.rows else [])]


def _categories(found: Peak) -> Table:
    return shares("category", found.by("category"), found.bytes, found.partial_categories)


def _largest(found: Peak) -> Table:
    """Tensors that differ only in their layer share a row."""
    rows = found.allocations.head(_MOST_TENSORS).dropna(subset="shape")
    alike = Counter(
        zip(*(rows[name] for name in ("bytes", "dtype", "shape", "category")), strict=True)
    )
    listed = [
        (f"{dtype} {list(shape)}", category, f"{count} x " * (count > 1) + format_size(size))
        for (size, dtype, shape, category), count in islice(alike.items(), _MOST_ROWS)
    ]
    return Table(("largest tensors", "", "size"), listed, "llr")


def _top_lines(found: Peak) -> Table:
    """Beside a library's line stands the user's own that led to most of its memory."""
    lines = found.by("source").drop(MISSING, errors="ignore").head(_MOST_ROWS)
    table, pairs = shares("top lines", lines, found.bytes), found.by("source", "caller")
    callers = [next(iter(pairs[line].index)) for line in lines.index]
    beside = [
        "" if c in (MISSING, line) else c for line, c in zip(lines.index, callers, strict=True)
    ]
    if not any(beside):
        return table
    rows = [
        (*row, shortened(c, _NAME_WIDTH // 2)) for row, c in zip(table.rows, beside, strict=True)
    ]
    return Table((*table.header, "called from"), rows, table.align + "l")


def shares(title: str, sizes: pd.Series[int], whole: int, partial: Sequence[str] = ()) -> Table:
    rows = [
        (
            shortened(str(name).replace("_*", ""), _NAME_WIDTH),
            "at least " * (name in partial) + format_size(size),
            f"{size / max(whole, 1):.0%}",
        )
        for name, size in sizes.items()
    ]
    return Table((title, "size", "share"), rows, "lrr")


def out_of_memory(found: OutOfMemory) -> list[Part]:
    size = (
        "an unknown amount" if found.requested_bytes is None else format_size(found.requested_bytes)
    )
    place = _place(found.op or "the program", found.module, found.source)
    times = f" (the last of {found.count} failures)" if found.count > 1 else ""
    return [
        Paragraph(f"Out of memory on {found.device}:", f"{place} asked for {size}{times}."),
        Paragraph("", found.verdict),
        shares("alive then", found.alive, found.allocated_bytes, found.partial_categories),
    ]


def explanation(found: Explanation) -> list[Part]:
    tensor = f", {found.dtype} {list(found.shape)}" if found.shape is not None else ""
    made = _place(found.op, found.module, found.source)
    if found.start_ns is None:
        made = " ".join(filter(None, ["before the window", made]))
    used = _place(found.last_use_op, None, found.last_use_source)
    freed = "freed" if found.end_ns is not None else "still alive at the end,"
    lines = {
        "category": f"{found.category}: {found.reason}",
        "made": made if found.op is None else f"by {made}" if found.start_ns else made,
        "called from": found.caller != found.source and found.caller,
        "last use": used or ("none" if found.last_use_ns else "not in this trace"),
        "waits for": found.waits_for,
        "holder": found.holder,
        "held": found.held_ns is not None
        and f"{freed} {format_duration(found.held_ns)} after its last use",
    }
    lead = f"Allocation {found.allocation_id}:"
    return [
        Paragraph(lead, f"{format_size(found.bytes)} on {found.device}{tensor}"),
        Table(("", ""), [(name, text) for name, text in lines.items() if text], "ll"),
        *(path(found.path) if len(found.path) > 1 else []),
    ]


def path(steps: Sequence[Step]) -> list[Part]:
    if not steps:
        return [Paragraph("", NO_PATH)]
    rows = [(step.link or "path", step.name, about(step)) for step in steps]
    return [Table(("", "", ""), rows, "lll")]


def about(step: Step) -> str:
    if step.key is None:
        return _place(None, step.module, step.source)
    return f"{step.category}, version {step.version}" if step.version else str(step.category)


def fragmentation(found: Fragmentation) -> list[Part]:
    fullest = found.timeline.iloc[int(found.timeline["allocated"].to_numpy().argmax())]
    most = format_size(int(found.timeline["reserved"].max()))
    sizes = f"{format_size(fullest['allocated'])} allocated of {format_size(fullest['reserved'])}"
    parts: list[Part] = [
        Paragraph(
            f"At the peak on {found.device}:", f"{sizes} reserved. The most reserved is {most}."
        )
    ]
    if found.largest_free_block is None or found.pinned is None:
        return [*parts, *notes(["Free blocks and pinned segments need an allocator snapshot."])]
    parts.append(Paragraph("Largest free block at the end:", format_size(found.largest_free_block)))
    if len(found.pinned):
        parts.append(Paragraph("", f"{len(found.pinned)} small allocation(s) pin large segments."))
        parts.append(frame(found.pinned.head(8).reset_index()))
    return parts


def suggestions(table: pd.DataFrame) -> list[Part]:
    parts: list[Part] = []
    for number, row in enumerate(table.to_dict("records"), 1):
        saved, reserved = row["saved_bytes"], row["reserved_bytes"]
        effect = f"{'Saves' if saved >= 0 else 'Adds'} {format_size(abs(saved))}"
        effect += f", for a peak of {format_size(row['peak_bytes'])}"
        effect += f" ({format_size(reserved)} reserved)" if reserved else ""
        effect += {True: ", which fits", False: ", which does not fit", None: ""}[row.get("fits")]
        effect += f". {_COSTS[row['cost']]}"
        effect += f": recomputes {format_duration(row['cost_ns'])} a step" if row["cost_ns"] else ""
        title = f"{number}. {row['change'][:1].upper()}{row['change'][1:]}."
        parts += [
            Paragraph(title, f"{effect}."),
            Listing(row["code"], number > 1 and row.get("fits") is False),
        ]
    if not parts:
        parts.append(Paragraph("", "No change that can be predicted lowers the peak by 1%."))
    return parts + notes(table.attrs.get("notes", ()))


def checks(results: Sequence[Check]) -> list[Part]:
    parts: list[Part] = []
    for each in results:
        size, subject = (
            each.bytes,
            "The peak" if each.name == TOTAL else f"The {each.name} peak",
        )
        verdict = "within" if each.passed else f"{format_size(size - each.limit)} over"
        limit = f"{verdict} the limit of {format_size(each.limit)}"
        text = f"{subject} on {each.peak.device} is {format_size(size)}, {limit}."
        parts.append(Paragraph("Passed:" if each.passed else "Failed:", text))
        if not each.passed:
            parts.append(_categories(each.peak))
            parts.append(shares("top lines", each.peak.by("source").head(5), each.peak.bytes))
    return parts


def frame(table: pd.DataFrame) -> Table:
    names = [str(name) for name in table.columns]
    is_size = [name in _SIZE_COLUMNS or name.endswith("_bytes") for name in names]

    def cell(value: Any, name: str, sized: bool) -> str:
        if pd.isna(value):
            return ""
        return format_size(value, signed=name in _SIGNED_COLUMNS) if sized else str(value)

    rows = [list(map(cell, row, names, is_size)) for row in table.itertuples(index=False)]
    header = [name.removesuffix("_bytes").replace("_", " ") for name in names]
    return Table(header, rows, "".join("r" if sized else "l" for sized in is_size))


def _place(op: str | None, module: str | None, source: str | None) -> str:
    return " ".join(filter(None, [op, module and f"in {module}", source and f"at {source}"]))
