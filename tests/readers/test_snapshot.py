import os
import pickle

import pytest

import memprof
from tests.support import MIB, made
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
    assert rows.loc[1000, ["source", "saved_for_backward"]].tolist() == [
        "folder-2/train.py:4",
        True,
    ]
    assert rows.loc[64, ["op", "category"]].tolist() == ["aten::mm", "autograd_detail"]
    assert rows.loc[700, ["scope", "category"]].tolist() == [
        "Optimizer.step#Adam.step",
        "temporary",
    ]
    assert "requested bytes" in profile.notes[0]


def test_pinned_memory_is_the_cpus(tmp_path):
    pinned = [
        entry("segment_alloc", 4 * MIB, 1 << 30, 2),
        entry("alloc", 4 * MIB, 1 << 30, 2, FORWARD),
        entry("free_requested", 4 * MIB, 1 << 30, 4),
        entry("free_completed", 4 * MIB, 1 << 30, 5),
    ]
    blocks = [segment(1 << 30, -4 * MIB, device=-1), segment(2 << 30, MIB, device=-1)]
    host = {"host_traces": pinned, "host_segments": blocks}
    history = [entry("alloc", 512, 0, 3, FORWARD)]
    profile = made.load(tmp_path, snapshot(history, [segment(0, 512)], **host))
    assert list(profile.devices) == ["cuda:0", "cpu"]
    assert (profile.peak().bytes, profile.peak(device="cpu").bytes) == (512, 5 * MIB)
    assert any("pinned memory" in note for note in profile.notes)
    alone = made.load(tmp_path, snapshot([], **host))
    assert list(alone.devices) == ["cpu"] and alone.peak().bytes == 5 * MIB


@pytest.mark.parametrize(
    ("settings", "function", "name"),
    [
        ({"PYTORCH_CUDA_ALLOC_CONF": "", "max_split_size": -1}, "f", "cuda:1"),
        ({"PYTORCH_ALLOC_CONF": "", "max_split_size": -1}, "f", "cuda:1"),
        ({"PYTORCH_ALLOC_CONF": "", "expandable_segments": False}, "f", "xpu:1"),
        (None, "c10::xpu::XPUCachingAllocator::NativeCachingAllocator::malloc()", "xpu:1"),
        (None, "c10_npu::NPUCachingAllocator::NpuCachingAllocator::malloc()", "npu:1"),
        (None, "c10::hip::HIPCachingAllocator::Native::malloc()", "cuda:1"),
    ],
)
def test_devices_are_named_by_their_backend(tmp_path, settings, function, name):
    history = [entry("alloc", 512, 0, 1, [frame("??", 0, function), *FORWARD])]
    data = {
        "device_traces": [[], history],
        "segments": [segment(0, 512, device=1)],
        "allocator_settings": settings,
    }
    assert list(made.load(tmp_path, pickle.dumps(data)).devices) == [name]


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


def two_blocks_in_turn(*skipped):
    history = [entry("segment_alloc", 20 * MIB, 0)]
    for address, size in (0, 3 * MIB), (4 * MIB, 2 * MIB), (0, MIB):
        history += [
            entry(each, size, address) for each in ("alloc", "free_requested", "free_completed")
        ]
    history += [entry("segment_free", 20 * MIB, 0), entry("segment_alloc", 20 * MIB, 1 << 30)]
    return snapshot(
        [each for each in history if each["action"] not in skipped], [segment(1 << 30, 512)]
    )


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed", "segment_free"])
def test_skipped_actions_leave_the_peak(tmp_path, skipped):
    assert made.load(tmp_path, two_blocks_in_turn(skipped)).peak().bytes == 3 * MIB + 512


def test_a_reserved_total_that_cannot_hold_the_peak_is_left_out(tmp_path):
    profile = made.load(tmp_path, two_blocks_in_turn("segment_alloc", "segment_free"))
    with pytest.raises(memprof.MemprofError, match="skip_actions"):
        profile.fragmentation()


@pytest.mark.parametrize("skipped", [["alloc"], ["free_requested", "free_completed"]])
def test_a_history_of_one_side_gives_no_peak(tmp_path, skipped):
    profile = made.load(tmp_path, two_blocks_in_turn(*skipped))
    assert profile.peak().bytes == 512 and "skip_actions" in " ".join(profile.notes)


@pytest.mark.parametrize("plot", ["trace_plot", "segment_plot"])
def test_torchs_own_page_opens(tmp_path, plot):
    from torch.cuda import _memory_viz

    page = getattr(_memory_viz, plot)(pickle.loads(two_blocks_in_turn())).encode()
    assert made.load(tmp_path, page).peak().bytes == 3 * MIB + 512
    with pytest.raises(memprof.MemprofError, match="web page with no complete allocator snapshot"):
        made.load(tmp_path, page[:-200])


def test_a_private_pool_gets_the_note_on_graphs(tmp_path):
    pools = [segment(0, MIB) | {"segment_pool_id": pool} for pool in ((0, 0), (1, 0))]
    notes = [" ".join(made.load(tmp_path, snapshot([], [each])).notes) for each in pools]
    assert ["CUDA graphs" in each for each in notes] == [False, True]


def test_two_devices_may_share_one_history(tmp_path):
    history = [entry("alloc", 512, 4096, 1, FORWARD), entry("alloc", 64, 8192, 2, FORWARD)]
    content = pickle.dumps({"segments": [], "device_traces": [history, history, tuple(history)]})
    profile = made.load(tmp_path, content)
    assert [profile.peak(device=f"cuda:{at}").bytes for at in range(3)] == [576] * 3
