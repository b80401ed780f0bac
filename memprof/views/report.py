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

from memprof.trace.names import MISSING, ROOT_MODULE
from memprof.views import meanings, palette
from memprof.views.document import Paragraph, Part, as_html, printable, shortened
from memprof.views.peak import headline
from memprof.views.phrases import note_parts
from memprof.views.suggestions import suggestion_parts
from memprof.views.summary import opening, verdicts
from memprof.views.verdict import NOT_TIME

if TYPE_CHECKING:
    from memprof.analyses.digest import Digest
    from memprof.analyses.summary import Summary

GROUPINGS = ("category", "module", "holder", "phase")
_SCRIPTS = ("data.js", "dom.js", "marks.js", "chart.js", "table.js", "trees.js", "main.js")
_LONGEST_TEXT = 200


@dataclass(frozen=True, eq=False)
class DevicePage:
    digest: Digest
    summary: Summary
    suggestions: pd.DataFrame | str  # or why there are none
    gaps: list[int]  # from each moment to the next
    failures: list[int]
    reserved: list[tuple[int, int]]  # a time, and the bytes from then on
    texts: list[str | None]
    kinds: dict[str, list[int]]  # for each column of the digest's kinds, positions in `texts`
    frames: list[tuple[str, int, str]]  # the file, line and function of each of the digest's


@dataclass(frozen=True, eq=False)
class Page:
    """Times count from the start. A span is a name, a start and an end."""

    name: str | None
    first: int  # the device that it opens with
    by: str
    devices: list[DevicePage]
    duration: int
    phases: list[tuple[str, int, int]]
    steps: list[tuple[int, int, int]]
    unrecorded: list[tuple[int, int, int]]
    scopes: list[tuple[str, int, int, int]]  # and a depth
    classes: dict[str, str]  # of the modules that are named by a number
    is_simulated: bool
    has_modules: bool
    has_holders: bool


def as_page(page: Page) -> str:
    data = {
        **vars(page),
        "notTime": NOT_TIME,
        "devices": [_device(each, page.has_modules) for each in page.devices],
        "scopes": [(_text(name), *rest) for name, *rest in page.scopes],
        "meanings": meanings.GROUPS | ({} if page.has_holders else {"holder": meanings.NO_HOLDERS}),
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
    return printable(shortened(text, _LONGEST_TEXT))


def _device(device: DevicePage, has_modules: bool) -> dict[str, Any]:
    found, summary, table = device.digest, device.summary, device.suggestions
    lead = [headline(summary.peak, summary.other_peaks)] if summary.peak else []
    notes = [*summary.notes, *[meanings.NO_MODULES] * (not has_modules), *_merged(found)]
    fixes: list[Part] = (
        [Paragraph("No predictions.", table)] if isinstance(table, str) else suggestion_parts(table)
    )
    texts = (MISSING if text is None else text or ROOT_MODULE for text in device.texts)
    return {
        "name": found.device,
        "headline": as_html([*opening(summary), *lead]),
        "findings": as_html(verdicts(summary)),
        "notes": as_html(note_parts(notes)),
        "fixes": as_html(fixes),
        "atLeast": summary.peak.partial_categories if summary.peak else [],
        "gaps": device.gaps,
        "peak": found.peak,
        "failures": device.failures,
        "reserved": device.reserved,
        "texts": list(map(_text, texts)),
        "kinds": device.kinds,
        "brief": found.is_brief.astype(int).tolist(),
        "stacks": found.stacks.tolist(),
        "callers": found.frames.parent.tolist(),
        "frames": [_text(f"{file}:{line} in {function}") for file, line, function in device.frames],
        "members": found.members.tolist(),
        "rows": {
            name: getattr(found, name).tolist()
            for name in ("kind", "first", "stop", "bytes", "count", "id")
        },
    }


def _merged(found: Digest) -> list[str]:
    said = []
    if len(found.time) < found.all_moments:
        said.append(
            f"This page keeps {len(found.time):,} of {found.all_moments:,} moments, with the exact "
            f"peak among them, and merges {found.all_allocations:,} allocations into "
            f"{len(found.kind):,} rows. What is listed at each kept moment adds up exactly."
        )
    if found.unnamed:
        said.append(
            f"{found.unnamed:,} small allocations show only their category, phase and module."
        )
    return said
