"""Gathering what the interactive report shows."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from memprof.analyses.devices import choose, devices, failures_on
from memprof.analyses.digest import KIND_COLUMNS, digest
from memprof.analyses.evidence import require_times
from memprof.analyses.fragmentation import reserved_line
from memprof.analyses.modules import module_classes
from memprof.analyses.squeezing import squeezed
from memprof.analyses.summary import summarize
from memprof.errors import EvidenceError, InputError
from memprof.inference import Ledger
from memprof.predict.advice import suggest
from memprof.semantics.marks import LIBRARY_SCOPES
from memprof.trace import Evidence, Gaps, Spans
from memprof.trace.nesting import depths, parents
from memprof.views.report import GROUPINGS, DevicePage, Page

_MOST_ROWS, _MOST_KINDS = 120_000, 40_000  # over all devices; they keep the page under 10 MB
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
        name=ledger.name,
        first=names.index(choose(ledger, device)),
        by=by,
        devices=[_device(ledger, drawn, name, len(names)) for name in names],
        duration=drawn.end - drawn.start,
        phases=_spans(ledger, ledger.strings.decode(phases.name), phases) if has_phases else [],
        steps=_spans(ledger, steps.name.tolist(), steps) if has_steps else [],
        unrecorded=_spans(ledger, drawn.gaps.steps.tolist(), drawn.gaps),
        scopes=_scopes(drawn),
        classes=module_classes(ledger),
        is_simulated=ledger.is_simulated,
        has_modules=bool((ledger.rows.module >= 0).any()),
        has_holders=Evidence.HOLDERS in ledger.trace.evidence,
    )


def _spans(ledger: Ledger, names: list[Any], spans: Spans | Gaps) -> list[tuple[Any, int, int]]:
    starts, ends = (spans.start - ledger.start).tolist(), (spans.end - ledger.start).tolist()
    return list(zip(names, starts, ends, strict=True))


def _scopes(ledger: Ledger) -> list[tuple[str, int, int, int]]:
    """The user's own, the longest if there are many, each with its depth."""
    scopes = ledger.scopes.take(~ledger.strings.where(ledger.scopes.name, LIBRARY_SCOPES.match))
    longest = np.argsort(scopes.start - scopes.end, kind="stable")[:_MOST_SPANS]
    scopes = scopes.take(np.sort(longest))
    depth = depths(parents(scopes.start, scopes.end, np.zeros(len(scopes), np.int64)))
    spans = _spans(ledger, ledger.strings.decode(scopes.name), scopes)
    return [(*span, own) for span, own in zip(spans, depth.tolist(), strict=True)]


def _device(ledger: Ledger, drawn: Ledger, device: str, among: int) -> DevicePage:
    found = digest(drawn, device, _MOST_ROWS // among, _MOST_KINDS // among)
    codes, kinds = np.unique(found.kinds, return_inverse=True)
    kinds = kinds.reshape(found.kinds.shape)
    reserved: list[tuple[int, int]] = []
    with suppress(EvidenceError):  # only a caching allocator has one
        time, level = reserved_line(ledger, device)
        reserved = list(zip((time - ledger.start).tolist(), level.tolist(), strict=True))
    decode, frames = ledger.strings.decode, found.frames
    places = decode(frames.file), frames.line.tolist(), decode(frames.function)
    return DevicePage(
        digest=found,
        summary=summarize(ledger, device),
        suggestions=_suggestions(ledger, device),
        gaps=np.diff(found.time, prepend=ledger.start).tolist(),
        failures=(failures_on(drawn, device).time[-_MOST_SPANS:] - ledger.start).tolist(),
        reserved=reserved,
        texts=decode(codes),
        kinds={name: kinds[:, at].tolist() for at, name in enumerate(KIND_COLUMNS)},
        frames=list(zip(*places, strict=True)),
    )


def _suggestions(ledger: Ledger, device: str) -> pd.DataFrame | str:
    """Or why there are none."""
    if ledger.is_edited:
        return (
            "This page shows a part of a run, a prediction or labels of your own. Make it from the "
            "whole recording, or run `memprof suggest` on that."
        )
    try:
        return suggest(ledger, None, device)
    except EvidenceError as error:
        return str(error)
