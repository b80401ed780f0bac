import gzip
import json

import pytest

import memprof
from memprof.readers.chrome import chunks
from tests.support import FILES, MIB, made
from tests.support.made import chrome, memory, op
from tests.support.runs import Loop, profiled

pytestmark = pytest.mark.xdist_group("chrome")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A real export, its loaded profile, and the loop that made it."""
    loop, path = Loop(), tmp_path_factory.mktemp("chrome") / "trace.json"
    profiled(loop.step, 2).export_chrome_trace(str(path))
    return path.read_bytes(), memprof.load(path), loop


def test_categories_are_inferred_and_say_so(real):
    _, profile, loop = real
    last = profile.timeline().iloc[-1]
    assert last["parameter"] == loop.weight_bytes == last["optimizer_state"] / 2
    assert last["gradient"] == loop.weight_bytes
    labelled = profile.allocations.query("category not in ('unknown', 'untraced')")
    assert labelled["reason"].str.startswith("inferred").all() and "inferred" in profile.notes[-2]


def test_a_recording_that_never_calls_step_keeps_its_steps_when_exported(tmp_path):
    loop = Loop()
    with memprof.record() as recording:
        for _ in range(4):
            loop.step()
    recording.export_chrome_trace(str(tmp_path / "trace.json"))
    assert set(memprof.load(tmp_path / "trace.json").allocations["step"].dropna()) == {0, 1, 2, 3}


def test_converting_is_thirty_times_smaller(real, tmp_path):
    real[1].save(tmp_path / "run.memprof")
    assert (tmp_path / "run.memprof").stat().st_size * 30 < len(real[0])


def reordered(content):
    top = json.loads(content)
    top = {"traceEvents": top.pop("traceEvents"), "others": [{"a": {}}, {"b": "}, {"}], **top}
    top["traceEvents"] = [dict(reversed(event.items())) for event in top["traceEvents"]]
    return json.dumps(top, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    "spell",
    [
        gzip.compress,
        reordered,
        lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"),
        lambda content: content.decode().encode("utf-16"),
        lambda content: json.dumps(json.loads(content)["traceEvents"], indent=4).encode(),
    ],
)
@pytest.mark.parametrize("chunk", [3000, 1 << 20])
def test_other_spellings_give_the_same_result(real, tmp_path, monkeypatch, spell, chunk):
    monkeypatch.setattr(chunks, "_CHUNK", chunk)
    columns = ["bytes", "category", "op", "module", "source", "input_shapes"]
    assert (
        made.load(tmp_path, spell(real[0]))
        .allocations[columns]
        .equals(real[1].allocations[columns])
    )


@pytest.mark.parametrize(
    "name", [b'say "hi", {ok}', rb"my\Units\x", b"bell\x07\nline", b"bad\xff", b'"a}, {b"']
)
@pytest.mark.parametrize("chunk", [16, 1 << 20])
def test_names_that_torch_did_not_escape(tmp_path, monkeypatch, name, chunk):
    monkeypatch.setattr(chunks, "_CHUNK", chunk)
    events = [op("NAME", 1, 9, "user_annotation"), memory(2, 100, 64), memory(3, 50, 128)]
    rows = made.load(tmp_path, chrome(events).replace(b"NAME", name)).allocations
    assert rows[["bytes", "scope"]].to_numpy().tolist() == [
        [size, name.decode(errors="replace")] for size in (100, 50)
    ]


def test_a_windows_path_that_is_valid_json_by_accident(tmp_path):
    events = [op("NAME(3): f", 1, 9, "python_function"), memory(2, 100, 64)]
    profile = made.load(tmp_path, chrome(events).replace(b"NAME", rb"runs\new\train.py"))
    assert profile.allocations["source"].tolist() == ["runs/new/train.py:3"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_cut_short_gives_what_it_holds(tmp_path, pack):
    content = pack(chrome([memory(n, 10, 64 * n) for n in range(1, 2001)]))
    with pytest.warns(UserWarning, match="cut short"):
        profile = made.load(tmp_path, content[: len(content) // 2])
    assert 8000 < profile.peak().bytes < 12000 and "cut short" in profile.notes[0]


def test_damage_in_the_middle_is_not_taken_for_a_cut(tmp_path):
    content = chrome([memory(n, 10, 64 * n) for n in range(1, 20)])
    with pytest.raises(memprof.MemprofError, match="damaged"):
        made.load(tmp_path, content.replace(b'"ts": 9,', b'"ts": ??'))


def test_ties_and_disorder_replay_exactly(tmp_path):
    events = [memory(9, -5, 192), memory(5, 100, 64), memory(5, -100, 64), memory(5, 5, 192)]
    assert made.load(tmp_path, chrome(events)).timeline().sum(axis=1).tolist() == [0, 100, 0, 5, 0]


@pytest.mark.parametrize(
    ("ts", "base", "expected"),
    [
        ("7318154197567.016", 1790857026 * 10**9, 1798175180197567016),
        ("1790000000123456.789", 0, 1790000000123456789),
    ],
)
def test_times_keep_every_nanosecond(tmp_path, ts, base, expected):
    content = chrome([memory("TS", 8, 64)], baseTimeNanoseconds=base).replace(b'"TS"', ts.encode())
    assert made.load(tmp_path, content).peak().time_ns == expected


def test_the_2021_format(tmp_path):
    def old(ts, size):
        args = {"Device Type": 1, "Device Id": 0, "Bytes": size}
        return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 2, "ts": ts, "args": args}

    node = op("MulBackward0", 10, 5, "Operator", tid="2", Fwd_thread_id=1, Sequence_number=1)
    profile = made.load(
        tmp_path,
        chrome(
            [
                op("aten::mul", 0, 2, "Operator", tid=2, Sequence_number=1),
                old(1, 70),
                node,
                old(11, 9),
                old(12, -70),
            ]
        ),
    )
    assert profile.timeline("cuda:0").iloc[-1].to_dict() == {"gradient": 9, "activation": 0}


@pytest.mark.parametrize(("before", "weights"), [(10 * MIB, 4 * MIB), (3 * MIB, 0)])
def test_shapes_never_claim_more_than_the_allocator_holds(tmp_path, before, weights):
    leaf = op(
        "torch::autograd::AccumulateGrad", 5, 1, Input_Dims=[[1024, 1024]], Input_type=["float"]
    )
    events = [memory(1, 512, 64, 0, before + 512, 20 * MIB), leaf]
    sizes = made.load(tmp_path, chrome(events)).peak().by("category")
    assert (sizes.get("parameter", 0), sizes["untraced"]) == (weights, before - weights)


def test_missing_memory_events_are_reported(tmp_path):
    with pytest.raises(memprof.MemprofError, match="profile_memory=True"):
        made.load(tmp_path, chrome([op("aten::mm", 1, 1)]))
    profile = made.load(tmp_path, chrome([op("gemm", 1, 1, "kernel"), memory(1, 8, 64)]))
    assert "only CPU memory events" in profile.notes[0]


@pytest.mark.parametrize("name", ["modules", "stack-unescaped-quotes", "torchscript-modules"])
def test_edge_traces_name_their_modules(name):
    rows = memprof.load(FILES / f"{name}.json").allocations
    assert 64 * 128 * 4 in rows.query("module == 'A0.fc'")["bytes"].tolist()


def test_a_backends_own_memory_is_kept():
    profile = memprof.load(FILES / "backend.json")
    assert profile.peak().by("backend").to_dict() == {"test_backend": 32768}
    assert profile.fragmentation().timeline["reserved"].max() == 49152


def test_a_replayed_graph_gets_a_note(tmp_path):
    events = [made.memory(1, 512, 64, 0, 512), made.op("cudaGraphLaunch", 2, 5, "cuda_runtime")]
    notes = [made.load(tmp_path, made.chrome(events[:count])).notes for count in (1, 2)]
    assert ["CUDA graphs" in " ".join(each) for each in notes] == [False, True]


def test_data_parallels_replicas_are_parameters(tmp_path):
    events = [
        made.op("nn.Module: DataParallel_0", 0, 100, "python_function"),
        made.op("torch/nn/parallel/replicate.py(95): replicate", 1, 30, "python_function"),
        made.op("Broadcast", 2, 20, Sequence_number=0),
        made.op("aten::flatten_dense_tensors", 3, 3),
        made.memory(4, 4096, 64, 0, 4096),
        made.op("aten::empty", 8, 3),
        made.memory(9, 4096, 64, 1, 4096),
        made.memory(15, -4096, 64, 0, 0),
        made.memory(90, -4096, 64, 1, 0),
    ]
    rows = made.load(tmp_path, made.chrome(events)).allocations
    assert rows.query("category == 'parameter'")["device"].tolist() == ["cuda:1"]
