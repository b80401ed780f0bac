"""Writing a flat Parquet table, and reading one within a memory budget.

Arrow allocates what each page's header asks for, whatever the footer says, and has no public way
to show those headers. So they are read here first.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from memprof.readers.limits import EVENT_BYTES, MemoryBudget
from memprof.trace import Ints, Table
from memprof.trace.columns import run_starts

_PAGE_BYTES = 4096  # the least that a page counts for, which bounds their number
_TEXT_BYTES = 150  # for a Python string and its place in the pool, beside its characters
_FOOTER_EXPANSION = 1000  # an empty column chunk has one byte, and Arrow's struct for it this many
_BATCH = 1 << 20

# Numbers from parquet.thrift: page types, the encoding DELTA_BYTE_ARRAY, and fields of PageHeader.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_SHARED_PREFIXES = 7
_TYPE, _UNPACKED_SIZE, _PACKED_SIZE, _VALUE_COUNT = 1, 2, 3, 1
_DETAILS_AND_ENCODING = {_DATA_PAGE: (5, 2), _DICTIONARY_PAGE: (7, 2), _DATA_PAGE_V2: (8, 4)}
# Types in Thrift's compact protocol.
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12


def arrow_table(table: Table) -> pa.Table:
    """Arrays are made from buffers, since `pa.array` imports pandas, which takes up to a second in
    a simulation."""
    columns = (pa.py_buffer(np.ascontiguousarray(each)) for each in table.columns().values())
    arrays = [pa.Array.from_buffers(pa.int64(), len(table), [None, each]) for each in columns]
    return pa.Table.from_arrays(arrays, table.names())


def arrow_texts(texts: list[str], name: str) -> pa.Table:
    encoded = [each.encode() for each in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Table.from_arrays(
        [pa.Array.from_buffers(pa.large_string(), len(texts), buffers)], [name]
    )


def encode(table: pa.Table) -> bytes:
    sink, is_text = io.BytesIO(), table.schema.types[0] != pa.int64()
    pq.write_table(
        table,
        sink,
        compression="zstd",
        compression_level=3,
        use_dictionary=is_text,
        column_encoding=None if is_text else "DELTA_BINARY_PACKED",
        write_statistics=False,
        store_schema=False,
    )
    return sink.getvalue()


class IntegerTable:
    """A table of int64 columns. Opening it charges the budget, so that several can be charged
    before any is read. Raises `ValueError` or `LookupError` if it is damaged."""

    def __init__(self, content: bytes, budget: MemoryBudget) -> None:
        self._file, self._rows = _open(content, "INT64", budget)
        self._budget = budget

    @property
    def names(self) -> list[str]:
        return list(self._file.schema.names)

    def read(self, names: list[str]) -> dict[str, Ints]:
        columns = np.empty((len(names), self._rows), np.int64)
        filled = 0
        for batch in self._file.iter_batches(_BATCH, use_threads=False):
            part = columns[:, filled : filled + len(batch)]
            for name, values in zip(names, part, strict=True):
                column = batch.column(name)
                if column.type != pa.int64() or column.null_count:
                    raise ValueError("a column does not hold integers")
                values[:] = column.to_numpy()
            filled += len(batch)
            # Equal rows pack to nothing and are as costly to analyse as any. Recordings have few.
            repeats = len(batch) - int(run_starts(*part).sum())
            self._budget.charge(repeats * EVENT_BYTES, "the rows that it repeats")
        return dict(zip(names, columns[:, :filled], strict=True))


def read_texts(content: bytes, name: str, budget: MemoryBudget) -> list[str]:
    """A text column. It is read as a dictionary, so that its size is known before it is built."""
    file, rows = _open(content, "BYTE_ARRAY", budget, read_dictionary=[name])
    budget.charge(rows * _TEXT_BYTES, "its texts")
    texts: list[str] = []
    for chunk in file.read([name], use_threads=False)[name].chunks:
        if chunk.null_count or chunk.type.value_type not in (pa.string(), pa.large_string()):
            raise ValueError("a column does not hold text")
        distinct, indices = chunk.dictionary.to_pylist(), chunk.indices.to_numpy()
        if ((indices < 0) | (indices >= len(distinct))).any():
            raise ValueError("a text is missing from its dictionary")
        lengths = np.fromiter(map(len, distinct), np.int64, len(distinct))
        budget.charge(int(lengths[indices].sum()), "its texts")
        texts += map(distinct.__getitem__, indices.tolist())
    return texts


def _open(content: bytes, kind: str, budget: MemoryBudget, **options: Any) -> tuple[Any, int]:
    """The file and the most rows that it can give, once all its pages are charged."""
    footer_size = min(int.from_bytes(content[-8:-4], "little"), len(content))
    budget.require(footer_size * _FOOTER_EXPANSION, "the footer of a table")
    file = pq.ParquetFile(pa.BufferReader(content), **options)
    if any(each.physical_type != kind or each.max_repetition_level for each in file.schema):
        raise ValueError(f"a column does not hold {'integers' if kind == 'INT64' else 'text'}")
    rows = 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            values = 0
            for page_type, count, size in _pages(content, chunk):
                is_entry = page_type == _DICTIONARY_PAGE and kind != "INT64"
                each = _TEXT_BYTES if is_entry else 8
                budget.charge(max(size, count * each, _PAGE_BYTES), "its tables")
                values += count * (page_type != _DICTIONARY_PAGE)
            if not values == chunk.num_values == group.num_rows:
                raise ValueError("a table's pages and its footer give different numbers of rows")
        rows += group.num_rows if group.num_columns else 0
    return file, rows


def _pages(content: bytes, chunk: Any) -> Iterator[tuple[int, int, int]]:
    """The type, the number of values and the unpacked size of each page that Arrow would read."""
    at, values = chunk.data_page_offset, 0
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < at:
        at = chunk.dictionary_page_offset
    while values < chunk.num_values:
        header, at = _struct(content, at)
        details, encoding = _DETAILS_AND_ENCODING[header[_TYPE]]
        count = header[details][_VALUE_COUNT]
        if min(count, header[_PACKED_SIZE], header[_UNPACKED_SIZE]) < 0:
            raise ValueError("a page has a negative size")
        if header[details][encoding] == _SHARED_PREFIXES:  # its size shows only once it is built
            raise ValueError("its texts have an encoding that memprof does not write")
        yield header[_TYPE], count, header[_UNPACKED_SIZE]
        at += header[_PACKED_SIZE]
        values += count * (header[_TYPE] != _DICTIONARY_PAGE)


def _struct(content: bytes, at: int) -> tuple[dict[int, Any], int]:
    """The integers and structs in a Thrift struct, by their field numbers, and where it ends."""
    found: dict[int, Any] = {}
    field = 0
    while byte := content[at]:
        step, kind = divmod(byte, 16)
        field, at = field + step, at + 1
        if not step or kind not in (*_BOOLEANS, *_INTEGERS, _BINARY, _STRUCT) or field > 16:
            raise ValueError("a page has a field that Parquet does not define")
        if kind == _STRUCT:
            found[field], at = _struct(content, at)
        elif kind not in _BOOLEANS:
            number, at = _varint(content, at)
            if kind == _BINARY:
                at += number
            else:
                found[field] = (number >> 1) ^ -(number & 1)
    return found, at + 1


def _varint(content: bytes, at: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(content[at : at + 10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, at + place + 1
    raise ValueError("a page's header is cut short")
