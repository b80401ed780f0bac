"""A search runs none of the user's code, changes nothing, keeps nothing, and ends."""

import gc
import sys
import weakref
import zipfile

import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import memprof
from memprof.recording.holders import scanner, user_code
from memprof.recording.holders.naming import Path, PathNamer
from memprof.recording.holders.search import Search
from tests.recording.holders.test_names import SIZE, Slotted, holders, marked

pytestmark = pytest.mark.usefixtures("alone")
SPECIAL = "getattribute getattr iter reversed len bool eq hash repr str getitem contains"


def test_none_of_the_users_code_runs():
    calls = []

    def noisy(base, *others):
        def spy(name):
            def method(*_, **__):
                calls.append((base, name))
                raise AssertionError(name)

            return method

        methods = {name: spy(name) for name in (*map("__{}__".format, SPECIAL.split()), *others)}
        return type("Noisy", (base,), methods | {"__class__": property(spy("__class__"))})

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *_, **__):
            calls.append(function)

    class Lazy:
        __slots__ = ("value",)
        __dict__ = property(calls.append)

    def main():
        plain, lazy = noisy(object)(), Lazy()
        object.__setattr__(plain, "value", marked())
        lazy.value = marked()
        kept = [
            plain,
            lazy,
            noisy(dict, "items", "values", "keys", "get")(value=marked()),
            noisy(list)([marked()] * 2000),
            noisy(tuple)([marked()]),
            marked().as_subclass(Watched),
        ]
        del plain, lazy
        calls.clear()
        with memprof.record() as recording:
            nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        return recording, list(calls), kept

    recording, during, _ = main()
    assert not during
    assert sorted(holders(recording)) == [
        f"kept[*]{rest} in main" for rest in ("", ".value", ".value", "['value']", "[*]", "[0]")
    ]


def test_a_variable_goes_with_its_del_and_locals_stays_as_it_was():
    model, freed = nn.Linear(2, 2), []

    def train_step():
        before = locals()
        names = set(before)
        logits = marked()
        reference = weakref.ref(logits)
        model(torch.ones(2)).sum().backward()
        del logits
        freed.append((reference() is None, set(before) == names))

    with memprof.record():
        train_step()
    assert freed == [(True, True)]


def test_nothing_is_kept_or_left_behind(monkeypatch):
    callbacks, tracer = list(gc.callbacks), sys.gettrace()
    gc.disable()
    try:
        with memprof.record() as recording:
            model, garbage = nn.Linear(SIZE, 2), [marked()]
            garbage.append(garbage)  # so that the search goes to its very end
            del garbage
            monkeypatch.setattr(gc, "stray", marked(), raising=False)
            loss = model(batch := marked()).sum()
        references = [weakref.ref(e) for e in (model, loss, batch.untyped_storage(), gc.stray)]
        monkeypatch.undo()
        del model, loss, batch
        assert [each() for each in references] == [None] * 4
    finally:
        gc.enable()
    assert (gc.callbacks, sys.gettrace()) == (callbacks, tracer)
    assert len(holders(recording)) == 3


def test_keys_that_are_data_stay_out_of_the_file(tmp_path):
    secret = "".join(reversed("2retnuh_ecila"))
    with memprof.record() as recording:
        cache = {secret: marked(), f"what is {secret}?": marked(), 8675309: marked()}
        nn.Linear(2, 2)(torch.ones(2))
    memprof.categorize(recording).save(tmp_path / "run.memprof")
    with zipfile.ZipFile(tmp_path / "run.memprof").open("strings.parquet") as stream:
        texts = " ".join(pq.read_table(stream, use_threads=False)["text"].to_pylist())
    assert secret not in texts and "8675309" not in texts
    assert [name.split()[0] for name in holders(recording)] == ["cache[*]"] * len(cache)


def test_a_large_heap_is_searched_within_bounds(monkeypatch):
    costs, follow = [], Search.follow

    def counting(search, *arguments):
        follow(search, *arguments)
        costs.append(len(search.parents))

    monkeypatch.setattr(Search, "follow", counting)
    monkeypatch.setattr(scanner, "_MAX_FOR_FINAL_SEARCH", 60_000)

    def main():
        dataset = [[number] for number in range(400_000)]
        with memprof.record() as recording:
            deep = Slotted(Slotted(Slotted([marked()])))
            dataset[200_000] = marked()
            dataset[200_001].append(marked())
            nn.Linear(2, 2)(torch.ones(2))
        return recording, deep

    recording, _ = main()
    assert holders(recording) == ["deep.value.value.value[*] in main", "dataset[*] in main", ""]
    assert "stopped at its limit" in " ".join(memprof.categorize(recording).notes)
    assert max(costs) < 200_000


def test_a_fault_in_the_search_costs_only_the_holders(monkeypatch):
    monkeypatch.setattr(scanner, "holds_of", lambda *_: 1 / 0)
    with memprof.record() as recording:
        result = nn.Linear(2, SIZE, bias=False)(torch.ones(2))
    assert holders(recording) == [""] and len(result)
    assert "ZeroDivisionError" in " ".join(memprof.categorize(recording).notes)


WRAPPERS = [
    Slotted,
    lambda inner: {"inner": inner, "other": 1},
    lambda inner: (None, inner),
    lambda inner: type("Plain", (), {"__init__": lambda s: setattr(s, "field", inner)})(),
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(WRAPPERS), max_size=8))
def test_a_name_evaluates_to_its_tensor(wrappers):
    root = tensor = marked()
    for wrap in wrappers:
        root = wrap(root)
    search = Search(user_code.modules(), (type,))
    search.follow([(root, Path.root("root"))], 1000)
    (found,) = search.found
    assert eval(PathNamer(user_code.modules(), search.parents).path(*found).expression) is tensor


def test_a_compiled_model_is_not_compiled_again():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = torch.compile(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), backend=backend)
    model(torch.ones(2)).sum().backward()

    def train_step():
        kept = marked()
        model(torch.ones(2)).sum().backward()
        return len(kept)

    with memprof.record() as recording:
        train_step()
    assert len(graphs) == 1 and holders(recording) == ["kept in train_step"]
