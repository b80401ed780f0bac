"""The `.memprof` file: a zip of Parquet tables and a manifest. See docs/file-format.md."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa

from memprof.errors import FileError
from memprof.readers.events import MAX_TIME, MAX_TOTAL_BYTES
from memprof.readers.limits import ALWAYS_ALLOWED, MAX_EXPANSION, MemoryBudget, decoded_json_size
from memprof.readers.streams import MAX_WHOLE_BYTES
from memprof.storage import migrations, parquet
from memprof.trace import NONE, Edit, Evidence, Note, Strings, Table, Trace
from memprof.trace.edits import EstimatedRow, SavedLabel
from memprof.trace.model import Simulation
from memprof.version import __version__

VERSION = 10
_MANIFEST = "manifest.json"
_MEMBER_BYTES = 1024  # for the zip module's record of one
_EDIT_BYTES = 1 << 16  # each is replayed over all the rows
_Time = Annotated[int, msgspec.Meta(ge=-MAX_TIME, le=MAX_TIME)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOTAL_BYTES)]


class _Version(msgspec.Struct):
    format: str = ""
    version: int = 0
    written_by: str | None = None  # the version of memprof


class _Manifest(_Version, kw_only=True):
    source: str
    evidence: list[Evidence]
    start: _Time
    end: _Time
    capacity: dict[str, _Count]
    rank: _Count | None
    notes: list[Note]
    is_expandable: bool | None = None
    caveat: str | None = None
    simulation: Simulation | None = None
    edits: list[tuple[str, dict[str, Any]]]


def write(stream: BinaryIO, trace: Trace, edits: Sequence[Edit]) -> None:
    manifest = _Manifest(
        format="memprof",
        version=VERSION,
        written_by=__version__,
        source=trace.source,
        evidence=sorted(trace.evidence),
        start=trace.start,
        end=trace.end,
        capacity=dict(trace.capacity),
        is_expandable=trace.is_expandable,
        rank=trace.rank,
        notes=list(trace.notes),
        caveat=trace.caveat,
        simulation=trace.simulation,
        edits=list(edits),
    )
    tables = {name: parquet.arrow_table(getattr(trace, name)) for name in Trace.table_types()}
    tables["strings"] = parquet.arrow_texts(trace.strings.texts, "text")
    with zipfile.ZipFile(stream, "w") as archive:
        # Parquet's own headers are most of a small file, so the zip packs them once more.
        def add(name: str, content: bytes) -> None:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)

        add(_MANIFEST, header := msgspec.json.encode(manifest))
        for name, table in tables.items():
            add(f"{name}.parquet", parquet.encode(table))
        # A very regular recording can pack smaller than the limit on reading allows for its tables.
        values = sum(table.nbytes for table in tables.values())
        expanded = 2 * (values + decoded_json_size(header))
        packed = sum(member.compress_size for member in archive.infolist())
        if expanded > max(ALWAYS_ALLOWED, packed * MAX_EXPANSION):
            archive.writestr(zipfile.ZipInfo("padding"), bytes(expanded // MAX_EXPANSION))


def read(content: bytes, budget: MemoryBudget | None = None) -> tuple[Trace, tuple[Edit, ...]]:
    budget = budget or MemoryBudget(len(content))
    budget.charge(content.count(b"PK\x01\x02") * _MEMBER_BYTES, "its list of members")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _read(archive, budget)
    except (
        zipfile.BadZipFile,
        zlib.error,
        pa.ArrowException,
        msgspec.MsgspecError,
        EOFError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise FileError(f"it is damaged ({error}). Copy it again, or record again.") from error


def _read(archive: zipfile.ZipFile, budget: MemoryBudget) -> tuple[Trace, tuple[Edit, ...]]:
    header = _member(archive, _MANIFEST, budget) if _MANIFEST in archive.namelist() else b"{}"
    stamp = msgspec.json.decode(header, type=_Version)
    if stamp.format != "memprof":
        raise FileError(
            "it is a zip archive (a model checkpoint, perhaps) but not a .memprof file. "
            "If it holds a trace, unpack it first."
        )
    if stamp.version > VERSION:
        raise FileError(
            f"it has format version {stamp.version}, and this memprof reads up to version "
            f"{VERSION}. Upgrade memprof to {stamp.written_by or 'a newer version'} to open it."
        )
    budget.charge(decoded_json_size(header), "its manifest")
    given = msgspec.json.decode(header, type=dict[str, Any])
    budget.charge(len(given["edits"]) * _EDIT_BYTES, f"its {len(given['edits']):,} edits")
    texts = parquet.read_texts(_member(archive, "strings.parquet", budget), "text", budget)
    columns = _columns(archive, stamp.version, budget)
    tables: dict[str, Any] = {
        name: kind.of(**columns.get(name, {})) for name, kind in Trace.table_types().items()
    }
    _check(tables, len(texts))
    given = migrations.upgrade_manifest(given, stamp.version, columns, texts)
    manifest = msgspec.convert(given, _Manifest)
    _check_labels(manifest.edits, tables, texts)
    if manifest.end < manifest.start:
        raise ValueError("it ends before it starts")
    trace = Trace(
        source=manifest.source,
        evidence=frozenset(manifest.evidence),
        start=manifest.start,
        end=manifest.end,
        strings=Strings(texts),
        capacity=manifest.capacity,
        is_expandable=manifest.is_expandable,
        rank=manifest.rank,
        notes=tuple(manifest.notes),
        caveat=manifest.caveat,
        simulation=manifest.simulation,
        **tables,
    )
    return trace, tuple(manifest.edits)


def _columns(archive: zipfile.ZipFile, version: int, budget: MemoryBudget) -> migrations.Tables:
    """Reads the tables that this format has. All are charged to the budget before any is read."""
    kinds = Trace.table_types()
    stored = {
        name: parquet.IntegerTable(_member(archive, f"{member}.parquet", budget), budget)
        for name in kinds
        if (member := migrations.stored_name(name, version))
    }
    found = {}
    for name in list(stored):
        table = stored.pop(name)
        columns = [
            each
            for each in kinds[name].names()
            if migrations.stored_name(f"{name}.{each}", version)
            and (each in table.names or f"{name}.{each}" not in migrations.OPTIONAL_COLUMNS)
        ]
        found[name] = table.read(columns)
    return found


def _check_labels(edits: list[Edit], tables: dict[str, Any], texts: list[str]) -> None:
    """Raises `ValueError` unless every labelled row could belong to a trace with these tables."""
    labels = [msgspec.convert(own, SavedLabel) for kind, own in edits if kind == "relabel"]
    ids = [each for label in labels for each in label.ids]
    ids += [max(row.copy_of, row.owner) for label in labels for row in label.predicted]
    if max(ids, default=NONE) >= len(tables["allocations"]):
        raise ValueError("a label is on an allocation that the file does not have")
    if not (rows := {row for label in labels for row in label.estimated}):
        return
    codes = np.union1d(tables["allocations"].device, tables["totals"].device)
    if not {row.device for row in rows} <= {"cpu", *(texts[code] for code in codes[codes >= 0])}:
        raise ValueError("a label is on a device that the file does not have")
    if sum(row.bytes for row in rows) > MAX_TOTAL_BYTES or not all(map(_has_lifetime, rows)):
        raise ValueError("a labelled row has an impossible size or lifetime")


def _has_lifetime(row: EstimatedRow) -> bool:
    return row.start <= row.end and row.start <= MAX_TIME and row.end >= -MAX_TIME


def _member(archive: zipfile.ZipFile, name: str, budget: MemoryBudget) -> bytes:
    """No more is unpacked than the member declares. Only deflate can be held to that."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileError(
            "it is a zip archive packed by another method than deflate, whose size cannot be held "
            "to a limit. Unpack it; if it is a .memprof file, zip its members again with deflate."
        )
    budget.charge(2 * member.file_size, f"its member {name}")  # zlib's pieces, and their join
    if member.file_size > MAX_WHOLE_BYTES:
        raise ValueError(f"{name} claims to unpack to over {MAX_WHOLE_BYTES >> 30} GiB")
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)


def _check(tables: dict[str, Table], text_count: int) -> None:
    """Later layers index with these columns and climb these trees without looking."""
    sizes = {name: len(table) for name, table in tables.items()} | {"strings": text_count}
    for name, table in tables.items():
        for column in fields(table):
            for target in getattr(column.type, "__metadata__", ()):
                values = getattr(table, column.name)
                limit = np.arange(len(table)) if target == name else sizes[target]
                if ((values < NONE) | (values >= limit)).any():
                    raise ValueError(f"{name}.{column.name} points outside {target}")
    allocations = tables["allocations"].columns()
    if (allocations["bytes"] < 0).any() or allocations["bytes"].sum(dtype=float) > MAX_TOTAL_BYTES:
        raise ValueError("a size is impossible")
    if (allocations["end"] < allocations["start"]).any() or (allocations["device"] < 0).any():
        raise ValueError("an allocation has no device, or ends before it starts")
