"""The counter of CPU memory, against sizes that are known and against PyTorch's profiler."""

import ctypes
import hashlib
import mmap
import os
import threading
from contextlib import closing
from itertools import accumulate

import numpy as np
import pytest
import torch

from memprof.recording.cpu_counter import CpuCounter, elf
from tests.support import MIB, ROOT


@pytest.fixture
def counter():
    with closing(CpuCounter()) as opened:
        yield opened


def block(size):
    return torch.UntypedStorage(size)


def test_each_library_is_built_from_the_source():
    folder = ROOT / "memprof" / "recording" / "cpu_counter"
    digest = hashlib.sha256((folder / "hooks.c").read_bytes()).hexdigest().encode()
    current = {path.name: digest in path.read_bytes() for path in folder.glob("*.so")}
    assert current == {"hooks-linux-x86_64.so": True, "hooks-linux-aarch64.so": True}, "make hooks"


def test_a_training_step_has_the_profilers_peak_to_the_byte():
    model = torch.nn.Sequential(torch.nn.Linear(64, 300), torch.nn.GELU(), torch.nn.Linear(300, 7))
    optimizer = torch.optim.Adam(model.parameters())
    with closing(CpuCounter()) as counter, torch.profiler.profile(profile_memory=True) as profiler:
        model(torch.randn(50, 64)).square().mean().backward()
        optimizer.step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    assert counter.peak == max(accumulate(changes)) > 300_000
    assert (counter.allocated, counter.total) == (sum(changes), sum(c for c in changes if c > 0))


def test_blocks_of_many_threads_are_counted_and_may_be_freed_by_another(counter):
    kept = []

    def work():
        for _ in range(2000):
            torch.empty(100, dtype=torch.uint8).clone()  # these release the GIL
        kept.append(block(MIB))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (counter.allocated, counter.total) == (4 * MIB, 4 * (MIB + 2000 * 200))
    kept.clear()
    assert (counter.allocated, counter.peak) == (0, 4 * MIB)


def test_more_blocks_than_the_first_tables_hold(counter):
    blocks = [block(1 + number % 7) for number in range(70_000)]
    assert counter.allocated == 4 * 70_000
    del blocks
    assert counter.allocated == 0 and not counter.has_overflowed


def test_an_inner_counter_ignores_older_blocks_and_the_outer_sees_both(counter):
    older = block(1000)
    with closing(CpuCounter()) as inner:
        del older
        newer = block(300)
    block(50)
    assert (inner.peak, inner.total, counter.peak, counter.total) == (300, 300, 1000, 1350)
    del newer
    assert inner.allocated == counter.allocated == 0


def test_a_request_that_fails_is_not_counted(counter):
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        block(1 << 60)
    assert counter.peak == 0


def test_shared_memory_is_counted(counter):
    shared = block(MIB).share_memory_()
    assert (counter.allocated, counter.peak) == (MIB, 2 * MIB)
    del shared
    assert counter.allocated == 0


def test_numpys_memory_is_included_once_and_until_it_dies(counter):
    array, own = np.ones(1000, np.uint8), torch.empty(500, dtype=torch.uint8)
    parts = (array[:600], array[100:200], array[500:], own.numpy()[10:])
    tensors = [own, *map(torch.from_numpy, parts)]
    for _ in range(2):
        counter.include(each.untyped_storage() for each in tensors)
        assert counter.allocated == 1500
    del tensors
    assert counter.allocated == 500


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_counts_of_its_own(counter):
    if not (child := os.fork()):
        block(MIB)
        os._exit(counter.peak != MIB)
    assert os.waitpid(child, 0)[1] == 0 and counter.peak == 0


def test_a_read_only_table_is_written_and_stays_read_only():
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        elf._protect(address, mmap.PROT_READ)
        elf.write_pointer(address + 8, 7)
        assert page[8] == 7 and not elf._is_writable(address)


def test_a_function_that_a_library_does_not_call_has_no_slot():
    with pytest.raises(ValueError, match="no entry for _ZN3c108free_cpu"):
        elf.LoadedLibrary("libc10.so").call_slot("_ZN3c108free_cpu")  # only the start of a name
