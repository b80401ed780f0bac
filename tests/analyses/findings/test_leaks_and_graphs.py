"""Leaks, and graphs that never run.

Beside each fault is a program that must raise nothing. A promised saving is measured.
"""

import collections
import functools
import gc

import pytest
import torch
from torch import nn

import memprof
from benchmarks.common import plain_profiler
from tests.support import line_of
from tests.support.findings import mlp, of_kind, reads_graphs, recorded, trainer
from tests.support.runs import Loop

pytestmark = pytest.mark.usefixtures("alone")


# Leaks


def test_a_tiny_leak_is_kept_and_layers_share_a_row():
    class Noting(nn.Linear):
        def forward(self, x):
            self.norms = [*getattr(self, "norms", ()), x.detach().norm()]
            return super().forward(x)

    model = nn.Sequential(*(Noting(256, 256) for _ in range(5)))
    step = trainer(model, lambda: model(torch.ones(64, 256)).sum())
    (leak,) = of_kind(recorded(step, 4), "leak")
    assert leak.holder.startswith("model[*].norms[*]") and leak.bytes == 5 * 4 * 4
    assert "20 B more each step" in leak.message and "`self.norms` of Noting" in leak.fix


@reads_graphs
def test_a_list_of_losses_is_one_leak_with_its_graphs():
    loop, losses = Loop(), []

    def step():
        loop.step()
        losses.append(loop.model.stem(loop.x).tanh().sum())  # logged

    (leak,) = of_kind(recorded(step, 4), "leak")
    assert "autograd graphs" in leak.message and "`.detach()`" in leak.fix
    assert leak.source.endswith(line_of("logged")) and leak.bytes == 4 * (48 * 64 * 4 + 4)


def test_a_cache_and_a_list_of_errors():
    loop, errors = Loop(), []
    table = functools.cache(lambda number: torch.ones(1000))

    def check():
        batch = torch.ones(3000)
        raise ValueError(len(batch))

    def step():
        loop.step()
        table(len(errors))
        try:
            check()
        except ValueError as error:
            errors.append(error)

    first, second = of_kind(recorded(step, 4), "leak")
    assert first.holder.startswith("batch in check, in the traceback of errors[*]")
    assert (first.bytes, second.bytes) == (48_000, 16_000) and "table.cache_clear()" in second.fix


@pytest.mark.parametrize("collects", [False, True])
def test_a_cycle_is_no_leak_if_the_script_collects_it(collects):
    loop = Loop()

    def step():
        knot = {"value": torch.ones(5000)}
        knot["self"] = knot
        loop.step()
        del knot
        gc.collect(2 if collects else 1)

    assert ["cycle" in row.message for row in of_kind(recorded(step, 4), "leak")] == [True][
        collects:
    ]


def test_without_holders_a_leak_is_named_by_its_line_and_the_lack_is_said_once():
    loop, kept = Loop(), []
    profile = recorded(lambda: (loop.step(), kept.append(loop.x * 2)), 4, plain_profiler)  # doubled
    (leak,) = of_kind(profile, "leak")
    assert leak.source.endswith(line_of("doubled")) and profile.findings()["holder"].isna().all()
    assert repr(profile).count("who holds") == 1


@pytest.mark.parametrize("is_read", [False, True])
def test_what_inference_collects_is_a_leak_only_if_nothing_reads_it(is_read):
    model, answers = mlp(), []

    @torch.no_grad()
    def serve():
        for _ in range(5):
            answers.append(model(torch.ones(64, 32)).mean(0))
        return is_read and torch.stack(answers)

    assert [row.kind for row in of_kind(recorded(serve), "leak", "gathered")] == ["leak"][is_read:]


def test_longer_and_longer_sequences_of_states_are_no_leak():
    cell, lengths, last = nn.GRUCell(8, 8), iter(range(3, 99, 3)), {}

    def loss():
        states = last["states"] = [torch.zeros(2, 8)]
        for _ in range(next(lengths)):
            states.append(cell(torch.ones(2, 8), states[-1]))
        return states[-1].sum()

    profile = recorded(trainer(cell, loss), 5)
    assert profile.leaks().empty and not of_kind(profile, "leak", "no_grad")


