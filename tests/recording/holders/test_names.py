"""Each way of keeping a tensor, in a real recording, with the name that a user would give it."""

import collections
import functools
import gc
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import memprof
from memprof.readers.live.torch_versions import CAN_READ_SAVED_TENSORS
from tests.support.runs import Loop
from tests.support.scripts import python

pytestmark = pytest.mark.usefixtures("alone")
reads_graphs = pytest.mark.skipif(
    not CAN_READ_SAVED_TENSORS, reason="this torch hides saved tensors"
)
SIZE = 1237
SHELF = []
Pair = collections.namedtuple("Pair", "left right")


def marked():
    return torch.ones(SIZE)


def holders(recording):
    rows = memprof.categorize(recording).allocations
    return rows["holder"][rows["bytes"] == 4 * SIZE].fillna("").tolist()


class Tracker:
    features = []  # noqa: RUF012


@dataclass(slots=True)
class Slotted:
    value: object


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.outputs = [marked()]


def closure():
    store = [marked()]
    return lambda *_: store.clear()


def hooked():
    module = nn.ReLU()
    module.register_forward_hook(closure())
    return module


def cached():
    table = functools.lru_cache(maxsize=4)(lambda _: marked())
    table(1)
    return table


def fail():
    batch = marked()
    raise ValueError(len(batch))


def caught():
    try:
        fail()
    except ValueError as error:
        return error


def batches():
    ready = marked()
    yield len(ready)


def suspended():
    next(stream := batches())
    return stream


def with_default():
    return lambda memo={"last": marked()}: memo  # noqa: B008


def with_gradient():
    leaf = torch.ones(1).expand(SIZE).requires_grad_()
    leaf.grad = marked()
    return leaf


WAYS = {
    "kept in {}": marked,
    "kept[*] in {}": lambda: collections.deque([marked()]),
    "kept['model'][*] in {}": lambda: {"model": {"0.weight": marked()}},
    "kept[*].right in {}": lambda: [Pair(0, marked())],
    "kept[1] in {}": lambda: (0, marked()),
    "kept.value in {}": lambda: Slotted(marked()),
    "kept[1].outputs[*] in {}": lambda: nn.Sequential(nn.ReLU(), Remembering()),
    "kept.args[0] in {}": lambda: functools.partial(print, marked()),
    "kept.__defaults__[0]['last'] in {}": with_default,
    "kept.grad in {}": with_gradient,
    "kept[0] in {}": lambda: (marked()[:3].numpy()[1:],),
    "store[*] in the closure of kept in {}": closure,
    "store[*] in the closure of kept._forward_hooks[*] in {}": hooked,
    "the cache of kept in {}": cached,
    "batch in fail, in the traceback of kept in {}": caught,
    "ready in batches, in the generator kept in {}": suspended,
}


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize("is_older", [False, True])
def test_ways_to_keep_a_tensor(name, is_older):
    def main():
        kept = is_older and WAYS[name]()
        with memprof.record() as recording:
            kept = kept if is_older else WAYS[name]()
            torch.zeros(1)
        return recording

    assert holders(main()) == [name.format("main")]


def test_globals_classes_and_libraries(monkeypatch):
    with memprof.record() as recording:
        monkeypatch.setattr(Tracker, "features", [marked()])
        monkeypatch.setitem(globals(), "SHELF", [marked()])
        monkeypatch.setattr(collections, "stray", [marked()], raising=False)
    assert holders(recording) == [
        "Tracker.features[*]",
        "test_names.SHELF[*]",
        "collections.stray[*]",
    ]


def test_the_shortest_of_several_paths():
    def main():
        with memprof.record() as recording:
            far = {"inner": Slotted([marked()])}
            near = Slotted(far["inner"].value[0])
        return recording, near

    assert holders(main()[0]) == ["near.value in main"]


def test_the_locals_of_a_function_that_has_returned():
    loop = Loop()

    def train_step():
        logits = marked()
        loop.loss().backward()
        return len(logits)

    with memprof.record() as recording:
        train_step()
    assert holders(recording) == ["logits in train_step"]


def test_the_locals_of_a_forward():
    class Wasteful(nn.Sequential):
        def forward(self, x):
            early = marked()
            return self[0](x), len(early)

    with memprof.record() as recording:
        Wasteful(nn.Linear(2, 2))(torch.ones(2))
    assert holders(recording) == ["early in Wasteful.forward"]


def test_the_locals_of_another_thread():
    given, has_it, may_end = [], threading.Event(), threading.Event()

    def worker():
        mine = given.pop()
        has_it.set()
        may_end.wait()
        return mine

    thread = threading.Thread(target=worker)
    with memprof.record() as recording:
        given.append(marked())
        thread.start()
        has_it.wait()
    may_end.set()
    thread.join()
    assert holders(recording) == ["mine in worker"]


