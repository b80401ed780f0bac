"""What only the graph can tell, on real runs."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import memprof
from benchmarks.common import gpt2, plain_profiler
from memprof.graph import run_index
from tests.support.runs import Net, profiled

RECORDERS = pytest.mark.parametrize("recorder", [plain_profiler, memprof.record])


class Bare:
    """Weights of one shape, with no module and no Optimizer to state anything."""

    def __init__(self, update):
        self.weights = [torch.randn(16, 16, requires_grad=True) for _ in range(3)]
        self.moments = [[torch.zeros(16, 16) for _ in self.weights] for _ in range(2)]
        self.x, self.update = torch.randn(40, 16), update

    def step(self):
        hidden = self.x
        for weight in self.weights:
            hidden, weight.grad = (hidden @ weight).tanh(), None
        hidden.sum().backward()
        with torch.no_grad():
            self.update(self.weights, [weight.grad for weight in self.weights], *self.moments)


def one_by_one(*lists):
    for weight, gradient, mean, square in zip(*lists, strict=True):
        mean.mul_(0.9).add_(gradient * 0.1)
        square.mul_(0.99).add_(gradient * gradient * 0.01)
        weight.sub_(0.01 * mean / (square.sqrt() + 1e-8))


def all_at_once(weights, gradients, means, squares):
    decayed = torch._foreach_add(gradients, weights, alpha=0.1)
    torch._foreach_lerp_(means, decayed, 0.1)
    torch._foreach_addcmul_(squares, decayed, decayed)
    torch._foreach_addcdiv_(weights, means, torch._foreach_sqrt(squares), -0.01)


@pytest.mark.parametrize("update", [one_by_one, all_at_once])
def test_bare_weights_have_their_pairs_and_lose_them_with_the_edges(update, monkeypatch):
    run = Bare(update)
    prof = profiled(run.step, 2)
    whole = memprof.categorize(prof)
    rows = whole.allocations
    address = {at: key.storage for at, key in rows["key"].items()}
    pairs = {(row.key.storage, row.gradient_key.storage) for row in whole.parameters.itertuples()}
    assert pairs == {(weight.data_ptr(), weight.grad.data_ptr()) for weight in run.weights}
    state = rows.index[rows["category"] == "optimizer_state"]
    assert {(whole.explain(at).path[-1].key.storage, address[at]) for at in state} == {
        (weight.data_ptr(), moment.data_ptr())
        for moments in run.moments
        for weight, moment in zip(run.weights, moments, strict=True)
    }
    activations = rows.index[rows["op"].isin(["aten::matmul", "aten::tanh"])]
    assert set(rows.loc[activations, "category"]) == {"activation"}

    flow = whole._whole.run_index.flow
    no_edges = {
        name: type(getattr(flow, name)).of()
        for name in ("reads", "saves", "grad_fn", "runs", "feeds")
    }
    versions = flow.versions.replace(producer=-1)
    monkeypatch.setattr(
        run_index, "build_flow_graph", lambda *_: replace(flow, versions=versions, **no_edges)
    )
    cut = memprof.categorize(prof)
    assert len(cut.parameters) == 3 and cut.parameters["gradient_key"].isna().all()
    assert not cut.parameters["optimizer_state_bytes"].any()
    assert set(cut.allocations.loc[activations, "category"]) == {"unknown"}


def test_a_flat_gradient_is_shared_out_by_the_slices_that_the_optimizer_takes():
    weights = [torch.randn(size, 16, requires_grad=True) for size in (16, 48)]
    x = torch.randn(5, 16)

    def step():
        sum(F.linear(x, weight).sum() for weight in weights).backward()
        weights[0].grad = weights[1].grad = None

    flat = torch.zeros(64, 16)
    for weight, part in zip(weights, flat.split([16, 48]), strict=True):
        weight.register_hook(lambda gradient, part=part: part.copy_(gradient).clone())

    def train():
        step()
        with torch.no_grad():
            for weight, part in zip(weights, flat.split([16, 48]), strict=True):
                weight.sub_(part)

    result = memprof.categorize(profiled(train))
    (at,) = result.allocations.query("bytes == @flat.nbytes").index
    pairs = result._whole.pairs
    assert sorted(pairs.bytes[pairs.other == at]) == [weight.nbytes for weight in weights]


def test_stacked_weights_each_have_a_share_of_one_gradient():
    weights = [torch.randn(16, 16, requires_grad=True) for _ in range(3)]
    x = torch.randn(5, 16)
    prof = profiled(lambda: F.linear(x, torch.cat(weights)).sum().backward())
    table = memprof.categorize(prof).parameters
    assert [(row.gradient_key.storage, row.gradient_bytes) for row in table.itertuples()] == [
        (weight.grad.untyped_storage().data_ptr(), weight.nbytes) for weight in weights
    ]


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout()
    model, x = nn.Sequential(*layers, nn.Flatten(), nn.Linear(392, 5)), torch.randn(6, 3, 16, 16)
    return model, lambda: model(x).softmax(-1)


def language():
    model, tokens = gpt2(2), torch.randint(512, (2, 32))
    return model, lambda: model(tokens, labels=tokens).loss


def partly_frozen():
    model, x = Net(), torch.randn(48, 24)
    model.layers[1].requires_grad_(False)
    return model, lambda: model(x)


def autocast():
    """Its cache holds casts of the biases, which cannot be told from saved ones."""
    model, forward = partly_frozen()
    return model, torch.autocast("cpu")(forward)


@pytest.mark.parametrize(
    ("build", "error"), [(convolutions, 0), (language, 0.001), (partly_frozen, 0), (autocast, 0.1)]
)
def test_a_pass_that_never_runs_backward_saves_what_autograd_says(build, error):
    model, forward = build()
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        assert forward().requires_grad
    state = {tensor.data_ptr() for tensor in model.state_dict().values()}
    truth = sum(size for address, size in saved.items() if address not in state)
    for work, expected in ((forward, truth), (torch.no_grad()(forward), 0)):
        rows = memprof.categorize(profiled(work)).allocations
        assert rows.query("saved_for_backward")["bytes"].sum() == pytest.approx(expected, rel=error)


@RECORDERS
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("name", ["MyLoss", "Criterion"])
def test_a_target_is_an_input_and_a_table_a_buffer_under_any_class_name(name, inside, recorder):
    def add_table(self, hidden):
        return hidden + self.table

    criterion = type(name, (nn.Module,), {"forward": lambda _, a, b: (a - b).square().mean()})()
    first, last = (type(name, (nn.Module,), {"forward": add_table})() for _ in range(2))
    first.register_buffer("table", torch.randn(4, 64))
    last.register_buffer("table", torch.randn(24))
    layers = nn.Sequential(nn.Linear(64, 64), first, nn.Linear(64, 24), last)
    x, target = torch.randn(18, 4, 64), torch.randn(72, 24)

    def loss(*_):
        return criterion(layers(x).view(72, 24), target)

    whole = type("Whole", (nn.Module,), {"forward": loss})() if inside else loss
    rows = memprof.categorize(profiled(lambda: whole().backward(), 2, recorder)).allocations
    category = dict(zip((key.storage for key in rows["key"]), rows["category"], strict=True))
    found = [category[each.data_ptr()] for each in (target, first.table, last.table)]
    assert found == ["input", "buffer", "buffer"]


@pytest.mark.parametrize("copy", [torch.clone, lambda table: table[[0, 1, 2]], torch.neg])
def test_a_copy_of_a_buffer_is_an_activation_even_ahead_of_the_first_layer(copy):
    model, x = nn.Linear(30, 7), torch.randn(5, 3, 30)
    model.register_buffer("table", torch.randn(3, 30))
    prof = profiled(lambda: model(x + copy(model.table)).sum().backward(), 2)
    rows = memprof.categorize(prof, model=model).allocations.query("bytes == 360")
    assert sorted(rows["category"]) == ["activation", "activation", "buffer"]


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.lazy, self.scale = nn.LazyLinear(11), None

    def forward(self, x):
        if self.scale is None:
            self.scale = nn.Parameter(torch.randn(11, 11) * 0.02)
            self.mask = torch.ones(11, 11).tril()
        return self.lazy(x) @ self.scale @ self.mask @ torch.randn(11, 13)


@RECORDERS
@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("mode", ["train", "infer", "leak"])
def test_weights_made_in_forward_are_parameters_and_constants_and_noise_are_not(mode, recorder):
    model, x, kept, trains = Late(), torch.randn(5, 30), [], mode == "train"
    work = {
        "train": lambda: model(x).sum().backward(),
        "infer": torch.no_grad()(lambda: model(x)),
        "leak": lambda: kept.append(model(x)),
    }[mode]
    table = memprof.categorize(profiled(work, 2, recorder)).parameters
    assert {row.key.storage: row.gradient_bytes for row in table.itertuples()} == {
        weight.data_ptr(): weight.nbytes * trains for weight in model.parameters()
    }


@RECORDERS
@pytest.mark.usefixtures("alone")
def test_a_kept_input_of_a_weights_size_does_not_take_its_gradient(recorder):
    model, inputs, kept = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8)), [], []

    def step():
        inputs.append(x := torch.randn(32, 8))
        model(x).sum().backward()
        kept.append(model[0](x).std())

    profile = memprof.categorize(profiled(step, 3, recorder))
    assert {key.storage for key in profile.parameters.key} == {
        weight.data_ptr() for weight in model.parameters()
    }
    labels = {row.key.storage: row.category for row in profile.allocations.itertuples()}
    assert {labels[each.data_ptr()] for each in inputs[-3:]} == {"input"}


@RECORDERS
@pytest.mark.usefixtures("alone")
def test_state_that_covers_all_weights_is_not_charged_to_the_first_module(recorder):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 64)), torch.randn(32, 8)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        return loss

    rows = memprof.categorize(profiled(lambda: optimizer.step(closure), 2, recorder)).allocations
    flat = sum(weight.nbytes for weight in model.parameters())
    state = rows[(rows.category == "optimizer_state") & (rows.bytes == flat)]
    assert len(state) >= 2 and state.module.isna().all()
