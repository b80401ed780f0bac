"""Real runs, seen through files that say little of what was there before they began."""

import gc
import re

import pytest
import torch
from torch import nn

import memprof
from benchmarks.accuracy.snapshots import as_snapshot
from tests.support import MIB, made
from tests.support.findings import recorded
from tests.support.made import entry, frame, segment, snapshot
from tests.support.runs import nbytes

pytestmark = pytest.mark.usefixtures("alone")
WIDTH, WORDS = 96, 211


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def language_model():
    blocks = (Block() for _ in range(6))
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS, bias=False))


def warm(model, backward=True, optimizer=None, clear=None, run=None):
    tokens = torch.randint(WORDS, (5, 7))

    def step():
        with torch.set_grad_enabled(backward):
            loss = (run or model)(tokens).square().mean()
        if backward:
            loss.backward()
        if optimizer:
            optimizer.step()
        if clear is not None:
            model.zero_grad(set_to_none=clear)

    step()
    return step


def in_snapshot(folder, step):
    return made.load(folder, as_snapshot(recorded(step, 2)))


def in_chrome(folder, step, times=2, **flags):
    with torch.profiler.profile(profile_memory=True, record_shapes=True, **flags) as prof:
        for _ in range(times):
            step()
    prof.export_chrome_trace(str(folder / "trace.json"))
    return memprof.load(folder / "trace.json")


def copies(profile, model):
    first = profile.timeline().iloc[0]
    names = "parameter", "gradient", "optimizer_state"
    return [first.get(name, 0) / nbytes(model.parameters()) for name in names]


@pytest.mark.parametrize(
    ("backward", "steps", "clear", "expected"),
    [
        (False, False, None, [1, 0, 0]),
        (True, False, None, [1, 1, 0]),
        (True, False, True, [1, 0, 0]),
        (True, True, True, [1, 0, 2]),
        (True, True, False, [1, 1, 2]),
    ],
)
def test_a_snapshots_preexisting_blocks_are_labelled_by_their_sizes(
    tmp_path, backward, steps, clear, expected
):
    model = language_model()
    optimizer = torch.optim.Adam(model.parameters()) if steps else None
    profile = in_snapshot(tmp_path, warm(model, backward, optimizer, clear))
    assert copies(profile, model) == pytest.approx(expected, abs=0.01)
    assert "at least" not in repr(profile)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_models_blocks_are_labelled_by_their_sizes(tmp_path):
    model = language_model()
    step = warm(model, run=torch.compile(model, backend="aot_eager"))
    assert copies(in_snapshot(tmp_path, step), model) == pytest.approx([1, 1, 0], abs=0.01)


def test_frozen_layers_are_not_optimizer_state(tmp_path):
    model = language_model()
    model[1:5].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    profile = in_snapshot(tmp_path, warm(model, optimizer=optimizer, clear=True))
    state = nbytes(each for own in optimizer.state.values() for each in own.values())
    expected = [1, 0, state / nbytes(model.parameters())]
    assert copies(profile, model) == pytest.approx(expected, abs=0.01)


def test_state_that_lies_idle_is_described_and_not_taken_for_weights(tmp_path):
    model = language_model()
    optimizer = torch.optim.Adam(model.parameters())
    warm(model, optimizer=optimizer, clear=True)
    profile = in_snapshot(tmp_path, warm(model, backward=False))
    assert copies(profile, model) == pytest.approx([1, 0, 0], abs=0.01)
    (note,) = [each for each in profile.notes if "untraced" in each]
    assert "24 x 108.0 KiB" in note and "optimizer state" in note and "history on" in note
    assert re.search(r"parameter +at least 1\.4\d MiB", repr(profile))
    assert any("at least" in each.get_text() for each in profile.plot().get_legend().get_texts())


def test_a_cache_and_a_data_set_are_not_weights(tmp_path):
    model = language_model()
    kept = [torch.ones(4000, WIDTH) for _ in range(12)], torch.ones(5003, WIDTH)
    first = in_snapshot(tmp_path, warm(model, backward=False)).timeline().iloc[0]
    assert first["parameter"] == pytest.approx(nbytes(model.parameters()), rel=0.01)
    assert first["untraced"] == pytest.approx(nbytes([*kept[0], kept[1]]), rel=0.01)


