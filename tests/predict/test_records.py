"""The records that declare `what_if`'s arguments and the optimizers.

The two tests named `test_recipe_...` follow the recipes in CONTRIBUTING.md.
"""

import inspect
import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import memprof
from memprof.predict import Change
from memprof.predict.advice.code import Code
from memprof.predict.advice.option import Cost, Option, Proposal
from memprof.predict.change import ARGUMENTS, Advice, Argument, Stage
from memprof.predict.step import HeldBy
from memprof.semantics import optimizers
from memprof.semantics.optimizers import TICKS_PER_WEIGHT, Replacement, Scratch
from tests.support.findings import recorded

DOCS = Path(__file__).parents[2] / "docs" / "predict.md"


def test_the_signature_of_what_if_matches_the_records():
    _, *parameters = inspect.signature(memprof.MemoryProfile.what_if).parameters.values()
    assert [each.name for each in parameters] == list(ARGUMENTS), (
        "MemoryProfile.what_if and memprof/predict/arguments.py must list the same arguments, "
        "in the same order"
    )
    for each in parameters:
        record = ARGUMENTS[each.name]
        assert record.parse(each.default) == record.default, (
            f"the default of what_if({each.name}=) differs from that of its record"
        )


@pytest.mark.parametrize("name", ARGUMENTS)
def test_what_if_passes_each_argument_to_its_record(sample, monkeypatch, name):
    seen, marker, record = [], object(), ARGUMENTS[name]
    spy = replace(record, parse=lambda value: seen.append(value) or record.default)
    monkeypatch.setitem(ARGUMENTS, name, spy)
    sample.what_if(**{name: marker})
    assert marker in seen, f"MemoryProfile.what_if does not pass {name} to Change.of"


def test_the_docs_list_every_argument_and_optimizer():
    text = DOCS.read_text()
    assert not [name for name in ARGUMENTS if f"| `{name}` |" not in text]
    assert not [name for name in optimizers.predictable_optimizers() if f'`"{name}"`' not in text]


def test_changes_combine_by_their_records_and_survive_json():
    first = Change.of(checkpoint="a.*", batch_scale=4, accumulate=2, optimizer="SGD")
    second = Change.of(checkpoint=["b"], batch_scale=0.25, accumulate=3, no_grad=True)
    both = Change.combine([first, second])
    assert str(both) == "checkpoint=['a.*', 'b'], accumulate=3, optimizer='sgd', no_grad=True"
    again = Change.of(**json.loads(json.dumps(both.arguments())))
    assert again == both and hash(again) == hash(both)
    with pytest.raises(memprof.MemprofError, match="no fused adafactor"):
        Change.combine([Change.of(optimizer="adafactor"), Change.of(fused_optimizer=True)])


@pytest.mark.parametrize(
    "record",
    [each for each in optimizers.OPTIMIZERS if hasattr(torch.optim, each.name)],
    ids=lambda record: record.name,
)
def test_an_optimizers_record_matches_torch(record):
    weight, real = nn.Parameter(torch.ones(5, 7)), getattr(torch.optim, record.name)
    weight.grad, optimizer = torch.ones(5, 7), real([weight])
    optimizer.step()
    state = optimizer.state[weight]
    assert [tuple(each.shape) for each in state.values() if each.dim()] == record.state((5, 7))
    assert ("step" in state) == record.has_step_count
    assert ("fused" in inspect.signature(real).parameters) == record.can_fuse
    source = inspect.getfile(inspect.unwrap(real.__init__))
    assert record.file is None or re.search(record.file, source)


class Training:
    """A loop whose memory is mostly weights, gradients and optimizer state."""

    def __init__(self, optimizer):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))
        self.names = {"model": model, "optimizer": optimizer(model.parameters(), lr=1e-4)}

    def step(self):
        self.names["model"](torch.ones(8, 512)).sum().backward()
        self.names["optimizer"].step()
        self.names["optimizer"].zero_grad()

    def profile(self, pasted=""):
        exec(pasted, self.names)
        self.step()
        return recorded(self.step, 2)


