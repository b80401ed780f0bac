"""A run in the layouts of other tools."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from memprof.analyses.devices import choose, devices, rows_on
from memprof.analyses.evidence import require_times
from memprof.analyses.groups import BY_CATEGORY
from memprof.analyses.timeline import timeline
from memprof.inference import Ledger
from memprof.semantics.marks import PROFILER_STEP
from memprof.trace import BEFORE, NEVER, Category, Gaps, Ints, Spans
from memprof.trace.columns import strictly_rising
from memprof.trace.names import CREATE, DESTROY, PREEXISTING, TIMELINE_FILE_CATEGORIES

NamedSpan = tuple[str, int, int]


@dataclass(frozen=True, eq=False)
class Tracks:
    start: int
    spans: dict[str, list[NamedSpan]]
    counters: dict[str, pd.DataFrame]  # each device's timeline
    is_simulated: bool


def coalesced_timeline(ledger: Ledger, device: object) -> tuple[Ints, Ints]:
    """As `export_memory_timeline` has it: times in microseconds, and a row of sizes for each."""
    table = timeline(ledger, device, BY_CATEGORY)
    sizes = np.zeros((len(table), len(TIMELINE_FILE_CATEGORIES) + 1), np.int64)
    for label in table.columns:
        sizes[:, _file_category(label) + 1] += table[label].to_numpy()
    # Rows that share a microsecond are moved apart, since merging them could lose the peak.
    return strictly_rising(table.index.to_numpy() // 1000), sizes


def raw_timeline(ledger: Ledger, device: object) -> Ints:
    """Its raw form: a row of time, action, signed bytes and category for each event."""
    require_times(ledger)
    rows = rows_on(ledger, choose(ledger, device))
    rows = rows.take((rows.bytes > 0) & (rows.start < rows.end))
    category = ledger.strings.map(rows.category, _file_category)
    is_old, ends = rows.start == BEFORE, rows.end < NEVER
    frees = [rows.end[ends], np.full(ends.sum(), DESTROY), -rows.bytes[ends], category[ends]]
    claims = [
        np.where(is_old, -1, rows.start),
        np.where(is_old, PREEXISTING, CREATE),
        rows.bytes,
        category,
    ]
    events = np.concatenate([frees, claims], axis=1)
    return events[:, np.argsort(events[0], kind="stable")].T


def tracks(ledger: Ledger) -> Tracks:
    require_times(ledger)
    steps = [f"step {number}" for number in ledger.steps.name.tolist()] if ledger.has_steps else []
    spans = {
        "steps": _named(steps, ledger.steps),
        "phases": _named(ledger.strings.decode(ledger.phases.name), ledger.phases),
    }
    scopes = ledger.scopes.take(~ledger.strings.where(ledger.scopes.name, PROFILER_STEP.match))
    for number, thread in enumerate(dict.fromkeys(scopes.thread.tolist())):  # they nest in each
        own = scopes.take(scopes.thread == thread)
        track = f"scopes of thread {number + 1}" if number else "scopes"
        spans[track] = _named(ledger.strings.decode(own.name), own)
    if len(ledger.gaps):
        spans["gaps"] = _named(["not recorded"] * len(ledger.gaps), ledger.gaps)
    counters = {device: timeline(ledger, device, BY_CATEGORY) for device in devices(ledger)}
    return Tracks(ledger.start, spans, counters, ledger.is_simulated)


def _named(names: list[str], spans: Spans | Gaps) -> list[NamedSpan]:
    return list(zip(names, spans.start.tolist(), spans.end.tolist(), strict=False))


def _file_category(label: str) -> int:
    category = Category.PARAMETER if label == Category.BUFFER else label
    known: list[str] = list(TIMELINE_FILE_CATEGORIES)
    return known.index(category if category in known else Category.UNKNOWN)
