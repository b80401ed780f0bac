"""The interactive report: one HTML file with its scripts, styles and data inside."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from dataclasses import dataclass
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

import pandas as pd

from memprof.trace import Category, Phase
from memprof.trace.edits import gap_name
from memprof.trace.names import MISSING, OTHERS, ROOT_MODULE, Made
from memprof.units import SIZE_FORMATS
from memprof.views import palette
from memprof.views.common import IN_GAP, important_notes, minor_notes
from memprof.views.document import Paragraph, Part, as_html, printable, shortened
from memprof.views.peak import headline
from memprof.views.suggestions import plan_parts, suggestion_parts
from memprof.views.summary import finding_parts, higher_peak, verdict_parts
from memprof.views.verdict import capacity_name, order_of_events, qualified

if TYPE_CHECKING:
    from memprof.analyses.capacity import Capacity
    from memprof.analyses.report_data import Digest
    from memprof.predict.summary import Summary

GROUPINGS = ("category", "module", "holder", "phase", "source", "op")
_SCRIPTS = ("data.js", "dom.js", "marks.js", "chart.js", "table.js", "trees.js", "main.js")
_MAX_TEXT_LENGTH = 200
_MADE = {Made.BEFORE_RECORDING: "before the recording", Made.IN_GAP: IN_GAP}

# What each group of the chart means, for a reader without the docs.
_OTHERS_DESCRIPTION = {OTHERS: "the smaller groups together"}
_DESCRIPTIONS: dict[str, dict[str, str]] = {
    "category": {
        Category.UNTRACED: "counted by the allocator, but no event describes it",
        Category.PARAMETER: "a weight, trained or frozen",
        Category.BUFFER: "other persistent state of the model, such as running statistics",
        Category.OPTIMIZER_STATE: "kept by the optimizer from one step to the next",
        Category.GRADIENT: "the .grad of a weight",
        Category.COMMUNICATION: "DDP's buckets, and the weights that FSDP gathers",
        Category.INPUT: "the batch, and the data that it is taken from",
        Category.ACTIVATION: "a result of a forward pass, often saved for backward",
        Category.AUTOGRAD_DETAIL: "other memory of backward, such as intermediate gradients",
        Category.TEMPORARY: "scratch memory of one operator or update, and library workspaces",
        Category.UNKNOWN: "no rule applies",
    },
    "module": {
        MISSING: "made outside any module, or while nothing was recorded",
        ROOT_MODULE: "belongs to the root module, and not to one of its layers",
        **_OTHERS_DESCRIPTION,
    },
    "holder": {
        MISSING: "no holder was found: it was short-lived, or held inside torch",
        **_OTHERS_DESCRIPTION,
    },
    "source": {MISSING: "made with no stack, or while nothing was recorded", **_OTHERS_DESCRIPTION},
    "op": {
        MISSING: "made outside any operator, or while nothing was recorded",
        **_OTHERS_DESCRIPTION,
    },
    "phase": {
        MISSING: "made while nothing was recorded, or the file has no phases",
        Phase.OTHER: "made outside forward, backward and the optimizer step",
    },
}
_NO_HOLDERS = {MISSING: "this recording has no holders; record it again with memprof to find them"}
_NO_MODULES = (
    "This trace has no module names. Snapshots, timeline files, traces without with_stack=True "
    "and runs that call no module lack them. memprof.record() and `memprof run` record them."
)


@dataclass(frozen=True, eq=False)
class DevicePage:
    digest: Digest
    summary: Summary
    suggestions: pd.DataFrame | str  # or the reason that there are none
    gaps: list[int]  # the time from each moment to the next
    failures: list[int]
    reserved: list[tuple[int, int]]  # a time, and the reserved bytes from then on
    capacity: Capacity | None
    shows_capacity: bool  # whether the y axis reaches it at first
    texts: list[str | None]
    kinds: dict[str, list[int]]  # for each column of the digest's kinds, positions in `texts`
    frames: list[tuple[str, int, str]]  # the file, line and function of each stack frame


@dataclass(frozen=True, eq=False)
class Page:
    """Times count from the start. A span is a name, a start and an end."""

    name: str | None
    first: int  # the index of the device that the page opens on
    by: str
    devices: list[DevicePage]
    duration: int
    phases: list[tuple[str, int, int]]
    steps: list[tuple[int, int, int]]
    script_steps: dict[int, int]  # each step's number among all of the script's steps
    unrecorded: list[tuple[int, int, int]]
    scopes: list[tuple[str, int, int, int]]  # each span also has its nesting depth
    classes: dict[str, str]  # the class of each module whose name is only a number
    is_simulated: bool
    has_clock: bool
    has_modules: bool
    has_holders: bool


def as_page(page: Page) -> str:
    data = {
        **vars(page),
        "notTime": order_of_events(page.is_simulated),
        "sizeFormats": [each._asdict() for each in SIZE_FORMATS],
        "made": _MADE,
        "unrecorded": [(gap_name(steps), *span, steps) for steps, *span in page.unrecorded],
        "devices": [_device(each, page.has_modules) for each in page.devices],
        "scopes": [(_text(name), *rest) for name, *rest in page.scopes],
        "meanings": _DESCRIPTIONS | ({} if page.has_holders else {"holder": _NO_HOLDERS}),
        "colours": {
            "category": palette.CATEGORY_COLOURS,
            "phase": palette.PHASE_COLOURS,
            "groups": palette.GROUP_COLOURS,
            "own": palette.OWN_LABEL_COLOURS,
            "greys": palette.GREYS,
            "onDark": palette.ON_DARK,
        },
    }
    script = "\n".join(
        [f"/* uPlot\n{_asset('vendor/uPlot.LICENSE')}*/", _asset("vendor/uPlot.iife.min.js")]
        + [_asset(name) for name in _SCRIPTS]
    )
    return Template(_asset("report.html")).substitute(
        name=html.escape(printable(page.name or "A recording")),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_asset("vendor/uPlot.min.css") + _asset("report.css"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return files("memprof.views").joinpath("page", *name.split("/")).read_text(encoding="utf-8")


def _text(text: str) -> str:
    return printable(shortened(text, _MAX_TEXT_LENGTH))


def _device(device: DevicePage, has_modules: bool) -> dict[str, Any]:
    found, summary, table = device.digest, device.summary, device.suggestions
    lead = [headline(summary.peak, summary.other_peaks)] if summary.peak else []
    page_notes = [*[_NO_MODULES] * (not has_modules), *_merge_notes(found)]
    fixes: list[Part] = (
        [Paragraph("No predictions.", table)] if isinstance(table, str) else suggestion_parts(table)
    )
    texts = (MISSING if text is None else text or ROOT_MODULE for text in device.texts)
    answer = [*verdict_parts(summary), *lead, *higher_peak(summary)]
    is_predicted = summary.peak is not None and summary.peak.is_predicted
    is_simulated = summary.peak is not None and summary.peak.is_simulated
    capacity = device.capacity and {
        "name": _text(capacity_name(device.capacity)),
        "bytes": device.capacity.bytes,
        "isShown": device.shows_capacity,
    }
    return {
        "name": found.device,
        "headline": as_html(answer[:1]),
        "plan": as_html([] if isinstance(table, str) else plan_parts(table)),
        "verdict": as_html(answer[1:]),
        "important": as_html(important_notes(summary.notes)),
        "findings": as_html(finding_parts(summary)),
        "notes": as_html(minor_notes(summary.notes, more=page_notes)),
        "fixes": as_html(fixes),
        "atLeast": summary.peak.partial_categories if summary.peak else [],
        "axis": qualified("memory", is_predicted, is_simulated).capitalize(),
        "gaps": device.gaps,
        "hasEveryMoment": len(found.time) == found.all_moments,
        "peak": found.peak,
        "runPeak": summary.run_peak or 0,
        "failures": device.failures,
        "reserved": device.reserved,
        "capacity": capacity,
        "texts": list(map(_text, texts)),
        "kinds": device.kinds,
        "made": found.made.tolist(),
        "brief": found.is_brief.astype(int).tolist(),
        "stacks": found.stacks.tolist(),
        "callers": found.frames.parent.tolist(),
        "frames": [_text(f"{file}:{line} in {function}") for file, line, function in device.frames],
        "members": found.members.tolist(),
        "largestOfUnequal": _largest_of_unequal(found),
        "rows": {
            name: getattr(found, name).tolist()
            for name in ("kind", "first", "stop", "bytes", "count", "id")
        },
    }


def _largest_of_unequal(found: Digest) -> dict[int, int]:
    """Returns the largest size in each row whose tensors differ in size. Few rows are like that."""
    (rows,) = (found.largest * found.count != found.bytes).nonzero()
    return dict(zip(rows.tolist(), found.largest[rows].tolist(), strict=True))


def _merge_notes(found: Digest) -> list[str]:
    notes = []
    if len(found.time) < found.all_moments:
        notes.append(
            f"This page keeps {len(found.time):,} of {found.all_moments:,} moments, with the exact "
            f"peak among them, and merges {found.all_allocations:,} allocations into "
            f"{len(found.kind):,} rows. What is listed at each kept moment adds up exactly."
        )
    if found.unnamed:
        notes.append(
            f"{found.unnamed:,} small allocations show only their category, phase and module."
        )
    return notes
