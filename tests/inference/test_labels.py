import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function, schedule

import memprof
from benchmarks.common import gpt2
from tests.support import line_of
from tests.support.runs import FLAGS, Loop, nbytes, profiled


@pytest.mark.parametrize("warm", [False, True])
def test_gpt2_has_exactly_its_parameters_and_gradients(warm):
    model, tokens = gpt2(), torch.randint(512, (2, 32))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    if warm:
        step()
    result = memprof.categorize(profiled(step, 2))
    size, timeline = nbytes(model.parameters()), result.timeline()
    assert set(timeline["parameter"]) == {size}
    assert timeline["gradient"].max() == timeline["gradient"].iloc[-1] == size
    assert "unknown" not in timeline


@pytest.mark.parametrize("with_stack", [True, False])
def test_parameters_are_paired_with_their_own_gradients_and_state(with_stack):
    loop = Loop()
    prof = profiled(loop.step, 2, lambda: profile(**FLAGS | {"with_stack": with_stack}))
    table = memprof.categorize(prof, model=loop.model, strict=False).parameters.set_index("name")
    assert len(table) == len(list(loop.model.parameters()))
    for name, weight in loop.model.named_parameters():
        row = table.loc[name]
        assert row["key"].storage == weight.data_ptr()
        assert row["gradient_key"].storage == weight.grad.data_ptr()
        assert row["bytes"] == row["gradient_bytes"] == weight.nbytes
        # Data flow alone cannot tell whose step counter is whose.
        state = [v for k, v in loop.optimizer.state[weight].items() if with_stack or k != "step"]
        assert row["optimizer_state_bytes"] == nbytes(state)


def test_gradients_are_paired_through_autograd_alone():
    loop = Loop(warm=False)
    table = memprof.categorize(
        profiled(lambda: loop.loss().backward()), model=loop.model
    ).parameters
    found = {row.name: row.gradient_key.storage for row in table.itertuples()}
    assert found == {name: w.grad.data_ptr() for name, w in loop.model.named_parameters()}


def test_saved_for_backward_is_what_autograd_saved():
    loop, saved = Loop(), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = loop.loss()
    rows = memprof.categorize(profiled(loop.step)).allocations
    weights = {weight.data_ptr() for weight in loop.model.parameters()}
    assert loss.grad_fn is not None
    assert rows.query("saved_for_backward")["bytes"].sum() == sum(
        size for address, size in saved.items() if address not in weights
    )


def test_backward_memory_belongs_to_its_forward_module_and_line():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(11, 13, bias=False), nn.Linear(13, 17, bias=False)

        def forward(self, x):
            hidden = self.first(x)  # first
            return self.second(hidden)  # second

    model, x = Two(), torch.ones(5, 11)

    def work():
        with record_function("mine"):
            model(x).sum().backward()

    prof = profiled(work)
    rows = memprof.categorize(prof, model=model).allocations.query("phase == 'backward'")
    for size, name in ((11 * 13, "first"), (13 * 17, "second"), (5 * 13, "second")):
        row = rows[rows["bytes"] == size * 4].iloc[0]
        assert (row["module"], row["op"], row["scope"]) == (name, "aten::mm", "mine")
        assert row["source"].endswith(line_of(name))
    assert "Two_0.Linear_1" in set(memprof.categorize(prof).allocations["module"])


def test_steps_come_from_marks_or_else_from_the_optimizer():
    loop = Loop()
    with profile(**FLAGS, schedule=schedule(wait=1, warmup=1, active=3, repeat=1)) as marked:
        for _ in range(5):
            loop.step()
            marked.step()
    for prof, steps in ((marked, [2, 3, 4]), (profiled(loop.step, 3), [0, 1, 2])):
        rows = memprof.categorize(prof).allocations.query("category == 'gradient'")
        assert rows.groupby("step")["bytes"].sum().to_dict() == dict.fromkeys(
            steps, loop.weight_bytes
        )


def test_two_optimizers_make_one_step():
    one, two = Loop(), Loop()
    rows = memprof.categorize(profiled(lambda: (one.step(), two.step()), 3)).allocations
    assert sorted(rows["step"].dropna().unique()) == [0, 1, 2]


def test_numpy_batches_do_not_pile_up():
    loop = Loop()

    def step():
        loop.x = torch.from_numpy(np.ones((48, 24), np.float32))
        loop.step()

    result = memprof.categorize(profiled(step, 5))
    assert result.timeline()["input"].max() == loop.x.nbytes + loop.y.nbytes
    assert result.leaks().empty


def test_what_no_rule_explains_stays_unknown():
    rows = memprof.categorize(profiled(lambda: torch.ones(1000).exp().sum())).allocations
    assert set(rows.query("bytes == 4000")["category"]) == {"unknown"}


@pytest.mark.parametrize(
    ("base", "with_stack"),
    [(torch.optim.Adam, False), (torch.optim.AdamW, True), (torch.optim.RMSprop, True)],
)
def test_a_chrome_trace_knows_an_optimizer_under_any_class_name(base, with_stack, tmp_path):
    loop = Loop(optimizer=type("Tuned", (base,), {}))
    prof = profiled(loop.step, 1, lambda: profile(**FLAGS | {"with_stack": with_stack}))
    prof.export_chrome_trace(str(tmp_path / "trace.json"))
    state = [v for own in loop.optimizer.state.values() for k, v in own.items() if k != "step"]
    assert memprof.load(tmp_path / "trace.json").timeline()["optimizer_state"].max() == nbytes(
        state
    )
