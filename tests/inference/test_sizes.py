import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode

import memprof
from memprof import inference
from memprof.inference.lifetimes.overlaps import count_once
from memprof.trace import BEFORE, Allocations, Origin
from tests.support.runs import profiled
from tests.support.text import Writer

pytestmark = pytest.mark.usefixtures("alone")


def recorded(work, steps=1):
    return memprof.categorize(profiled(work, steps, memprof.record))


def net():
    return nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 64))


def test_windows_on_one_array_count_once():
    array = np.ones((100, 256), "f4")
    windows = [torch.from_numpy(array[start : start + 50]) for start in range(0, 51, 2)]
    assert recorded(lambda: windows[3].sum()).timeline().iloc[0].sum() == array.nbytes


@given(st.lists(st.tuples(*[st.integers(1, 20)] * 4), min_size=1, max_size=12))
def test_a_wrapper_keeps_the_bytes_that_no_longer_lived_one_covers(rows):
    address, size, start, life = np.array(rows).T
    blocks = Allocations.of(address=address, bytes=size, start=start, end=start + life)
    everything = np.ones(len(rows), bool)
    own = [set(range(a, a + n)) for a, n in zip(address, size, strict=True)]
    order = sorted(range(len(rows)), key=lambda i: (-blocks.end[i], start[i], address[i]))
    expected = {
        i: len(own[i].difference(*(own[j] for j in order[:at] if start[j] <= start[i])))
        for at, i in enumerate(order)
    }
    assert dict(enumerate(count_once(blocks, everything, everything).bytes)) == expected


def test_weights_in_a_mapped_file_are_parameters_and_the_rest_of_it_is_not(tmp_path):
    path = tmp_path / "saved.pt"
    torch.save({"model": net().state_dict(), "other": torch.ones(50_000)}, path)
    with torch.no_grad(), memprof.record() as recording:
        with torch.device("meta"):
            model = net()
        model.load_state_dict(torch.load(path, mmap=True)["model"], assign=True)
        model(torch.ones(1, 256))
    result = memprof.categorize(recording)
    last = result.timeline().iloc[-1]
    assert last["parameter"] == sum(weight.nbytes for weight in model.parameters())
    assert last.sum() == path.stat().st_size
    assert "meta" not in " ".join(result.notes)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(("dtype", "width"), [(torch.qint8, 1), (torch.float16, 2)])
def test_quantized_weights_are_parameters(dtype, width):
    model = torch.ao.quantization.quantize_dynamic(net(), dtype=dtype, inplace=True)
    gc.collect()
    result = recorded(lambda: model(torch.ones(1, 256)))
    assert result.parameters.groupby("name")["bytes"].sum().tolist() == [
        256 * 128 * width + 128 * 4,
        128 * 64 * width + 64 * 4,
    ]


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_run_without_memory_says_so(mode):
    with mode():
        model = net()
        result = recorded(lambda: model(torch.ones(8, 256)).mul(2).sum().backward())
    assert "meta or fake tensors" in result.notes[0]


def test_a_stale_size_does_not_make_a_neighbour_seem_new():
    """The profiler keeps the size of a block that is freed while it is off, for the next free
    at that address."""
    trace = Writer("old freed state; del freed; sum(state)").trace()
    blocks = trace.allocations.replace(
        address=np.array([4096, 4096 + 256]),
        bytes=np.array([16384, 128]),
        origin=np.array([Origin.REPORTED, Origin.SEEN]),
    )
    assert inference.build(replace(trace, allocations=blocks)).rows.start[1] == BEFORE
