"""Recording on the simulated device, as other cards and allocators report it."""

import itertools
import threading
from unittest.mock import patch

import pytest
import torch
from torch import nn

import memprof
from tests.support import GIB, MIB, ROOT
from tests.support.findings import recorded, trainer
from tests.support.gpu import device, on_gpu
from tests.support.scripts import PROGRAMS, python

pytestmark = pytest.mark.xdist_group("gpu")
HIP = 6  # in c10::DeviceType


def step():
    model, x = nn.Linear(512, 512).cuda(), torch.ones(256, 512, device="cuda")
    return trainer(model, lambda: model(x).relu().sum())


@on_gpu
def test_a_rocm_card_is_one_device():
    with patch("memprof.simulation.private._CUDA", HIP):
        profile = recorded(step(), 2)
    assert [each for each in profile.devices if each != "cpu"] == ["cuda:0"]
    assert profile.peak().bytes == torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("blocks", [1, 3])
@on_gpu
def test_frees_on_a_thread_that_the_profiler_does_not_see(blocks):
    work, box, sizes = step(), [], itertools.count(12, 2)
    kept = []

    def with_a_worker():
        kept.append(torch.empty(MIB, dtype=torch.uint8, device="cuda"))
        box.extend(
            torch.empty(next(sizes) * MIB, dtype=torch.uint8, device="cuda") for _ in range(blocks)
        )
        worker = threading.Thread(target=box.clear)
        worker.start()
        worker.join()
        work()

    profile = recorded(with_a_worker, 4)
    assert profile.peak().bytes == torch.cuda.max_memory_allocated()
    assert profile.timeline().iloc[-1].sum() == torch.cuda.memory_allocated()
    assert profile.leaks()["bytes_per_step"].sum() == MIB


@on_gpu
def test_an_allocator_that_reports_nothing_is_refused():
    refused = pytest.raises(memprof.MemprofError, match="cuda:0 gave no memory events")
    with patch("memprof.simulation.private.report"), refused:
        recorded(step(), 2)


@on_gpu
def test_an_allocator_without_statistics_is_recorded():
    with patch("torch.cuda.memory_reserved", side_effect=RuntimeError("no getDeviceStats")):
        profile = recorded(step(), 2)
    assert profile.peak().bytes == torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(("outside", "cause"), [(300 * MIB, "full"), (70 * GIB, "outside")])
@on_gpu
def test_the_context_is_not_another_process(outside, cause):
    from memprof.simulation import private

    count = (device().gpu.memory - outside) // (256 * MIB)
    with memprof.record() as recording:
        kept = [torch.empty(256 * MIB, dtype=torch.uint8, device="cuda") for _ in range(count)]
        private.report_failure(
            256 * MIB, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        )
    oom = memprof.categorize(recording).oom()
    assert (oom.cause, oom.allocated_bytes) == (cause, len(kept) * 256 * MIB)


@on_gpu
def test_a_librarys_workspaces_are_labelled_so():
    """An H200 has one for each thread, and cuBLASLt's for adding the bias."""
    rows = recorded(step(), 2).allocations
    own = rows[rows["reason"] == "the workspace of a math library"]
    assert sorted(own["bytes"]) == [MIB, 32 * MIB, 32 * MIB]


def test_a_first_backward_keeps_its_modules_under_reentrant_checkpoints(tmp_path):
    done = python(tmp_path, PROGRAMS / "first_backward.py", PYTHONPATH=str(ROOT))
    assert done.stdout.splitlines() == ["1.1 0.1"] * 2, done.stderr
