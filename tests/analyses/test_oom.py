"""Verdicts on snapshots in the layout that torch.cuda.memory documents."""

import pytest

import memprof
from memprof.cli import main
from memprof.units import format_size
from tests.support import GIB, MIB, ROOT, made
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


@pytest.mark.parametrize(
    ("request_", "device", "free", "alive", "unused", "cause"),
    [
        (0.021, 23.65, 0.011, 22.90, 0.19, "full"),
        (0.125, 11.17, 0.024, 10.85, 0.01, "full"),
        (3.91, None, 3.75, 33.74, 0.79, "full"),
        (0.174, 94.97, 0.164, 43.45, 2.65, "outside"),
        (1.95, 79.14, 1.49, 37.13, 0.29, "outside"),
    ],
)
def test_failures_that_people_reported(tmp_path, request_, device, free, alive, unused, cause):
    """In GiB, from public error messages and one snapshot."""
    request_, free, alive, unused = (int(n * GIB) for n in (request_, free, alive, unused))
    capacity = device and int(device * GIB)
    oom = failing(tmp_path, request_, free, segment(0, alive, -unused)).oom(capacity=capacity)
    parts = [alive, unused, free] + ([capacity - alive - unused - free] if capacity else [])
    assert oom.cause == cause and all(format_size(each) in oom.verdict for each in parts)


@pytest.mark.parametrize(
    ("facts", "cause", "said"),
    [
        ({"is_expandable": False}, "fragmented", "expandable_segments:True would leave up to 6.00"),
        ({}, "fragmented", "If it is not set yet"),
        ({"is_expandable": True}, "fragmented", "expandable already"),
        ({"segment_pool_id": (0, 1)}, "full", "8.00 GiB of it in private pools"),
        (
            {"segment_pool_id": (0, 1)},
            "full",
            "Without them it would have up to 6.00",
        ),
    ],
)
def test_only_a_cache_that_could_serve_is_fragmented(tmp_path, facts, cause, said):
    pieces = segment(0, *[-GIB, GIB] * 8) | facts
    failing(tmp_path, 2 * GIB, 0, pieces).save(tmp_path / "saved.memprof")
    oom = memprof.load(tmp_path / "saved.memprof").oom()
    assert oom.cause == cause and said in oom.verdict
    assert ("expandable_segments" in oom.verdict) == (
        cause == "fragmented" and not any(facts.values())
    )


def test_the_request_is_given_as_cudas_message_gives_it_too(tmp_path):
    oom = failing(tmp_path, 3 * MIB, 10 * MIB, segment(0, GIB)).oom()
    assert oom.cause == "full" and '"Tried to allocate 20.00 MiB"' in oom.verdict


@pytest.mark.parametrize("goes_on", ["with a workspace", "without one", None])
def test_a_failure_that_cudnn_works_around_is_no_failed_run(tmp_path, goes_on):
    def event(time, size, address, total, name="[memory]"):
        return made.memory(time, size, address, 0, total * MIB, 8 * MIB, name)

    events = [made.op("aten::conv2d", 1, 9), event(2, MIB, 64, 1)]
    events += [event(3, 90 * GIB, 0, 1, "[OutOfMemory]")]
    if goes_on == "with a workspace":
        events += [event(4, MIB, 1 << 30, 2), event(5, -MIB, 1 << 30, 1)]
    events += [] if goes_on else [event(6, -MIB, 64, 0)]
    events += [made.op("aten::relu", 20, 5), event(21, MIB, 1 << 31, 2 if goes_on else 1)]
    profile = made.load(tmp_path, made.chrome(events))
    assert (profile.oom() is None) == bool(goes_on)
    assert any("worked around" in note for note in profile.notes) == bool(goes_on)
    assert main(["check", str(tmp_path / "file"), "--max-peak=1GiB"]) == (0 if goes_on else 2)


CONVOLUTION = [frame("torch/nn/modules/conv.py", 9, "forward"), frame("train.py", 3)]


