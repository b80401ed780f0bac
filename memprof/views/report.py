"""The interactive report: one HTML file with its scripts, styles and data inside."""

import base64
import hashlib
import json
from contextlib import suppress
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from memprof.analyses.devices import choose, devices
from memprof.analyses.digest import KIND_COLUMNS, Digest, digest
from memprof.analyses.groups import MISSING, ROOT_MODULE, require_times
from memprof.analyses.squeezing import squeezed
from memprof.analyses.summary import summarize
from memprof.errors import EvidenceError, InputError
from memprof.ledger import Ledger
from memprof.predict.suggest import suggest
from memprof.views import palette, wording
from memprof.views.document import Paragraph, Part, as_html, printable, shortened

GROUPINGS = ("category", "module", "phase")
_MOST_ROWS, _MOST_KINDS = 120_000, 12_000  # over all devices; they keep the page under 10 MB
_MOST_SPANS = 5_000


def page(ledger: Ledger, device: object, by: str) -> str:
    require_times(ledger)
    if by not in GROUPINGS:
        raise InputError(f"The report groups by one of: {', '.join(GROUPINGS)}; not by {by!r}.")
    names = devices(ledger)
    share = _MOST_ROWS // len(names), _MOST_KINDS // len(names)
    drawn = squeezed(ledger)
    phases, steps = drawn.phases, drawn.steps
    has_steps = ledger.has_steps and len(steps) <= _MOST_SPANS
    data = {
        "first": names.index(choose(ledger, device)),
        "by": by,
        "devices": [_device(ledger, drawn, digest(drawn, name, *share)) for name in names],
        "duration": drawn.end - drawn.start,
        "phases": _spans(ledger, ledger.strings.decode(phases.name), phases)
        if len(phases) <= _MOST_SPANS
        else [],
        "steps": _spans(ledger, steps.name.tolist(), steps) if has_steps else [],
        "unrecorded": _spans(ledger, drawn.gaps.steps.tolist(), drawn.gaps),
        "colours": {
            "category": palette.CATEGORY_COLOURS,
            "phase": palette.PHASE_COLOURS,
            "groups": palette.GROUP_COLOURS,
            "own": palette.OWN_LABEL_COLOURS,
            "greys": palette.GREYS,
        },
    }
    script = "\n".join(
        [f"/* uPlot\n{_asset('vendor/uPlot.LICENSE')}*/", _asset("vendor/uPlot.iife.min.js")]
        + [_asset(name) for name in ("data.js", "chart.js", "listings.js", "main.js")]
    )
    return Template(_asset("report.html")).substitute(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_asset("vendor/uPlot.min.css") + _asset("report.css"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return files("memprof.views").joinpath("page", *name.split("/")).read_text(encoding="utf-8")


def _spans(ledger: Ledger, names: list[Any], spans: Any) -> list[tuple[Any, ...]]:
    starts, ends = (spans.start - ledger.start).tolist(), (spans.end - ledger.start).tolist()
    return list(zip(names, starts, ends, strict=True))


def _device(ledger: Ledger, drawn: Ledger, found: Digest) -> dict[str, Any]:
    codes, kinds = np.unique(found.kinds, return_inverse=True)
    kinds = kinds.reshape(found.kinds.shape)
    texts = [
        MISSING if text is None else text or ROOT_MODULE for text in ledger.strings.decode(codes)
    ]
    summary = summarize(ledger, found.device)
    own = (ledger.ooms.device == ledger.strings.find(found.device)) | (ledger.ooms.device < 0)
    advice: list[Part] = [*wording.higher_peak(summary), *wording.warnings(summary)]
    if not ledger.is_edited:
        with suppress(EvidenceError):
            options = wording.suggestions(suggest(ledger, None, found.device))
            advice += [Paragraph("Predicted fixes"), *options] if options else []
    return {
        "name": found.device,
        "headline": as_html([wording.headline(summary.peak)] if summary.peak else []),
        "findings": as_html([*advice, *wording.notes([*ledger.notes, *_merged(found)])]),
        "gaps": np.diff(found.time, prepend=ledger.start).tolist(),
        "peak": found.peak,
        "failures": (drawn.ooms.time[own][-_MOST_SPANS:] - ledger.start).tolist(),
        "texts": [printable(shortened(text, 200)) for text in texts],
        "kinds": {name: kinds[:, at].tolist() for at, name in enumerate(KIND_COLUMNS)},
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
        said.append(f"{found.unnamed:,} of the smallest allocations show only category and phase.")
    return said
