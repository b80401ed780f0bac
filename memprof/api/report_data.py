"""Computing the data that the interactive report shows."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from memprof.analyses.capacity import chart_capacity
from memprof.analyses.chart_groups import Run, default_column
from memprof.analyses.devices import choose, devices, failures_on
from memprof.analyses.evidence import require_times
from memprof.analyses.fragmentation import reserved_line
from memprof.analyses.gap_compression import with_compressed_gaps
from memprof.analyses.groups import suggest_column
from memprof.analyses.modules import module_classes
from memprof.analyses.peak import has_step_numbers
from memprof.analyses.report_data import KIND_COLUMNS, digest
from memprof.errors import EvidenceError, InputError
from memprof.inference import AllocationTable
from memprof.predict.advice import suggest
from memprof.predict.summary import summarize
from memprof.semantics.trace_patterns import LIBRARY_SCOPES
from memprof.trace import Evidence, Gaps, Spans
from memprof.trace.nesting import depths, parents
from memprof.views.report import GROUPINGS, DevicePage, Page

_MAX_ROWS, _MAX_KINDS = 120_000, 40_000  # over all devices; they keep the page under 10 MB
_MAX_SPANS = 5_000


def page_of(
    table: AllocationTable, device: object, by: object = None, title: str | None = None
) -> Page:
    require_times(table)
    by = by[0] if isinstance(by, list | tuple) and len(by) == 1 else by
    if by is None:
        by = default_column([Run.of(table, choose(table, device))])
    if not isinstance(by, str) or by not in GROUPINGS:
        raise InputError(
            f"The report cannot group by {by!r}. {suggest_column(by, GROUPINGS)}"
            f"It groups by one of: {', '.join(GROUPINGS)}."
        )
    names, drawn = devices(table), with_compressed_gaps(table)
    phases, steps = drawn.phases, drawn.steps
    has_steps = has_step_numbers(table) and len(steps) <= _MAX_SPANS
    has_phases = len(phases) <= _MAX_SPANS
    return Page(
        name=title or table.name,
        first=names.index(choose(table, device)),
        by=by,
        devices=[_device(table, drawn, name, len(names)) for name in names],
        duration=drawn.end - drawn.start,
        phases=_spans(table, table.strings.decode(phases.name), phases) if has_phases else [],
        steps=_spans(table, steps.name.tolist(), steps) if has_steps else [],
        script_steps=dict(enumerate(table.trace.steps.number.tolist())),
        unrecorded=_spans(table, drawn.gaps.steps.tolist(), drawn.gaps),
        scopes=_scopes(drawn),
        classes=module_classes(table),
        is_simulated=table.is_simulated,
        has_clock=table.trace.has_clock,
        has_modules=bool((table.rows.module >= 0).any()),
        has_holders=table.trace.has(Evidence.HOLDERS),
    )


def _spans(
    table: AllocationTable, names: list[Any], spans: Spans | Gaps
) -> list[tuple[Any, int, int]]:
    starts, ends = (spans.start - table.start).tolist(), (spans.end - table.start).tolist()
    return list(zip(names, starts, ends, strict=True))


def _scopes(table: AllocationTable) -> list[tuple[str, int, int, int]]:
    """Returns the user's `record_function` scopes with their depths; of too many, the longest."""
    scopes = table.scopes.take(~table.strings.where(table.scopes.name, LIBRARY_SCOPES.match))
    longest = np.argsort(scopes.start - scopes.end, kind="stable")[:_MAX_SPANS]
    scopes = scopes.take(np.sort(longest))
    depth = depths(parents(scopes.start, scopes.end, np.zeros(len(scopes), np.int64)))
    spans = _spans(table, table.strings.decode(scopes.name), scopes)
    return [(*span, own) for span, own in zip(spans, depth.tolist(), strict=True)]


def _device(
    table: AllocationTable, drawn: AllocationTable, device: str, device_count: int
) -> DevicePage:
    found = digest(drawn, device, _MAX_ROWS // device_count, _MAX_KINDS // device_count)
    codes, kinds = np.unique(found.kinds, return_inverse=True)
    kinds = kinds.reshape(found.kinds.shape)
    reserved: list[tuple[int, int]] = []
    with suppress(EvidenceError):  # only a caching allocator has a reserved total
        time, level = reserved_line(table, device)
        reserved = list(zip((time - table.start).tolist(), level.tolist(), strict=True))
    decode, frames = table.strings.decode, found.frames
    places = decode(frames.file), frames.line.tolist(), decode(frames.function)
    capacity = chart_capacity(table, device, found.peak_bytes)
    highest = max([found.peak_bytes, *(size for _, size in reserved)])
    return DevicePage(
        digest=found,
        summary=summarize(table, device),
        suggestions=_suggestions(table, device),
        gaps=np.diff(found.time, prepend=table.start).tolist(),
        failures=(failures_on(drawn, device).time[-_MAX_SPANS:] - table.start).tolist(),
        reserved=reserved,
        capacity=capacity,
        shows_capacity=capacity is not None and capacity.is_in_view(highest),
        texts=decode(codes),
        kinds={name: kinds[:, at].tolist() for at, name in enumerate(KIND_COLUMNS)},
        frames=list(zip(*places, strict=True)),
    )


def _suggestions(table: AllocationTable, device: str) -> pd.DataFrame | str:
    """Returns the suggestions, or the reason that there are none."""
    if table.is_edited:
        return (
            "This page shows a part of a run, a prediction or labels of your own. Make it from the "
            "whole recording, or run `memprof suggest` on that."
        )
    try:
        return suggest(table, None, device)
    except EvidenceError as error:
        return str(error)