@reads_graphs
def test_graphs_and_a_custom_functions_context():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.copy = marked()
            return x * x

    def main():
        weight = torch.ones(1, requires_grad=True)
        with memprof.record() as recording:
            total = (marked() * weight).sum() + 1
            squared = Square.apply(weight) + 1
        return recording, total, squared

    assert holders(main()[0]) == [
        "the graph behind total in main",
        "",  # the product, which nothing saved
        "ctx.copy of Square, in the graph behind squared in main",
    ]


@reads_graphs
def test_a_graph_goes_by_its_last_result():
    def main():
        with memprof.record() as recording:
            early = marked() * torch.ones(1, requires_grad=True)
            loss = early[:2].sum()
        return recording, loss

    assert holders(main()[0]) == ["the graph behind loss in main", "early in main"]


class Pending:
    def __init__(self):
        self.value, self.callbacks = marked(), [self.finish]

    def finish(self):
        return self.value


def test_a_cycle_is_told_from_a_live_object_with_one_and_left_for_the_collector():
    def main():
        gc.disable()
        try:
            with memprof.record() as recording:
                Pending()
                alive = Pending()
            return recording, sum(type(each) is Pending for each in gc.get_objects()), alive
        finally:
            gc.enable()

    recording, count, _ = main()
    assert holders(recording) == ["Pending.value, left in a reference cycle", "alive.value in main"]
    assert count == 2


def test_a_cycle_that_the_collector_took_first():
    with memprof.record() as recording:
        Pending()
        gc.collect(1)
    assert holders(recording) == ["a reference cycle"]


ONLY_A_LOOP = """
import memprof, torch

class Cached:
    def __init__(self):
        self.cache = [torch.ones(1 << 18)]

    def __iter__(self):
        return self

    def __next__(self):
        return 0

for _ in Cached():
    with memprof.record() as recording:
        torch.zeros(1)
    break
print(*memprof.categorize(recording).allocations.query("bytes == 1048576")["holder"])
"""


def test_an_object_that_only_a_running_loop_holds(tmp_path):
    """It is searched for last, so a heap that other tests have filled could use up the limit."""
    done = python(tmp_path, "-c", ONLY_A_LOOP)
    assert done.stdout == "Cached.cache[*] of an unnamed instance\n", done.stderr


def test_the_variables_at_a_failure():
    with pytest.raises(ValueError, match=str(SIZE)), memprof.record() as recording:
        nn.Linear(2, 2)(torch.ones(2))
        fail()
    assert holders(recording) == ["batch in fail"]


def test_numpy_memory_lives_as_long_as_its_tensor():
    model, kept, alive = nn.Linear(SIZE, 2), collections.deque(maxlen=3), []
    with memprof.record() as recording:
        for _ in range(6):
            kept.append(torch.from_numpy(np.ones(SIZE, "f4")))
            model(kept[-1])
            alive.append(len(kept))
    profile = memprof.categorize(recording)
    rows = profile.allocations.sort_values("start_ns")
    batches, results = rows[rows["bytes"] == 4 * SIZE], rows[rows["op"] == "aten::linear"]
    start, end = batches["start_ns"], batches["end_ns"].fillna(1 << 62)
    times = results.groupby(np.searchsorted(start, results["start_ns"]))["start_ns"].first()
    assert [((start <= time) & (end > time)).sum() for time in times] == alive
    assert batches["end_ns"].isna().sum() == 3
    assert all(name.startswith("kept[*]") for name in batches["holder"])
    assert not any("inferred" in note for note in profile.notes)


def test_holders_are_saved_and_group_everything(tmp_path):
    def main():
        with memprof.record() as recording:
            kept = [marked(), marked()]
        return memprof.categorize(recording), kept

    main()[0].save(tmp_path / "run.memprof")
    profile = memprof.load(tmp_path / "run.memprof")
    assert profile.peak().by("holder")["kept[*] in main"] == 8 * SIZE
    assert profile.timeline(by="holder")["kept[*] in main"].max() == 8 * SIZE
    assert profile.explain(profile.peak().allocations.index[0]).holder == "kept[*] in main"


def test_a_debugger_keeps_its_trace_function():
    def debugger(*_):
        return None

    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        with memprof.record() as recording:
            kept = marked()
            assert sys.gettrace() is debugger
        assert sys.gettrace() is debugger and len(kept)
    finally:
        sys.settrace(previous)
    assert holders(recording)[0].startswith("kept in ")
    assert "debugger" in " ".join(memprof.categorize(recording).notes)
