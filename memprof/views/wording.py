"""The results of analyses, in words and small tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from memprof.trace import Category
from memprof.trace.names import MISSING, TOTAL
from memprof.units import format_duration, format_size
from memprof.views.document import Paragraph, Part, Table, shortened

if TYPE_CHECKING:
    from memprof.analyses.budget import Check
    from memprof.analyses.explain import Explanation
    from memprof.analyses.fragmentation import Fragmentation
    from memprof.analyses.oom import OutOfMemory
    from memprof.analyses.path import Step
    from memprof.analyses.peak import Peak
    from memprof.analyses.summary import Summary

_SIZE_COLUMNS = ("bytes", "before", "after", "change", "bytes_per_step")
_SIGNED_COLUMNS = ("change", "excess_bytes")
_NAME_WIDTH = 58
NO_PATH = (
    "This allocation is not in the data-flow graph: it is inferred or predicted, or its source has "
    "no tensor ids. memprof.record() and `memprof run` record them."
)


def summary(found: Summary) -> list[Part]:
    if found.peak is None:
        usage = found.usage if found.usage is not None else pd.DataFrame()
        return [
            frame(usage[["allocated_bytes", "count"]].head(20).reset_index()),
            *notes(found.notes),
        ]
    lead, *parts = peak(found.peak, found.other_peaks)
    return [lead, *higher_peak(found), *parts, *warnings(found), *notes(found.notes)]


def higher_peak(found: Summary) -> list[Part]:
    if found.peak is None or found.run_peak is None:
        return []
    whole, recorded = format_size(found.run_peak), format_size(found.peak.bytes)
    if found.run_peak <= found.peak.bytes or whole == recorded:
        return []
    return [Paragraph(f"The whole run reached {whole},", "outside what was recorded.")]


def warnings(found: Summary) -> list[Part]:
    parts: list[Part] = list(out_of_memory(found.oom)[:2]) if found.oom else []
    if found.leaks is not None:
        for row in found.leaks.head(2).to_dict("records"):
            gain = format_size(row["bytes_per_step"])
            parts.append(
                Paragraph("Leak:", f"{gain} a step of {row['category']} from {row['source']}")
            )
        if len(found.leaks) > 2:
            total = format_size(int(found.leaks["bytes_per_step"].sum()))
            parts.append(
                Paragraph("Leaks in all:", f"{total} a step, from {len(found.leaks)} places")
            )
    if found.idle is not None and found.peak and (found.idle * 1000 >= found.peak.bytes).any():
        (category, source, op), size = found.idle.index[0], int(found.idle.iloc[0])
        made = "from before the recording" if source == MISSING else f"made by {op} at {source}"
        what = "last step's gradients" if category == Category.GRADIENT else f"{category} {made}"
        parts.append(
            Paragraph("Held at the peak, never used again:", f"{format_size(size)} of {what}")
        )
    return parts


def notes(sentences: Sequence[str]) -> list[Part]:
    return [Paragraph("Note:", sentence) for sentence in sentences]


def headline(found: Peak, others: dict[str, int] | None = None) -> Paragraph:
    kind = "Predicted peak" if found.is_predicted else "Peak"
    when = [f"in the {found.phase} phase"] if found.phase not in (None, "other") else []
    when += [f"{'of' if when else 'in'} step {found.step}"] if found.step is not None else []
    rest = ", ".join(f"{device} {format_size(size)}" for device, size in (others or {}).items())
    lead = f"{kind} {format_size(found.bytes)} on {found.device}"
    return Paragraph(lead, " ".join([*when, *([f"(also {rest})"] if rest else [])]))


def peak(found: Peak, others: dict[str, int] | None = None) -> list[Part]:
    parts: list[Part] = [
        headline(found, others),
        shares("category", found.by("category"), found.bytes),
    ]
    modules = found.by("module", fold=True)
    if not all(name.strip("*.") for name in modules.index[:4]):  # a bare Sequential folds to `*`
        modules = found.by("module")
    for title, sizes in (("module", modules), ("line", found.by("source"))):
        named = sizes.drop(MISSING, errors="ignore").head(3)
        if len(named):
            parts.append(shares(f"top {title}s", named, found.bytes))
    return parts


def shares(title: str, sizes: pd.Series[int], whole: int) -> Table:
    rows = [
        (
            shortened(str(name).replace("_*", ""), _NAME_WIDTH),
            format_size(size),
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
        shares("alive then", found.alive, found.allocated_bytes),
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
        "last use": used or ("none" if found.last_use_ns else "not in this trace"),
        "waits for": found.waits_for,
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
        saved = row["saved_bytes"]
        effect = f"{'saves' if saved >= 0 else 'adds'} {format_size(abs(saved))}"
        effect += f", for a peak of {format_size(row['peak_bytes'])}"
        effect += f"; recomputes {format_duration(row['cost_ns'])} a step" if row["cost_ns"] else ""
        effect += {True: "; fits", False: "; does not fit", None: ""}[row.get("fits")]
        parts += [
            Paragraph(f"{number}. {row['change']}:", effect),
            *(Paragraph("", line, is_code=True) for line in row["code"].splitlines()),
        ]
    return parts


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
            parts.append(shares("category", each.peak.by("category"), each.peak.bytes))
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