@pytest.mark.parametrize(
    ("stack", "unwinds", "is_caught"),
    [(CONVOLUTION, False, True), (CONVOLUTION, True, False), ([], False, True), ([], True, False)],
)
def test_a_snapshot_tells_cudnns_retry_from_the_scripts(tmp_path, stack, unwinds, is_caught):
    """Layers of a Sequential share a stack, and backward has none."""
    history = [entry("alloc", MIB, 0, 1, CONVOLUTION), entry("alloc", MIB, 2 * MIB, 2, stack)]
    history += [entry("oom", GIB, time=3, frames=stack, device_free=0)]
    history += [entry("free_requested", MIB, 2 * MIB, 4)] * unwinds
    history += [entry("alloc", MIB, 4 * MIB, 5, CONVOLUTION if unwinds else stack)]
    assert (made.load(tmp_path, snapshot(history, [])).oom() is None) == is_caught


@pytest.mark.parametrize("skipped", ["free_requested", "alloc", "segment_free"])
def test_what_a_snapshot_skipped_is_not_blamed_on_anyone(tmp_path, skipped):
    """It failed with 20 GiB alive, and was taken after that had been freed."""
    history = [entry(each, 20 * GIB, 0) for each in ("alloc", "free_requested") * 2]
    history.insert(3, entry("oom", 5 * GIB, device_free=GIB))
    history += [entry("segment_free", 20 * GIB, 0)]
    kept = [each for each in history if each["action"] != skipped]
    profile = made.load(tmp_path, snapshot(kept, [segment(1 << 40, MIB, -GIB)]))
    assert profile.oom(capacity="23GiB").cause == ("full" if "segment" in skipped else "unknown")


def test_each_device_and_each_rank_has_its_own_verdict(tmp_path, capsys):
    used = [made.memory(1 + n, GIB, 64, n, GIB, GIB) for n in range(3)]
    failed = [made.memory(5 + n, (n + 1) * GIB, 0, n, GIB, GIB, "[OutOfMemory]") for n in range(2)]
    made.load(tmp_path, made.chrome(used), "rank0.json")
    profile = made.load(tmp_path, made.chrome(used + failed), "rank1.json")
    assert [profile.oom(device=f"cuda:{n}").requested_bytes for n in (0, 1)] == [GIB, 2 * GIB]
    assert profile.oom(device="cuda:2") is None and profile.oom().device == "cuda:1"
    assert memprof.compare_ranks(tmp_path)["out_of_memory"].tolist() == [False, True]
    assert main(["ranks", str(tmp_path)]) == 0
    assert "Rank 1 ran out of memory" in capsys.readouterr().out


def test_a_chrome_trace_gives_the_devices_size(tmp_path):
    events = [
        made.memory(1, GIB, 64, 0, 2 * GIB, 2 * GIB),
        made.memory(2, GIB, 0, 0, 2 * GIB, 2 * GIB, "[OutOfMemory]"),
    ]
    content = made.chrome(events, deviceProperties=[{"id": 0, "totalGlobalMem": 16 * GIB}])
    oom = made.load(tmp_path, content).oom()
    assert oom.cause == "outside" and "over 13.0 GiB" in oom.verdict


def test_nothing_pins_an_expandable_segment():
    found = memprof.load(ROOT / "data" / "gpu-expandable.pickle.gz").fragmentation()
    assert found.largest_free_block > GIB and found.pinned.empty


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
    sizes = found.peak_bytes, found.reserved_at_peak_bytes, found.max_reserved_bytes
    assert sizes == (22 * MIB + 512, 61 * MIB + 512, 61 * MIB + 512)
    assert "22.0 MiB allocated of 61.0 MiB reserved" in repr(found)
    assert "61.0 MiB" in profile.plot(reserved=True).get_legend().get_texts()[0].get_text()


def test_a_run_without_the_evidence(sample):
    assert sample.oom() is None
    with pytest.raises(memprof.MemprofError, match="no reserved total"):
        sample.fragmentation()


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_snapshot_shows_by_its_stacks_that_cudnn_went_on(tmp_path, goes_on):
    layer = [frame("/site-packages/torch/nn/modules/conv.py", 5, "_conv_forward")]
    history = [entry("alloc", MIB, 64, 1, layer), entry("oom", GIB, time=2, frames=layer)]
    history += [] if goes_on else [entry("free_requested", MIB, 64, 3)]
    history += [entry("alloc", MIB, 1 << 30, 4, [frame("train.py", 9)])]
    assert (made.load(tmp_path, snapshot(history)).oom() is None) == goes_on
