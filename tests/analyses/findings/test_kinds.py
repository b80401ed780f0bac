"""Each kind of finding in other shapes, and beside each a program that must not raise it.

Where a finding promises a saving, the change is made and the peak is measured again.
"""

import collections
import functools
import gc
import re

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import memprof
from benchmarks.common import gpt2, plain_profiler
from memprof.recording.graphs import CAN_READ_GRAPHS
from memprof.units import format_size, parse_size
from tests.support import line_of
from tests.support.runs import Loop, profiled

pytestmark = pytest.mark.usefixtures("alone")
reads_graphs = pytest.mark.skipif(not CAN_READ_GRAPHS, reason="this torch hides saved tensors")


def recorded(work, times=1, recorder=memprof.record):
    gc.collect()
    return memprof.categorize(profiled(work, times, recorder))


def of_kind(profile, *kinds):
    table = profile.findings()
    return list(table[table["kind"].isin(kinds)].itertuples())


def mlp(width=512):
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, width))


def trainer(model, loss):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def promised(row):
    return parse_size(re.search(r"(?:by|at most) ([\d.]+ \w+)", row.fix)[1])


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


# Views


def test_a_slice_that_is_carried_on_or_kept_as_an_array():
    model, kept = mlp(), {"arrays": []}

    @torch.no_grad()
    def carried():
        kept["state"] = (model(torch.ones(300, 32)) + kept.get("state", 0))[-1]  # carried

    @torch.no_grad()
    def as_arrays():
        kept["arrays"].append(model(torch.ones(300, 32))[0].numpy())

    (view,) = of_kind(recorded(carried, 4), "view")
    assert view.holder.startswith("kept['state']") and view.source.endswith(line_of("carried"))
    del kept["state"]
    (view,) = of_kind(recorded(as_arrays, 4), "view", "leak")
    assert (view.kind, view.bytes) == ("view", 4 * 299 * 512 * 4) and "`.copy()`" in view.fix


def test_views_that_add_up_or_whose_base_is_held_are_fine():
    model, kept = mlp(), []

    @torch.no_grad()
    def work():
        kept.append(model(torch.ones(300, 32)).chunk(5))
        kept.append([whole := model(torch.ones(300, 32)), whole[0]])

    assert not of_kind(recorded(work), "view")


# Held memory


