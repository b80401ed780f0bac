"""Gathering what the interactive report shows."""

from contextlib import suppress
from typing import Any

import numpy as np

from memprof.analyses.devices import choose, devices
from memprof.analyses.digest import KIND_COLUMNS, digest
from memprof.analyses.groups import require_times
from memprof.analyses.squeezing import squeezed
from memprof.analyses.summary import summarize
from memprof.errors import EvidenceError, InputError
from memprof.ledger import Ledger
from memprof.predict.advice import suggest
from memprof.trace import Gaps, Spans
from memprof.views.report import GROUPINGS, DevicePage, Page

_MOST_ROWS, _MOST_KINDS = 120_000, 12_000  # over all devices; they keep the page under 10 MB
_MOST_SPANS = 5_000


def page_of(ledger: Ledger, device: object, by: str) -> Page:
    require_times(ledger)
    if by not in GROUPINGS:
        raise InputError(f"The report groups by one of: {', '.join(GROUPINGS)}; not by {by!r}.")
    names, drawn = devices(ledger), squeezed(ledger)
    phases, steps = drawn.phases, drawn.steps
    has_steps = ledger.has_steps and len(steps) <= _MOST_SPANS
    has_phases = len(phases) <= _MOST_SPANS
    return Page(
        first=names.index(choose(ledger, device)),
        by=by,
        devices=[_device(ledger, drawn, name, len(names)) for name in names],
        duration=drawn.end - drawn.start,
        phases=_spans(ledger, ledger.strings.decode(phases.name), phases) if has_phases else [],
        steps=_spans(ledger, steps.name.tolist(), steps) if has_steps else [],
        unrecorded=_spans(ledger, drawn.gaps.steps.tolist(), drawn.gaps),
        is_simulated=ledger.is_simulated,
    )


def _spans(ledger: Ledger, names: list[Any], spans: Spans | Gaps) -> list[tuple[Any, int, int]]:
    starts, ends = (spans.start - ledger.start).tolist(), (spans.end - ledger.start).tolist()
    return list(zip(names, starts, ends, strict=True))


def _device(ledger: Ledger, drawn: Ledger, device: str, among: int) -> DevicePage:
    found = digest(drawn, device, _MOST_ROWS // among, _MOST_KINDS // among)
    codes, kinds = np.unique(found.kinds, return_inverse=True)
    kinds = kinds.reshape(found.kinds.shape)
    is_own = (ledger.ooms.device == ledger.strings.find(device)) | (ledger.ooms.device < 0)
    suggestions = None
    if not ledger.is_edited:
        with suppress(EvidenceError):
            suggestions = suggest(ledger, None, device)
    return DevicePage(
        digest=found,
        summary=summarize(ledger, device),
        suggestions=suggestions,
        gaps=np.diff(found.time, prepend=ledger.start).tolist(),
        failures=(drawn.ooms.time[is_own][-_MOST_SPANS:] - ledger.start).tolist(),
        texts=ledger.strings.decode(codes),
        kinds={name: kinds[:, at].tolist() for at, name in enumerate(KIND_COLUMNS)},
    )
