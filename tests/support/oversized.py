"""Small files that describe gigabytes. Each function gives the content of one.

As a program, it opens the files that it is given under a cap on memory, and prints what came of it.
"""

import gzip
import io
import json
import pickle
import resource
import struct
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import memprof
from memprof.trace import Totals
from tests.support import FILES, MIB, made

ALLOCATED = made.entry("alloc", 512, 0, 1)


def archive(members, method=zipfile.ZIP_DEFLATED):
    sink = io.BytesIO()
    with zipfile.ZipFile(FILES / "version7.memprof") as old:
        members = {name: old.read(name) for name in old.namelist()} | members
    with zipfile.ZipFile(sink, "w", method) as new:
        for name, content in members.items():
            new.writestr(name, content)
    return sink.getvalue()


def parquet(columns, copies=1, **options):
    table, sink = pa.table(columns), io.BytesIO()
    options = {"compression": "zstd", "store_schema": False, "write_statistics": False} | options
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        for _ in range(copies):
            writer.write_table(table)
    return sink.getvalue()


def totals(values, copies):
    options = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    return parquet(dict.fromkeys(Totals.names(), values), copies, **options)


def with_manifest(**changes):
    with zipfile.ZipFile(FILES / "version7.memprof") as old:
        manifest = json.loads(old.read("manifest.json"))
    return archive({"manifest.json": json.dumps(manifest | changes)})


def thrift_integer(number):
    number, spelled = number * 2, b""
    while number > 127:
        number, spelled = number >> 7, spelled + bytes([number & 127 | 128])
    return spelled + bytes([number])


def packed(content):
    return gzip.compress(content, 6)


def one_text_in_every_row():
    texts = pa.DictionaryArray.from_arrays(np.zeros(60_000, "i4"), ["x" * 65536])
    return archive({"strings.parquet": parquet({"text": texts})})


def texts_with_a_shared_prefix():
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    return archive({"strings.parquet": parquet({"text": ["x" * 999] * 9}, **options)})


def rising_rows():
    return archive({"totals.parquet": totals(np.arange(10**6), 20)})


def equal_rows():
    return archive({"totals.parquet": totals(np.zeros(10**6, "i8"), 4)})


def a_footer_that_understates_the_rows():
    content = totals(np.arange(10**6), 20)
    for rows, lie in (20 * 10**6, b"\x82\x80\x80\x00"), (10**6, b"\x82\x80\x00"):
        content = content.replace(b"\x16" + thrift_integer(rows), b"\x16" + lie)
    return archive({"totals.parquet": content})


def a_page_that_is_larger_than_the_footer_says():
    content = parquet({"text": ["x"]}, use_dictionary=False, data_page_version="1.0")
    assert content.startswith(b"PAR1\x15\x00\x15")
    return archive({"strings.parquet": content[:7] + thrift_integer(2**31 - 1) + content[8:]})


def lists_in_a_column():
    return archive({"totals.parquet": parquet({name: [[0]] for name in Totals.names()})})


def a_member_that_cannot_be_unpacked_in_parts():
    return archive({}, zipfile.ZIP_BZIP2)


def many_members():
    entry = b"PK\x01\x02" + bytes(42)
    listing = entry * 10**6
    return packed(listing + struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, len(listing), 0, 0))


def many_objects_in_the_manifest():
    return with_manifest(edits=[["window", {"steps": [{}] * 3_000_000}]])


def many_edits():
    return with_manifest(edits=[["relabel", {"ids": [1], "label": "a"}]] * 50_000)


def a_high_memo_index():
    return b"\x80\x04}r\xff\xff\xff\x0f."


def a_high_memo_index_after_real_data():
    return made.snapshot([ALLOCATED | {"time_us": n} for n in range(9000)])[:-1] + b"r\0\0\0\x7f."


def a_memo_index_as_text():
    return b"\x80\x04}p268435455\n."


def a_declared_length():
    return b"\x80\x05\x96" + (1 << 33).to_bytes(8, "little") + b"."


def many_empty_sets():
    return packed(b"\x80\x04" + b"\x8f" * (20 * MIB) + b".")


def one_entry_many_times():
    return packed(made.snapshot([ALLOCATED] * 5_000_000))


def one_frame_many_times():
    return packed(made.snapshot([ALLOCATED | {"frames": [made.frame("a.py", 1)] * 5_000_000}]))


def one_long_name_in_many_frames():
    name = "x" * MIB
    stacks = [[made.frame(name, line + 1)] for line in range(3000)]
    return packed(made.snapshot([ALLOCATED | {"frames": each} for each in stacks]))


def a_name_of_shared_lists():
    name = ["x"]
    for _ in range(40):
        name = [name, name]
    marks = [{"name": name, "time_us": 1, "stage": "START"}]
    return made.snapshot([ALLOCATED], external_annotations=marks)


def an_address_of_shared_lists():
    block = {"size": [0] * 50_000, "state": "inactive"}
    return pickle.dumps([{"address": [], "blocks": [block] * 50_000}])


def many_devices():
    return pickle.dumps([made.segment(0, 512, device=n) for n in range(3000)])


def many_timeline_rows():
    return packed(b"[" + b"[1,2,8,0]," * 5_000_000 + b"[1,2,8,0]]")


def many_events():
    return packed(b"[" + b"{}," * 20_000_000 + b"{}]")


def many_shapes():
    shapes = b'{"cat":"cpu_op","name":"a","args":{"Input Dims":[' + b"[]," * 8_000_000 + b"[]]}}"
    return packed(b"[%b,%b]" % (json.dumps(made.memory(0, 8, 8)).encode(), shapes))


def one_long_scope_around_many_allocations():
    scope = made.op("x" * MIB, 0, 9000, "user_annotation")
    return packed(made.chrome([scope, *(made.memory(n, 8, 8 * n) for n in range(1, 5000))]))


def deeply_nested_modules():
    calls = [
        made.op("nn.Module: " + "L" * 99, n, 10**6 - 2 * n, "python_function") for n in range(9000)
    ]
    return packed(made.chrome([*calls, made.memory(10**4, 8, 8)]))


def open_under_a_cap(paths):
    with open("/proc/self/statm") as status:
        used = int(status.read().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 512 * MIB,) * 2)
    for path in paths:
        try:
            print(memprof.load(path).peak().bytes)
        except (memprof.MemprofError, MemoryError) as error:
            print(repr(error))


if __name__ == "__main__":
    open_under_a_cap(sys.argv[1:])
