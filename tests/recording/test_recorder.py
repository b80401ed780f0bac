import gc
import json
import threading
import weakref

import pytest
import torch
from torch.profiler import profile, record_function, schedule
from torch.testing._internal.two_tensor import TwoTensor

import memprof
from memprof.readers.live import ooms, torch_versions
from memprof.readers.live.torch_versions import CAN_READ_SAVED_TENSORS
from tests.support import level_at, line_of
from tests.support.runs import Loop, nbytes, profiled

pytestmark = pytest.mark.usefixtures("alone")


def test_what_was_alive_has_its_true_size_role_and_name():
    loop = Loop()
    loop.model.register_buffer("idle", torch.ones(777))
    whole = torch.ones(5000)[:10]
    prof = profiled(lambda: whole + 1, 1, memprof.record)
    result = memprof.categorize(prof)
    first = result.timeline().iloc[0]
    assert isinstance(prof, profile)
    assert first["parameter"] == first["gradient"] == loop.weight_bytes
    assert first["optimizer_state"] == sum(
        nbytes(s.values()) for s in loop.optimizer.state.values()
    )
    assert first["buffer"] == 777 * 4
    assert first["unknown"] == 20000 + loop.x.nbytes + loop.y.nbytes
    assert set(result.parameters["name"]) == set(dict(loop.model.named_parameters()))


def test_a_model_built_in_the_window_is_named():
    with memprof.record() as recording:
        loop = Loop()
    result = memprof.categorize(recording)
    assert set(result.parameters["name"]) == set(dict(loop.model.named_parameters()))
    assert result.parameters["gradient_bytes"].sum() == loop.weight_bytes


def test_the_moment_of_each_death_is_seen_from_any_thread():
    held = {"here": torch.ones(1000), "there": torch.ones(2000), "never": torch.ones(3000)}
    with memprof.record() as recording:
        with record_function("dying"):
            del held["here"]
        thread = threading.Thread(target=held.pop, args=["there"])
        thread.start()
        thread.join()
        torch.ones(1)
    result = memprof.categorize(recording)
    assert result.window(scope="dying").timeline().sum(axis=1).tolist() == [24000, 20000]
    assert result.timeline().iloc[-1].sum() == 12000


@pytest.mark.skipif(not CAN_READ_SAVED_TENSORS, reason="this torch hides saved tensors")
def test_a_graph_leaked_earlier_is_counted():
    weight = torch.ones(1000, requires_grad=True)
    kept = weight.exp().sigmoid().sum()
    result = memprof.categorize(profiled(lambda: torch.ones(1), 1, memprof.record))
    assert result.timeline()["activation"].iloc[0] == 2 * 4000 + kept.nbytes


def test_the_insides_of_a_tensor_subclass_are_counted():
    model = torch.nn.Linear(10, 10, bias=False)
    model.weight = torch.nn.Parameter(TwoTensor(torch.ones(10, 10), torch.ones(10, 10)))
    result = memprof.categorize(profiled(lambda: torch.ones(1), 1, memprof.record))
    assert result.peak().by("category")["parameter"] == 800


def test_it_changes_nothing_and_keeps_nothing():
    plain, recorded = Loop(), Loop()
    plain.step()
    prof = profiled(recorded.step, 1, memprof.record)
    assert all(map(torch.equal, plain.model.parameters(), recorded.model.parameters()))
    storage = recorded.model.head.weight.untyped_storage()
    assert weakref.getweakrefcount(storage) == 0
    reference = weakref.ref(storage)
    del storage, recorded
    assert reference() is None and memprof.categorize(prof).peak().bytes


def test_each_window_of_a_schedule_has_its_own_live_scan():
    loop, kept, windows = Loop(), [], []
    plan = schedule(wait=0, warmup=1, active=1)
    with memprof.record(
        schedule=plan, on_trace_ready=lambda p: windows.append(memprof.categorize(p))
    ) as prof:
        for _ in range(6):
            loop.step()
            kept.append(torch.ones(250))
            prof.step()
    opening = [int(each.timeline().iloc[0].sum()) for each in windows]
    assert [size - opening[0] for size in opening] == [0, 2000, 4000]


@pytest.mark.parametrize(("caught", "needs_export"), [(True, False), (False, False), (True, True)])
def test_a_real_out_of_memory_error(caught, needs_export, tmp_path, monkeypatch):
    if needs_export:  # as before torch 2.13
        monkeypatch.setattr(ooms, "HAS_TRACE_ACTIVITIES", False)
    loop = Loop()
    recording = memprof.record()
    with pytest.raises(ZeroDivisionError if caught else RuntimeError), recording:
        loss = loop.loss()
        try:
            torch.empty(1 << 60, dtype=torch.uint8)  # too much
        except RuntimeError:
            if not caught:
                raise
        raise ZeroDivisionError(loss)
    recording.export_chrome_trace(str(tmp_path / "trace.json"))
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    result = memprof.categorize(recording)
    oom = result.oom()
    assert (oom.requested_bytes, oom.op, oom.cause) == (1 << 60, "aten::empty", "too_large")
    assert oom.source.endswith(line_of("too much")) and "1.00 EiB requested >" in oom.verdict
    assert oom.alive["parameter"] == loop.weight_bytes
    assert oom.alive.sum() == level_at(result, oom.time_ns).sum()
    assert "out of memory" in [text.get_text() for text in result.plot().texts]
    assert memprof.load(tmp_path / "trace.json").oom().requested_bytes == 1 << 60


def test_a_profiler_that_cannot_start_leaves_no_callback(monkeypatch):
    callbacks = list(gc.callbacks)
    monkeypatch.setattr(profile, "start_trace", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        memprof.record().start_trace()
    assert gc.callbacks == callbacks


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy")
    with pytest.raises(memprof.MemprofError, match=r"needs torch 2\.7 or later"):
        torch_versions.require_recording_support()


def test_a_name_that_is_not_utf8_costs_only_that_name():
    enter = torch.ops.profiler._record_function_enter_new
    with memprof.record() as recording:
        scope = enter(b"\xff\xfe")
        kept = torch.ones(1000)
        torch.ops.profiler._record_function_exit._RecordFunction(scope)
        with pytest.raises(RuntimeError):
            torch.empty(1 << 60, dtype=torch.uint8)
    result = memprof.categorize(recording)
    assert result.allocations[["scope", "bytes"]].values.tolist() == [
        ["<invalid name>", kept.nbytes]
    ]
    assert result.oom().requested_bytes == 1 << 60