def test_del_of_an_output_object_spares_its_loss_and_saves_what_it_says():
    model, ids = gpt2(1, 32, vocabulary=4000), torch.randint(4000, (4, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train_step(is_fixed=False):
        outputs = model(ids, labels=ids)
        loss = outputs.loss if is_fixed else None
        outputs = None if is_fixed else outputs
        (loss if is_fixed else outputs.loss).backward()  # backward
        optimizer.step()
        optimizer.zero_grad()

    profile = recorded(train_step, 2)
    (held,) = of_kind(profile, "held")
    line = line_of("backward").partition(":")[2]
    assert held.holder == "outputs.logits in train_step" and "`outputs.loss`" in held.fix
    assert f"`del outputs` before line {line} in train_step" in held.fix
    saving = profile.peak().bytes - recorded(lambda: train_step(True), 2).peak().bytes
    assert format_size(saving) == format_size(promised(held))


def test_a_local_of_forward_and_one_that_is_only_lent():
    class Wasteful(nn.Sequential):
        def forward(self, lent):
            wide = self[0](lent)
            narrow = self[1](wide)
            return self[2](narrow)  # widened

    model = Wasteful(nn.Linear(256, 512), nn.Linear(512, 8), nn.Linear(8, 1024))
    profile = recorded(torch.no_grad()(lambda: model(torch.ones(900, 256)).sum()))
    (held,) = of_kind(profile, "held")
    assert f"`del wide` before line {line_of('widened').partition(':')[2]} in" in held.fix


def test_del_is_not_advised_for_what_autograd_holds_too():
    model = mlp()

    def loss():
        hidden = model[0](torch.ones(2000, 32))
        return model[1:](hidden).sum()

    assert not of_kind(recorded(trainer(model, loss), 2), "held")
    assert not any("del " in code for code in recorded(loss).suggest()["code"])


def test_an_old_model_is_unused_and_a_dataset_is_not():
    def main():
        model, earlier = mlp(), mlp()
        model.spare = nn.Identity()
        model.spare.table = nn.Parameter(torch.ones(100_000))
        batches, table = [torch.ones(900, 32) for _ in range(20)], torch.ones(9000, 32)
        order = iter(range(20))
        step = trainer(model, lambda: model(batches[next(order)] + table[:900]).sum())
        return recorded(step, 3), sum(each.nbytes for each in earlier.parameters())

    profile, size = main()
    (held,) = of_kind(profile, "held")
    assert (held.holder, held.bytes) == ("earlier in main", size) and "`del earlier`" in held.fix


def test_del_of_an_older_variable_comes_where_it_is_bound():
    def main():
        model, batch = mlp(), torch.ones(5000, 32)
        with memprof.record() as recording, torch.no_grad():
            model(batch[:1] * 2)
            model(torch.ones(900, 32))  # highest
            del batch
        return memprof.categorize(recording)

    (held,) = of_kind(main(), "held")
    assert f"`del batch` before line {line_of('highest').partition(':')[2]} in main" in held.fix


# Gradients and casts


@pytest.mark.parametrize("recorder", [plain_profiler, memprof.record])
def test_late_zero_grad_saves_what_it_says_and_accumulation_is_fine(recorder):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(is_late, passes=1):
        for number in range(passes):
            loss = model(torch.ones(512, 256)).sum()
            if is_late and not number:
                optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        if not is_late:
            optimizer.zero_grad()

    early = recorded(lambda: step(False), 3, recorder)
    accumulating = recorded(lambda: step(False, 3), 2, recorder)
    late = recorded(lambda: step(True), 3, recorder)
    assert not of_kind(early, "old_gradients") and not of_kind(accumulating, "old_gradients")
    (found,) = of_kind(late, "old_gradients")
    assert found.bytes == 8 * 257 * 256 * 4
    assert promised(found) == pytest.approx(late.peak().bytes - early.peak().bytes, rel=0.01)


@pytest.mark.parametrize("how", ["cached", "frozen", "by hand"])
def test_casts(how):
    cell, gain = nn.Linear(128, 128, bias=False), nn.Linear(128, 128)
    cell.requires_grad_(how != "frozen")

    def loss():
        state = gain(torch.ones(128, 128))  # as large as the weight, and cast at each use too
        for _ in range(6):
            with torch.autocast("cpu", torch.bfloat16, enabled=how != "by hand"):
                weight = cell.weight.bfloat16() if how == "by hand" else cell.weight
                state = (state.to(weight.dtype) @ weight).float()
        return state.sum()

    step = trainer(gain, torch.autocast("cpu", torch.bfloat16)(loss) if how == "cached" else loss)
    found = of_kind(recorded(step, 2), "recast")
    assert [row.bytes for row in found] == [5 * 128 * 128 * 2] * (how != "cached")
    assert all({"frozen": "frozen", "by hand": "once"}[how] in row.fix for row in found)


# Large results


def test_a_list_of_logits_of_which_only_the_argmax_is_read():
    model = nn.Sequential(nn.Linear(8, 2000))

    @torch.no_grad()
    def evaluate():
        logits = [model(torch.ones(50, 8)) for _ in range(6)]
        return torch.cat(logits).argmax(-1)

    (found,) = of_kind(recorded(evaluate), "gathered", "leak")
    assert found.kind == "gathered" and "float32 [50, 2000]" in found.message
    assert "argmax" in found.message and found.bytes == 2 * 6 * 50 * 2000 * 4


@pytest.mark.parametrize("read", ["last", "chosen", "all"])
def test_logits_of_every_position(read):
    model, ids = gpt2(1, 32, vocabulary=8000).eval(), torch.randint(8000, (2, 64))
    reads = {
        "last": (slice(None), -1),
        "chosen": (torch.arange(2), torch.tensor([5, 9])),
        "all": (),
    }
    work = torch.no_grad()(lambda keep=0: model(ids, logits_to_keep=keep).logits[reads[read]].sum())
    profile = recorded(work)
    found = of_kind(profile, "upcast")
    assert len(found) == (read != "all")
    if read == "last":
        assert "float32 [2, 64, 8000]" in found[0].message and "logits_to_keep" in found[0].fix
        saving = profile.peak().bytes - recorded(lambda: work(1)).peak().bytes
        assert 0.8 * found[0].bytes < saving <= found[0].bytes


@pytest.mark.parametrize("classes", [10, 8000])
def test_logits_and_their_loss(classes):
    model = nn.Sequential(mlp(64), nn.Linear(64, classes))
    x, y = torch.ones(512, 32), torch.zeros(512, dtype=torch.long)
    found = of_kind(recorded(trainer(model, lambda: cross_entropy(model(x), y))), "logits")
    assert [row.bytes for row in found] == [3 * 512 * 8000 * 4] * (classes > 10)
    assert all("float32 [512, 8000]" in row.message for row in found)


@pytest.mark.parametrize("trains", [False, True])
def test_attention_scores_and_their_bound(trains):
    project, x = nn.Linear(16, 48), torch.ones(2, 4, 256, 16)

    def attend(is_fused=False):
        q, k, v = project(x).chunk(3, -1)
        if is_fused:
            return scaled_dot_product_attention(q, k, v).sum()
        return ((q @ k.mT / 4).softmax(-1) @ v).sum()

    def profile(is_fused):
        work = functools.partial(attend, is_fused)
        return recorded(trainer(project, work) if trains else torch.no_grad()(work))

    plain, fused = profile(False), profile(True)
    (found,) = of_kind(plain, "attention")
    assert "float32 [2, 4, 256, 256]" in found.message and not of_kind(fused, "attention")
    assert 0.7 * found.bytes < plain.peak().bytes - fused.peak().bytes <= found.bytes


def test_a_classifiers_softmax_is_no_attention():
    model = nn.Sequential(nn.Linear(32, 900), nn.Softmax(-1), nn.Linear(900, 4))
    assert not of_kind(
        recorded(trainer(model, lambda: model(torch.ones(64, 32)).sum())), "attention"
    )


# Key-value caches


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_cache_of_generate(cache):
    model, ids = gpt2(3, 64).eval(), torch.randint(512, (4, 60))
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "cache_implementation": cache}
    options |= {"use_cache": True, "pad_token_id": 0, "return_dict_in_generate": True}
    earlier = model.generate(ids, **options)  # its cache is not the one in use
    profile = recorded(lambda: model.generate(ids, **options))
    (found,) = of_kind(profile, "kv_cache", "leak", "gathered")
    assert earlier.past_key_values is not None
    assert f"{format_size(2 * 3 * 64 * 4)} for each token" in found.message


def test_a_handwritten_cache_with_tokens_ahead_of_heads():
    class Attention(nn.Linear):
        past = None

        def forward(self, x):
            q, *new = super().forward(x).unflatten(-1, (4, 48)).chunk(3, -1)
            self.past = (
                [torch.cat(p, 1) for p in zip(self.past, new, strict=True)] if self.past else new
            )
            return scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, *self.past)))

    model = Attention(8, 192)

    @torch.no_grad()
    def decode():
        for length in (50, 1, 1, 1, 1):
            model(torch.ones(2, length, 8))

    (found,) = of_kind(recorded(decode), "kv_cache", "leak")
    assert "512 B for each token, or 1.00 KiB for the batch of 2" in found.message
    assert found.holder.startswith("model.past[*]")
