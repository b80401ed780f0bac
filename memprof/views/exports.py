"""Files for other tools."""

import gzip
import json
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from memprof.analyses import dataframes
from memprof.analyses.devices import choose, devices, rows_on
from memprof.analyses.groups import Grouping, require_times
from memprof.analyses.timeline import timeline
from memprof.ledger import Ledger
from memprof.trace import BEFORE, NEVER, Category, Gaps, Spans
from memprof.trace.names import TIMELINE_FILE_CATEGORIES

_PREEXISTING, _CREATE, _DESTROY = 1, 2, 4
_BY_CATEGORY = Grouping(("category",))
# The profiler's Chrome export counts from the start of the current period of this length.
_CHROME_PERIOD_NS = 7_889_238 * 10**9


def _file_category(label: str) -> int:
    category = Category.PARAMETER if label == Category.BUFFER else label
    known: list[str] = list(TIMELINE_FILE_CATEGORIES)
    return known.index(category if category in known else Category.UNKNOWN)


def write_coalesced(stream: BinaryIO, ledger: Ledger, device: object, packed: bool) -> None:
    table = timeline(ledger, device, _BY_CATEGORY)
    sizes = np.zeros((len(table), len(TIMELINE_FILE_CATEGORIES) + 1), np.int64)
    for label in table.columns:
        sizes[:, _file_category(label) + 1] += table[label].to_numpy()
    # Rows that share a microsecond are moved apart, since merging them could lose the peak.
    offset = np.arange(len(table))
    times = np.maximum.accumulate(table.index.to_numpy() // 1000 - offset) + offset
    _write_json(stream, [times.tolist(), sizes.tolist()], packed)


def write_raw(stream: BinaryIO, ledger: Ledger, device: object, packed: bool) -> None:
    require_times(ledger)
    rows = rows_on(ledger, choose(ledger, device))
    rows = rows.take((rows.bytes > 0) & (rows.start < rows.end))
    category, is_old, ends = (
        ledger.strings.map(rows.category, _file_category),
        rows.start == BEFORE,
        rows.end < NEVER,
    )
    frees = [rows.end[ends], np.full(ends.sum(), _DESTROY), -rows.bytes[ends], category[ends]]
    claims = [
        np.where(is_old, -1, rows.start),
        np.where(is_old, _PREEXISTING, _CREATE),
        rows.bytes,
        category,
    ]
    events = np.concatenate([frees, claims], axis=1)
    _write_json(stream, events[:, np.argsort(events[0], kind="stable")].T.tolist(), packed)


def write_perfetto(stream: BinaryIO, ledger: Ledger) -> None:
    require_times(ledger)
    base = max(ledger.start, 0) // _CHROME_PERIOD_NS * _CHROME_PERIOD_NS
    stream.write(b'{"displayTimeUnit": "ms", "baseTimeNanoseconds": %d, "traceEvents": [\n' % base)
    stream.write(b'{"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "memprof"}}')
    for event in _perfetto_events(ledger, base):
        stream.write(f",\n{event}".encode())
    stream.write(b"\n]}\n")


def _perfetto_events(ledger: Ledger, base: int) -> Iterator[str]:
    def microseconds(nanoseconds: int) -> str:
        return f"{'-' * (nanoseconds < 0)}{abs(nanoseconds) // 1000}.{abs(nanoseconds) % 1000:03}"

    steps = [f"step {number}" for number in ledger.steps.name.tolist()] if ledger.has_steps else []
    tracks: dict[str, tuple[list[str], Spans | Gaps]] = {
        "steps": (steps, ledger.steps),
        "phases": (ledger.strings.decode(ledger.phases.name), ledger.phases),
    }
    if len(ledger.gaps):
        tracks["gaps"] = ["not recorded"] * len(ledger.gaps), ledger.gaps
    for thread, (track, (names, spans)) in enumerate(tracks.items(), 1):
        where = f'"pid": 0, "tid": {thread}'
        yield f'{{"ph": "M", {where}, "name": "thread_name", "args": {{"name": "{track}"}}}}'
        for name, start, end in zip(names, spans.start.tolist(), spans.end.tolist(), strict=False):
            when = f'"ts": {microseconds(start - base)}, "dur": {microseconds(end - start)}'
            yield f'{{"ph": "X", {where}, "name": "{name}", {when}}}'
    for device in devices(ledger):
        table, name = timeline(ledger, device, _BY_CATEGORY), json.dumps(f"{device} bytes")
        for time, sizes in zip(table.index.tolist(), table.to_numpy().tolist(), strict=True):
            args = json.dumps(dict(zip(table.columns, sizes, strict=True)))
            when = microseconds(time - base)
            yield f'{{"ph": "C", "pid": 0, "name": {name}, "ts": {when}, "args": {args}}}'


def write_csv(stream: BinaryIO, table: pd.DataFrame) -> None:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads it."""
    table = table.copy()
    for name in table.columns:
        if isinstance(table[name].dtype, pd.StringDtype):
            is_formula = table[name].str.contains(r"^[=+\-@\t\r\n]", na=False)
            table[name] = table[name].mask(is_formula, "'" + table[name])
    table.to_csv(stream, encoding="utf-8", lineterminator="\r\n")


def allocations(ledger: Ledger, device: object) -> pd.DataFrame:
    rows = ledger.rows if device is None else rows_on(ledger, choose(ledger, device))
    return dataframes.allocations(rows, ledger.strings).drop(columns="key")


def _write_json(stream: BinaryIO, value: Any, packed: bool) -> None:
    text = json.dumps(value).encode()
    stream.write(gzip.compress(text, 6, mtime=0) if packed else text)
