"""Verdicts on snapshots in the layout that torch.cuda.memory documents."""

import pytest

import memprof
from tests.support import GIB, MIB, made
from tests.support.made import entry, frame, segment, snapshot


def failing(folder, request, free, *segments):
    failure = entry("oom", request, time=5, frames=[frame("train.py", 12)], device_free=free)
    return made.load(folder, snapshot([failure], segments))


@pytest.mark.parametrize(
    ("request_", "blocks", "capacity", "cause", "arithmetic"),
    [
        (90 * GIB, [GIB], None, "too_large", "90.0 GiB requested > 1.10 GiB"),
        (90 * GIB, [GIB], "80GiB", "too_large", "90.0 GiB requested > 80.0 GiB"),
        (GIB, [79 * GIB], None, "full", "79.0 GiB alive + 1.00 GiB requested = 80.0 GiB > 79.1"),
        (2 * GIB, [79 * GIB], "80GiB", "full", "= 81.0 GiB > 80.0 GiB"),
        (
            2 * GIB,
            [-GIB, 25 * GIB] * 3,
            None,
            "fragmented",
            "78.0 GiB reserved - 75.0 GiB alive = 3.00",
        ),
        (GIB, [30 * GIB], "80GiB", "outside", "49.9 GiB is neither free nor"),
        (MIB, [GIB], "80GiB", "unknown", "cannot tell"),
    ],
)
def test_verdicts(tmp_path, request_, blocks, capacity, cause, arithmetic):
    oom = failing(tmp_path, request_, 100 * MIB, segment(0, *blocks)).oom(capacity=capacity)
    assert (oom.requested_bytes, oom.cause, oom.source) == (request_, cause, "train.py:12")
    assert arithmetic in oom.verdict and oom.verdict in repr(oom)


def test_a_chrome_trace_gives_the_devices_size(tmp_path):
    events = [
        made.memory(1, GIB, 64, 0, 2 * GIB, 2 * GIB),
        made.memory(2, GIB, 0, 0, 2 * GIB, 2 * GIB, "[OutOfMemory]"),
    ]
    content = made.chrome(events, deviceProperties=[{"id": 0, "totalGlobalMem": 16 * GIB}])
    oom = made.load(tmp_path, content).oom()
    assert oom.cause == "outside" and "over 13.0 GiB" in oom.verdict


def test_small_blocks_that_pin_large_segments(tmp_path):
    segments = (
        segment(0, -30 * MIB, 2 * MIB, -8 * MIB),
        segment(GIB, 20 * MIB),
        segment(2 * GIB, 512, -MIB),
    )
    profile = failing(tmp_path, GIB, 0, *segments)
    found = profile.fragmentation()
    assert found.largest_free_block == 30 * MIB
    assert found.pinned[["bytes", "segment_free_bytes"]].to_numpy().tolist() == [
        [2 * MIB, 38 * MIB]
    ]
    assert found.timeline.iloc[-1].tolist() == [22 * MIB + 512, 61 * MIB + 512]
    assert "61.0 MiB" in profile.plot(reserved=True).get_legend().get_texts()[0].get_text()


def test_a_run_without_the_evidence(sample):
    assert sample.oom() is None
    with pytest.raises(memprof.MemprofError, match="no reserved total"):
        sample.fragmentation()
