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


@pytest.mark.parametrize(
    ("file", "weights"), [("lm-backward-windows", 514_501_632), ("lm-infer", 1_692_733_440)]
)
def test_weights_that_get_no_new_gradient_are_found(corpus, file, weights):
    sizes = memprof.load(corpus / f"snapshot/{file}.pickle.gz").peak().by("category")
    assert sizes["parameter"] == pytest.approx(weights, rel=0.01)
