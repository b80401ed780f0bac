"""A writer for each output suffix except .memprof, which `storage` writes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import pandas as pd

from memprof.analyses import dataframes, export_formats
from memprof.analyses.devices import choose, rows_on
from memprof.analyses.fragmentation import reserved_line
from memprof.analyses.groups import BY_CATEGORY, Grouping
from memprof.analyses.timeline import stack
from memprof.api import log
from memprof.api.report_data import page_of
from memprof.files import StrPath, atomic_write
from memprof.inference import AllocationTable
from memprof.views import exports, formats, report


@dataclass(frozen=True, eq=False)
class WriteRequest:
    table: AllocationTable
    device: object
    grouping: Grouping = BY_CATEGORY
    reserved: bool = False


@contextmanager
def open_output(path: StrPath) -> Iterator[BinaryIO]:
    """Like `atomic_write`, and logs the file's name and the time taken."""
    with log.stage(f"saving {path}"), atomic_write(path) as stream:
        yield stream


def _picture(kind: str, stream: BinaryIO, request: WriteRequest) -> None:
    from memprof.views import chart, figures  # matplotlib takes half a second to import

    areas = stack(request.table, request.device, request.grouping)
    line = reserved_line(request.table, areas.device) if request.reserved else None
    figure = figures.new_figure()
    chart.draw(areas, figure.subplots(), line)
    figures.save(figure, stream, kind)


def _page(stream: BinaryIO, request: WriteRequest) -> None:
    page = page_of(request.table, request.device, request.grouping.columns[0])
    stream.write(report.as_page(page).encode())


def _coalesced(stream: BinaryIO, request: WriteRequest, compressed: bool) -> None:
    times, sizes = export_formats.coalesced_timeline(request.table, request.device)
    exports.write_json(stream, [times.tolist(), sizes.tolist()], compressed)


def _raw(stream: BinaryIO, request: WriteRequest, compressed: bool) -> None:
    exports.write_json(
        stream, export_formats.raw_timeline(request.table, request.device).tolist(), compressed
    )


def _table(request: WriteRequest) -> pd.DataFrame:
    """Returns `allocations` without `key`, which would be read back as text or as dictionaries."""
    table, device = request.table, request.device
    rows = table.rows if device is None else rows_on(table, choose(table, device))
    return dataframes.allocations(rows, table.strings).drop(columns="key")


WRITERS: dict[str, Callable[[BinaryIO, WriteRequest], object]] = {
    **{suffix: partial(_picture, suffix[1:]) for suffix in formats.PICTURES},
    ".html": _page,
    ".csv": lambda stream, request: exports.write_csv(stream, _table(request)),
    ".parquet": lambda stream, request: _table(request).to_parquet(stream),
    ".perfetto.json": lambda stream, request: exports.write_perfetto(
        stream, export_formats.tracks(request.table)
    ),
    ".raw.json.gz": partial(_raw, compressed=True),
    ".raw.json": partial(_raw, compressed=False),
    ".json.gz": partial(_coalesced, compressed=True),
    ".json": partial(_coalesced, compressed=False),
}
