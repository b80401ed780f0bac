"""Other people's traces, which stay outside the repository."""

import json

import pytest

import memprof


def test_every_file_gives_its_peak(corpus):
    for file in json.loads((corpus / "manifest.json").read_text()):
        if file["peak_bytes"] is None:
            with pytest.raises(memprof.MemprofError, match="profile_memory=True"):
                memprof.load(corpus / file["file"])
        else:
            assert memprof.load(corpus / file["file"]).peak().bytes == file["peak_bytes"], file


def test_an_adamw_snapshot_is_taken_apart(corpus):
    sizes = memprof.load(corpus / "snapshot/lm-train-adamw.pickle.gz").peak().by("category")
    found = sizes[["parameter", "gradient", "optimizer_state"]] / 1_692_733_440
    assert found.tolist() == pytest.approx([1, 1, 2], rel=0.03)