def test_a_snapshot_without_history_uses_stacks(tmp_path):
    call = frame("/lib/site-packages/torch/nn/modules/module.py", 9, "_call_impl")
    stacks = {
        "parameter": [frame("engine.py", 4, "allocate"), frame("engine.py", 9, "load_weights")],
        "activation": [frame("net.py", 7, "forward"), call, frame("train.py", 3, "main")],
        "gradient": [],
        "autograd_detail": [frame("/lib/site-packages/torch/autograd/function.py", 3, "apply")],
        "unknown": [frame("train.py", 2, "main")],
    }
    segments = [segment(at << 30, 3 * MIB, 3 * MIB) for at in range(len(stacks))]
    for own, frames in zip(segments, stacks.values(), strict=True):
        for block in own["blocks"]:
            block["frames"] = frames
    found = made.load(tmp_path, snapshot([], segments)).peak().by("category")
    assert found.to_dict() == dict.fromkeys(stacks, 6 * MIB)


def test_a_lone_workspace_is_named(tmp_path):
    history = [entry("alloc", MIB, 64, 1, [frame("train.py", 3)])]
    profile = made.load(tmp_path, snapshot(history, [segment(64, MIB), segment(1 << 30, 32 * MIB)]))
    assert "1 x 32.0 MiB. It is probably math libraries' workspaces." in " ".join(profile.notes)


@pytest.mark.parametrize("backward", [False, True])
def test_a_chrome_trace_without_stacks_finds_each_weight_once(tmp_path, backward):
    model = language_model()
    model[-1].weight = model[0].weight
    model[1:4].requires_grad_(False)
    profile = in_chrome(tmp_path, warm(model, backward, clear=True), times=3)
    assert profile.peak().by("category")["parameter"] == nbytes(model.parameters())


def test_frozen_weights_on_the_cpu_are_a_lower_bound_only_with_stacks(tmp_path):
    model = language_model().requires_grad_(False)
    model[3].requires_grad_(True)
    step = warm(model, clear=True)
    assert "at least" in repr(in_chrome(tmp_path, step, with_stack=True))
    bare = repr(in_chrome(tmp_path, warm(model, backward=False)))
    assert "at least" not in bare and "counted once per layer" in bare


def test_one_bare_pass_on_the_cpu_gives_its_weights_in_a_note(tmp_path):
    model = language_model()[:-1]
    profile = in_chrome(tmp_path, warm(model, backward=False), times=1)
    assert "parameter" not in profile.peak().by("category")
    assert f"{nbytes(model.parameters()) / MIB:.2f} MiB of weights" in " ".join(profile.notes)


class Sharing(nn.Module):
    """Cross-attention uses its one projection in two slices."""

    def __init__(self):
        super().__init__()
        self.embed, self.attend = nn.Embedding(WIDTH, WIDTH), nn.MultiheadAttention(WIDTH, 4)
        self.first, self.second = nn.Linear(WIDTH, 40), nn.Linear(WIDTH, 40)
        self.second.weight = self.first.weight

    def forward(self, tokens):
        x = self.embed(tokens % WIDTH)
        memory = x[:3]
        x = self.attend(x, memory, memory)[0]
        return self.first(x) + self.second(x)


@pytest.mark.parametrize("with_stack", [False, True])
def test_slices_and_tied_uses_count_once(tmp_path, with_stack):
    model = Sharing()
    profile = in_chrome(tmp_path, warm(model, clear=True), with_stack=with_stack)
    assert profile.peak().by("category")["parameter"] == nbytes(model.parameters())


def test_layers_shaped_like_an_embedding_are_not_tied_to_it(tmp_path):
    model = nn.Sequential(nn.Embedding(WORDS, WORDS), *(nn.Linear(WORDS, WORDS) for _ in range(3)))
    gc.collect()
    profile = in_chrome(tmp_path, warm(model, backward=False), with_stack=True)
    assert profile.peak().by("category")["parameter"] == nbytes(model.parameters())
