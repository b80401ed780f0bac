import gzip
import io
import json
import pickle
import random
import warnings
import zipfile

import pytest

import memprof
from tests.readers.test_snapshot import training
from tests.support import FILES, made

RAW = [[-1, 1, 80, 0], [5, 2, 40, 4], [6, 3, -40, 4], [6, 3, 40, 5], [9, 4, -40, 5]]
COALESCED = [[1, 2], [[0, 8, 0, 0, 0, 4, 0, 0, 0], [0, 8, 0, 0, 0, 0, 4, 0, 0]]]
VALID = {
    "chrome": (FILES / "torchscript-modules.json").read_bytes(),
    "edge": (FILES / "stack-unescaped-quotes.json").read_bytes(),
    "gzip": gzip.compress((FILES / "backend.json").read_bytes(), mtime=0),
    "snapshot": training(),
    "raw": json.dumps(RAW).encode(),
    "coalesced": json.dumps(COALESCED).encode(),
    "memprof": (FILES / "version1.memprof").read_bytes(),
}
ODD_VALUES = [None, "x", -1, 0, 1.5, 2**62, 2**70, -(2**70), 1e308, [], [[1]], {}, True]


def checkpoint_file():
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("model/data.pkl", b"")
    return sink.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (gzip.compress(b""), "empty"),
        (b"\x89PNG\r\n", "not a memory trace"),
        (b'{"cells": []}', "traceEvents"),
        (pickle.dumps({"weights": 1}), "not an allocator snapshot"),
        (training()[:200], "cut short"),
        (checkpoint_file(), "checkpoint"),
        (VALID["memprof"][:5000], "damaged"),
        (b"\x1f\x8b\x08" + b"\xff" * 40, "cannot be read|damaged|empty"),
        (b'[{"args": {"x": ' + b"[" * 100_000, "nested"),
        (b"[" * 100_000, "damaged"),
        (gzip.compress(b"\x80\x04" + bytes(80 << 20)), "500 times"),
    ],
    ids=range(12),
)
def test_the_error_names_the_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(memprof.MemprofError, match=rf"odd\.bin: .*({cause})"):
        made.load(tmp_path, content, "odd.bin")


def test_missing_files_and_folders(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(memprof.MemprofError, match="cannot be read"):
            memprof.load(path)


def is_sound(folder, content):
    """Whether it opens. Either way, nothing but a MemprofError may come of it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            profile = made.load(folder, content)
    except memprof.MemprofError:
        return False
    assert (profile.timeline() >= 0).all(axis=None) and "Peak" in repr(profile)
    assert profile.allocations["bytes"].min() >= 0
    return True


@pytest.mark.parametrize("kind", VALID)
def test_mutated_bytes_give_a_result_or_an_error(tmp_path, kind):
    generator = random.Random(kind)
    assert is_sound(tmp_path, VALID[kind])
    for _ in range(80):
        content, at = bytearray(VALID[kind]), generator.randrange(len(VALID[kind]))
        width = generator.choice([1, 1, 8, len(content)])
        content[at : at + width] = generator.choice([b"", generator.randbytes(1), b"9" * 25, b"-"])
        is_sound(tmp_path, bytes(content))


@pytest.mark.parametrize("kind", ["chrome", "snapshot", "raw", "coalesced"])
def test_mutated_values_give_a_result_or_an_error(tmp_path, kind):
    generator, codec = random.Random(kind), pickle if kind == "snapshot" else json
    outcomes = set()
    for _ in range(200):
        containers = [codec.loads(VALID[kind])]
        for each in containers:
            inside = each.values() if isinstance(each, dict) else each
            containers += [item for item in inside if item and isinstance(item, dict | list)]
        chosen = generator.choice(containers)
        key = generator.choice(list(chosen) if isinstance(chosen, dict) else range(len(chosen)))
        chosen[key] = generator.choice(ODD_VALUES)
        content = codec.dumps(containers[0])
        outcomes.add(is_sound(tmp_path, content if kind == "snapshot" else content.encode()))
    assert outcomes == {True, False}
