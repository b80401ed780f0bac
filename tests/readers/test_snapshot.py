import os
import pickle

import pytest

import memprof
from tests.support import made
from tests.support.made import entry, frame, segment, snapshot

FORWARD = [
    frame("C:\\env\\site-packages\\torch\\nn\\modules\\module.py", 9, "_call_impl"),
    frame("C:\\me\\train.py", 4),
]
BACKWARD = [
    frame("??", 0, "at::_ops::mm::call(at::Tensor const&)"),
    frame("??", 0, "torch::autograd::Engine::thread_main()"),
]


def training(protocol=4):
    """One weight of 4096 bytes, with two tensors of state and an old gradient, from before."""
    history = [
        entry("free_requested", 4096, 900_000, 1),
        entry("free_completed", 4096, 900_000, 1),
        entry("alloc", 1000, 500_000, 2, FORWARD),
        entry("alloc", 4096, 12288, 3, BACKWARD),
        entry("free_requested", 1000, 500_000, 4),
        entry("free_completed", 1000, 500_000, 4),
        entry("alloc", 64, 600_000, 5, BACKWARD),
        entry("free_requested", 64, 600_000, 6),
        entry("alloc", 700, 500_000, 11, [frame("train.py", 8)]),
        entry("free_requested", 700, 500_000, 12),
        entry("snapshot", 0, 0, 20),
    ]
    marks = [
        {"name": "Optimizer.step#Adam.step", "stage": s, "time_us": t}
        for s, t in (("START", 10), ("END", 13))
    ]
    return snapshot(
        history, [segment(0, 4096, 4096, 4096, 4096, 512)], protocol, external_annotations=marks
    )


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_training_step(tmp_path, protocol):
    profile = made.load(tmp_path, training(protocol))
    assert profile.peak().by("category").to_dict() == {
        "optimizer_state": 8192,
        "parameter": 4096,
        "gradient": 4096,
        "activation": 1000,
        "untraced": 512,
    }
    rows = profile.allocations.drop_duplicates("bytes").set_index("bytes")
    assert rows.loc[1000, ["source", "saved_for_backward"]].tolist() == ["C:/me/train.py:4", True]
    assert rows.loc[64, ["op", "category"]].tolist() == ["aten::mm", "autograd_detail"]
    assert rows.loc[700, ["scope", "category"]].tolist() == [
        "Optimizer.step#Adam.step",
        "temporary",
    ]
    assert "requested bytes" in profile.notes[0]


def test_a_bare_list_of_old_segments(tmp_path):
    history = [{"addr": 512, "real_size": 300, "frames": [frame("a.py", 2)]}]
    blocks = [
        {"size": 512, "state": "inactive"},
        {"size": 512, "state": "active_allocated", "history": history},
    ]
    profile = made.load(tmp_path, pickle.dumps([{"device": 1, "address": 0, "blocks": blocks}]))
    assert profile.peak("cuda:1").by("source").to_dict() == {"a.py:2": 300}


def test_expandable_segments_without_a_clock(tmp_path):
    history = [
        entry("segment_map", 4096, 0),
        entry("alloc", 100, 2**63 + 8),
        entry("segment_unmap", 1024, 3072),
    ]
    profile = made.load(tmp_path, snapshot(history, [segment(2**63 + 8, 100, -2972)]))
    assert profile.fragmentation().timeline.to_numpy().tolist() == [
        [0, 0],
        [0, 4096],
        [100, 4096],
        [100, 3072],
    ]
    assert "no timestamps" in " ".join(profile.notes)


def test_a_pickle_that_carries_code_is_refused_unrun(tmp_path):
    class Carrier:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(memprof.MemprofError, match="nothing was run"):
        made.load(tmp_path, pickle.dumps({"segments": [Carrier()]}))
    assert not (tmp_path / "ran").exists()
