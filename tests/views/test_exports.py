import csv
import gzip
import json
from decimal import Decimal
from itertools import accumulate

import pandas as pd
import pytest

import memprof
from tests.support import made


def test_the_layouts_of_export_memory_timeline(sample, tmp_path):
    own = sample.relabel(sample.allocations["category"] == "input", "mine")
    for name in ("a.json", "a.json.gz", "a.raw.json.gz"):
        own.save(tmp_path / name)
        loaded = memprof.load(tmp_path / name).peak().by("category")
        assert loaded.to_dict() == own.peak().by("category").rename({"mine": "unknown"}).to_dict()
    times, rows = json.loads((tmp_path / "a.json").read_text())
    sizes = sample.peak().by("category")
    order = [
        "",
        "parameter",
        "optimizer_state",
        "",
        "temporary",
        "activation",
        "gradient",
        "autograd_detail",
        "input",
    ]
    assert max(rows, key=sum) == [sizes.get(name, 0) for name in order]
    assert times[0] == sample.timeline().index[0] // 1000 and times == sorted(set(times))
    raw = json.loads(gzip.decompress((tmp_path / "a.raw.json.gz").read_bytes()))
    assert raw[0][:2] == [-1, 1] and {row[1] for row in raw} == {1, 2, 4}
    assert max(accumulate(row[2] for row in raw)) == sizes.sum()


def test_perfetto_counters_are_on_the_profilers_clock(sample, tmp_path):
    sample.save(tmp_path / "a.perfetto.json")
    top = json.loads((tmp_path / "a.perfetto.json").read_text(), parse_float=Decimal)
    highest = max(
        (e for e in top["traceEvents"] if e["ph"] == "C"), key=lambda e: sum(e["args"].values())
    )
    assert top["baseTimeNanoseconds"] + highest["ts"] * 1000 == sample.peak().time_ns
    assert highest["args"]["activation"] == sample.peak().by("category")["activation"]
    assert {"step 3", "backward"} < {event["name"] for event in top["traceEvents"]}


@pytest.mark.parametrize(("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_tables_keep_every_digit(sample, tmp_path, suffix, read):
    sample.save(tmp_path / f"a.{suffix}")
    table = read(tmp_path / f"a.{suffix}", dtype_backend="numpy_nullable")
    for column in ("bytes", "start_ns", "category"):
        assert table[column].dropna().tolist() == sample.allocations[column].dropna().tolist()


def test_names_stay_text(tmp_path):
    name = "=1+1 <img src=x> [red]\x1b[2J"
    events = [made.op(f"nn.Module: {name}", 1, 9, "python_function"), made.memory(2, 100, 64)]
    profile = made.load(tmp_path, made.chrome(events))
    profile.save(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["module"] == f"'{name}"
    assert r"=1+1 <img src=x> [red]\x1b[2J" in repr(profile)
    for shown in (profile, profile.peak(), profile.explain(0)):
        assert (
            "&lt;img src=x&gt;" in shown._repr_html_() and "<img src=x" not in shown._repr_html_()
        )
