"""Tests with a budget of 10 MiB. Those whose names start with `test_within` keep to it."""

import _thread
import cProfile
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import profiler_legacy

from memprof.recording.cpu_counter import counter, hooks

pytestmark = pytest.mark.memprof_budget("10 MiB")
PROFILERS = {
    "kineto": torch.profiler.profile,
    "legacy": profiler_legacy.profile,
    "cProfile": cProfile.Profile,
}


def tensor(mebibytes):
    return torch.ones(mebibytes << 18)


BYSTANDER, DISPOSABLE = tensor(30), {"tensor": tensor(20)}


def on_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture
def six():
    return tensor(6)


@pytest.fixture
def unused():
    return tensor(20)


@pytest.fixture
def spike_before():
    tensor(20)


@pytest.fixture
def spike_after():
    yield
    tensor(20)


@pytest.fixture(scope="module")
def shared():
    tensor(20)
    yield
    tensor(20)


@pytest.fixture
def profiled():
    with torch.profiler.profile():
        yield


@pytest.fixture(scope="class")
def unknown_processor():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "machine", lambda: "riscv64")
        patch.setattr(counter, "_tested_library", hooks.installed.__wrapped__)
        yield


@pytest.mark.usefixtures("unknown_processor")
class TestElsewhere:
    def test_within_without_the_counter(self):
        tensor(9)

    def test_a_thread_without_the_counter(self):
        on_thread(tensor, 1)


def test_on_a_thread():
    on_thread(tensor, 20)


def test_on_a_thread_that_python_does_not_know():
    done = threading.Event()
    _thread.start_new_thread(lambda: (tensor(20).numel(), done.set()), ())
    done.wait()


def test_two_threads_together():
    held = tensor(6)
    assert len(on_thread(tensor, 6)) == len(held)


@pytest.mark.parametrize("name", PROFILERS)
def test_under_its_own_profiler(name):
    with PROFILERS[name]():
        tensor(20)


def test_under_a_fixtures_profiler(profiled):
    tensor(20)


def test_freeing_an_older_tensor_makes_no_room():
    DISPOSABLE.clear()
    on_thread(tensor, 20)


def test_a_spike_in_setup(spike_before):
    tensor(1)


def test_a_spike_in_teardown(spike_after):
    tensor(1)


def test_a_thread_beside_an_older_tensor(six):
    six.sum()
    on_thread(tensor, 8)


def test_a_thread_reads_a_global():
    on_thread(lambda: BYSTANDER.sum())


@pytest.mark.memprof_budget(activation="1 MiB")
def test_a_category_beside_a_thread():
    on_thread(tensor, 6)


def test_in_another_process():
    subprocess.run([sys.executable, "-c", "sum(range(10**7))"], check=True)


def test_within_on_a_thread_again_and_again():
    for _ in range(5):
        on_thread(tensor, 9)


def test_within_using_what_a_thread_made():
    on_thread(tensor, 9).sum()


@pytest.mark.parametrize("name", PROFILERS)
def test_within_under_its_own_profiler(name):
    with torch.profiler.record_function("outer"), PROFILERS[name]() as profiler:
        tensor(9)
    if name != "cProfile":
        assert "aten::ones" in [each.key for each in profiler.key_averages()]


def test_within_under_a_profiler_on_a_thread():
    def profile():
        with torch.profiler.profile() as profiler:
            tensor(9)
        return [each.key for each in profiler.key_averages()]

    assert "aten::ones" in on_thread(profile)


def test_within_under_a_fixtures_profiler(profiled):
    tensor(9)


@pytest.mark.memprof_budget("11 MiB")
def test_within_with_a_data_loader():
    rows = torch.utils.data.TensorDataset(torch.ones(8, 1 << 18))
    assert len(list(map(len, torch.utils.data.DataLoader(rows, num_workers=1)))) == 8


def test_within_with_no_tensor():
    pass


def test_within_beside_an_unused_fixture_and_a_shared_one(unused, six, shared):
    six.sum()


def test_within_on_the_meta_device():
    torch.nn.Linear(10_000, 10_000, device="meta")