@pytest.mark.usefixtures("alone")
def test_recipe_for_a_what_if_change(monkeypatch):
    """Adds `step_in_backward`: plain SGD updates each weight as soon as its gradient is ready."""

    def free_each_gradient_at_once(step, _):
        return step.without_holds(step.holds.by == HeldBy.GRAD)

    def propose(evaluator):
        code = Code.of(
            "Run once, before the loop.",
            "def update(weight):",
            '    weight.data.sub_(weight.grad, alpha=optimizer.defaults["lr"])',
            "    weight.grad = None",
            "for weight in model.parameters():",
            "    weight.register_post_accumulate_grad_hook(update)",
        )
        change = Change(step_in_backward=True)
        return Proposal([Option("step in backward", Cost.TIME, code, change)])

    record = Argument(
        "step_in_backward",
        default=False,
        parse=bool,
        apply={Stage.LIFETIMES: free_each_gradient_at_once},
        advice=Advice("bool", propose, plan_order=1),
    )
    monkeypatch.setitem(ARGUMENTS, record.name, record)
    training = Training(torch.optim.SGD)
    before = training.profile()
    (row,) = before.suggest().query("step_in_backward").to_dict("records")
    plan = before.suggest(row["peak_bytes"]).iloc[0]
    with monkeypatch.context() as patch:  # stands in for the new argument of `what_if`
        patch.setattr(Change, "of", partial(Change.of, step_in_backward=True))
        predicted = before.what_if()

    real = training.profile(row["code"]).peak().bytes
    assert real < 0.7 * before.peak().bytes
    assert predicted.peak().bytes == row["peak_bytes"] == pytest.approx(real, rel=0.01)
    assert "step_in_backward=True" in predicted.notes[0]
    assert plan["change"] == "the cheapest plan that fits: step in backward"


@pytest.mark.usefixtures("alone")
def test_recipe_for_an_optimizer(monkeypatch):
    """Adds RMSprop as though memprof had no record of it."""

    def scratch(weights, is_foreach):
        """The root of `square_avg`, which lives until the next weight's is computed."""
        last = TICKS_PER_WEIGHT * len(weights) - 1
        for at in range(len(weights)):
            start = TICKS_PER_WEIGHT * at
            yield Scratch(
                at, start, last if is_foreach else min(start + TICKS_PER_WEIGHT + 1, last)
            )

    record = optimizers.Optimizer(
        "RMSprop",
        optimizers.like_weight(1),
        file=r"torch/optim/rmsprop\.py$",
        scratch=scratch,
        replacement=Replacement(
            "RMSprop has no momentum by default.",
            ("optimizer = torch.optim.RMSprop(model.parameters())",),
        ),
    )
    others = [each for each in optimizers.OPTIMIZERS if each.name != record.name]
    monkeypatch.setattr(optimizers, "OPTIMIZERS", [*others, record])
    training = Training(torch.optim.Adam)
    before = training.profile()
    predicted = before.what_if(optimizer="rmsprop").peak()
    (row,) = before.suggest().query("optimizer == 'rmsprop'").to_dict("records")

    after = training.profile(row["code"])
    real = after.peak()
    assert real.bytes < 0.85 * before.peak().bytes
    assert predicted.bytes == row["peak_bytes"] == pytest.approx(real.bytes, rel=0.001)
    assert predicted.by("category")["optimizer_state"] == real.by("category")["optimizer_state"]
    assert "no momentum" in row["code"] and "rmsprop" not in set(after.suggest()["optimizer"])
    assert optimizers.name_from_stacks_or_operators(["torch/optim/rmsprop.py"], []) == "RMSprop"
    with pytest.raises(memprof.MemprofError, match="no fused rmsprop"):
        before.what_if(optimizer="rmsprop", fused_optimizer=True)