@reads_graphs
def test_a_recurrent_state_is_blamed_and_not_the_output_behind_it():
    def main():
        cell, head, hidden, out = nn.GRUCell(64, 64), nn.Linear(64, 1), torch.zeros(32, 64), None
        with memprof.record() as recording:
            for _ in range(4):
                hidden = cell(torch.ones(32, 64), hidden)
                out = head(hidden)
                out.sum().backward(retain_graph=True)
                recording.step()
        return memprof.categorize(recording)

    (leak,) = of_kind(main(), "leak")
    assert "`.detach()`" in leak.fix and "`hidden` in main" in leak.fix


def test_a_hook_that_is_registered_in_every_step():
    loop = Loop()

    def step():
        store = {}
        loop.model.stem.register_forward_hook(
            lambda *given: store.update(last=given[2].detach() * 2)
        )
        loop.step()

    (leak,) = of_kind(recorded(step, 4), "leak")
    assert "_forward_hooks" in leak.holder and "`remove()`" in leak.fix


def test_an_object_with_a_cycle_that_goes_once_at_the_end_hides_no_holder():
    class Trainer:
        def __init__(self):
            self.loop, self.history, self.callbacks = Loop(), [], [self.fit]

        def fit(self, keeps):
            for _ in range(5):
                self.history += [torch.ones(5000)] if keeps else []
                self.loop.step()

    clean, leaky = (recorded(lambda k=keeps: Trainer().fit(k)) for keeps in (False, True))
    assert not clean.findings()["message"].str.contains("cycle").any()
    assert [row.holder for row in of_kind(leaky, "leak")] == ["self.history[*] in Trainer.fit"]


def test_bounded_queues_and_transforms_are_no_leak():
    loop, recent, ahead = Loop(), collections.deque(maxlen=50), []
    slope = torch.func.vmap(torch.func.grad(lambda row: loop.model(row).sum()))

    def step():
        recent.append(loop.x * 2)
        ahead[:] = [*ahead[-1:], loop.x * 3]  # as a loader fetches ahead
        loop.step()

    assert not of_kind(recorded(step, 3), "leak")
    assert not of_kind(recorded(lambda: (slope(loop.x), loop.step()), 4), "leak")


# Graphs that never run


@pytest.mark.parametrize("recorder", [plain_profiler, memprof.record])
def test_inference_without_no_grad(recorder):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(8)))

    def infer():
        return model(torch.ones(512, 128)).argmax(-1)  # inferred

    profile = recorded(infer, 1, recorder)
    (found,) = of_kind(profile, "no_grad")
    saving = profile.peak().bytes - recorded(torch.no_grad()(infer), 1, recorder).peak().bytes
    assert found.source.endswith(line_of("inferred")) and 0.8 * found.bytes < saving <= found.bytes


def test_a_teacher_inside_the_model_is_found_and_an_unused_head_is_not():
    class Distilled(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher, self.spare = mlp(), mlp(), mlp()

        def forward(self, x):
            target = self.teacher(x).detach()  # taught
            return (self.student(x) - target).square().mean(), self.spare(x)

    model = Distilled()
    step = trainer(model, lambda: model(torch.ones(256, 32))[0])
    assert [
        row.source[-len(line_of("taught")) :] for row in of_kind(recorded(step, 2), "no_grad")
    ] == [line_of("taught")]


def test_a_pass_whose_backward_may_be_yet_to_come_is_not_blamed():
    model, cell, pending = mlp(), nn.GRUCell(256, 256), []
    step = trainer(model, lambda: model(torch.ones(256, 32)).sum())

    def unroll():
        pending[:] = [torch.zeros(64, 256)]
        for _ in range(6):
            pending.append(cell(pending[0], pending[-1]))

    def fail():
        with pytest.raises(RuntimeError):
            torch.empty(1 << 60, dtype=torch.uint8).add(model(torch.ones(256, 32)))

    def run_out():
        result = model(torch.ones(256, 32))
        fail()
        return len(result)

    works = (lambda: (step(), pending.append(model(torch.ones(256, 32)))), unroll, run_out)
    assert [of_kind(recorded(work), "no_grad") for work in works] == [[]] * 3


def test_a_line_that_two_callers_run_without_backward_is_one_finding():
    model, x = mlp(), torch.randn(2048, 32)

    def predict(rows):
        return float(model(x[:rows]).detach().sum())

    def evaluate():
        predict(2048)
        predict(1024)

    (found,) = of_kind(recorded(evaluate, 2), "no_grad")
    assert "4 times" in found.message
