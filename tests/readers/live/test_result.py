import gc
import weakref
from functools import partial

import pytest
import torch
from torch.profiler import profile, schedule

import memprof
from tests.support import MIB, line_of
from tests.support.runs import FLAGS, Loop, profiled, report_on_accelerator


def test_every_form_of_result_gives_the_same_peak():
    loop, seen = Loop(), []
    prof = profiled(loop.step)
    with torch.autograd.profiler.profile(**FLAGS, use_kineto=True) as inner:
        loop.step()
    with profile(**FLAGS, on_trace_ready=lambda p: seen.append(memprof.categorize(p))):
        loop.step()
    results = [prof, prof.profiler.kineto_results, inner]
    peaks = [each.peak().by("category") for each in (*map(memprof.categorize, results), *seen)]
    assert all(peak.equals(peaks[0]) for peak in peaks)
    assert peaks[0]["parameter"] == loop.weight_bytes


def test_no_torch_object_is_kept():
    loop = Loop()
    prof = profiled(loop.step)
    result = memprof.categorize(prof, model=loop.model)
    references = [weakref.ref(each) for each in (prof, prof.profiler.kineto_results, loop.model)]
    del prof, loop
    gc.collect()
    assert [each() for each in references] == [None] * 3 and result.peak().bytes


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({}, "record_shapes=True, profile_memory=True, with_stack=True"),
        ({"record_shapes": True, "with_stack": True}, "profile_memory=True"),
        ({"profile_memory": True}, "record_shapes=True, with_stack=True"),
    ],
)
def test_missing_flags_are_named(flags, named):
    with pytest.raises(ValueError) as error:
        memprof.categorize(profiled(lambda: torch.ones(4), 1, lambda: profile(**flags)))
    assert str(error.value) == f"{named} required for memory profiling."
    assert isinstance(error.value, memprof.MemprofError)


def test_a_raw_result_is_held_to_the_flags_too():
    prof = profiled(lambda: torch.ones(4) + 1, 1, profile)
    with pytest.raises(ValueError, match=r"^record_shapes=True, profile_memory=True, with_stack"):
        memprof.categorize(prof.profiler.kineto_results)


def test_without_strict_the_notes_say_what_is_lost():
    loop = Loop(warm=False)
    result = memprof.categorize(
        profiled(loop.step, 2, lambda: profile(profile_memory=True)), strict=False
    )
    assert all(flag in " ".join(result.notes) for flag in ("record_shapes=True", "with_stack=True"))
    assert result.timeline()["gradient"].max() == loop.weight_bytes
    with pytest.raises(memprof.MemprofError, match="needs data flow"):
        _ = result.graph


def test_unusable_profilers_say_why():
    with profile(**FLAGS) as prof, pytest.raises(memprof.MemprofError, match="still running"):
        memprof.categorize(prof)
    for wait in (5, 0):  # ends while waiting, and during the warm-up
        with profile(**FLAGS, schedule=schedule(wait=wait, warmup=3, active=1)) as prof:
            torch.ones(8)
            prof.step()
        with pytest.raises(memprof.MemprofError, match="active step"):
            memprof.categorize(prof)
    with pytest.raises(memprof.MemprofError, match="profile_all_threads"):
        memprof.categorize(profiled(lambda: None))
    with pytest.raises(memprof.MemprofError, match="not int"):
        memprof.categorize(3)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="memory events were kept then")
@pytest.mark.parametrize("recorder", [partial(profile, **FLAGS), memprof.record])
def test_profiling_all_threads_loses_memory_and_says_so(recorder):
    config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    prof = profiled(Loop().step, 1, partial(recorder, experimental_config=config))
    with pytest.raises(memprof.MemprofError, match="profile_all_threads"):
        memprof.categorize(prof)


def test_a_reused_address_is_a_new_tensor():
    held = [torch.ones(3000) for _ in range(200)]
    addresses = {tensor.data_ptr() for tensor in held}

    def replace_each():
        torch._foreach_neg_(held)
        held.clear()
        held.extend(torch.zeros(3000).add_(1) for _ in range(200))

    result = memprof.categorize(profiled(replace_each))
    assert addresses & {tensor.data_ptr() for tensor in held}, "no address was reused"
    blocks = result.allocations.query("bytes == 12000")
    assert len(blocks) == blocks["tensor_id"].nunique() == 400
    assert blocks["start_ns"].isna().sum() == 200


def test_a_resized_tensor_keeps_its_id_and_empty_ones_share_none():
    def work():
        grown = torch.ones(100)
        grown.resize_(5000)
        raw = torch.ones(11)
        raw.untyped_storage().resize_(4000)
        raw.sum()
        first, second = torch.empty(0), torch.empty(0)
        first.resize_(300).fill_(1)
        second.resize_(700).fill_(1)

    ids = memprof.categorize(profiled(work)).allocations.set_index("bytes")["tensor_id"]
    assert ids[400] == ids[20000] and ids[44] == ids[4000]
    assert len({ids[400], ids[1200], ids[2800]}) == 3


def test_operators_written_as_symbols_get_their_own_line():
    x = torch.ones(50)

    def work():
        a = x * x  # product
        b = torch.cat([a, a])
        c = b + b  # sum
        for _ in range(2):
            d = c[[0, 1, 2]]  # index
            e = d * d  # second product
        return e

    rows = memprof.categorize(profiled(work)).allocations
    found = {
        (r.op, r.bytes): r.source.rpartition("/")[2] for r in rows.dropna(subset="op").itertuples()
    }
    assert found["aten::mul", 200] == line_of("product")
    assert found["aten::add", 400] == line_of("sum")
    assert found["aten::index", 12] == line_of("index")
    assert found["aten::mul", 12] == line_of("second product")


def test_a_sum_inside_a_modules_call_keeps_its_line():
    class Block(torch.nn.Module):
        def forward(self, x):
            x = self.norm(x + x)  # first sum
            return self.norm(x + x)  # second sum

    block = Block()
    block.norm = torch.nn.Tanh()
    rows = memprof.categorize(profiled(lambda: block(torch.ones(50)))).allocations
    lines = [each.rpartition("/")[2] for each in rows.query("op == 'aten::add'")["source"]]
    assert lines == [line_of("first sum"), line_of("second sum")]


def test_accelerator_events_follow_the_allocators_totals():
    def work():
        torch.ones(10 * MIB, dtype=torch.uint8)
        report_on_accelerator(0, 4096, MIB, MIB, 2 * MIB)
        report_on_accelerator(1, 4096, MIB, 6 * MIB, 20 * MIB)
        report_on_accelerator(1, 8192, -2 * MIB, 4 * MIB, 20 * MIB)

    result = memprof.categorize(profiled(work))
    assert result.devices == ["cuda:1", "cuda:0", "cpu"]
    assert result.timeline().sum(axis=1).tolist() == [5 * MIB, 6 * MIB, 4 * MIB]
    assert result.peak().by("category")["untraced"] == 5 * MIB
    assert result.peak(torch.device("cuda:0")).bytes == MIB
    with pytest.raises(memprof.MemprofError, match="cuda:1, cuda:0, cpu"):
        result.plot("cuda:7")
