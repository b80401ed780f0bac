import time

import pytest
import torch

import memprof
from benchmarks.common import gpt2
from tests.support import FILES, line_of
from tests.support.runs import Loop, profiled
from tests.support.text import profile_of


def test_a_saved_tensor_waits_for_its_node_and_a_kept_one_is_held():
    model, x = torch.nn.Sequential(torch.nn.Linear(7, 300), torch.nn.Tanh()), torch.ones(50, 7)

    def work():
        squashed = model(x)
        logged = squashed.detach().repeat(2, 1)  # kept
        logged.mean()  # read
        loss = squashed.sum()
        del squashed
        time.sleep(0.05)
        loss.backward()

    result = memprof.categorize(profiled(work), model=model)
    rows = result.allocations
    saved = result.explain(rows.index[rows["op"] == "aten::tanh"][0])
    assert (saved.module, saved.waits_for, saved.reason) == (
        "1",
        "TanhBackward0",
        "saved for backward",
    )
    assert saved.last_use_op == "aten::tanh_backward"
    kept = result.explain(rows.index[rows["op"] == "aten::repeat"][0])
    assert kept.waits_for is None and kept.held_ns >= 40_000_000
    assert kept.last_use_source.endswith(line_of("read"))
    (line,) = [line for line in repr(result).splitlines() if "never used again" in line]
    assert "117.2 KiB" in line and line_of("kept") in line
    assert "aten::tanh_backward\nTanhBackward0" in [text.get_text() for text in saved.plot().texts]
    with pytest.raises(memprof.MemprofError, match="no allocation 99999"):
        result.explain(99999)


def test_a_stack_starts_with_the_script_once(sample):
    rows = sample.allocations
    stack = sample.explain(rows.index[rows["category"] == "activation"][0]).stack
    assert [frame.split(" in ")[1] for frame in stack[:2]] == ["<module>", "main"]


def merge_windows(path):
    return [(step.link, step.category or step.name) for step in path]


def test_a_gradients_path_leads_from_its_parameter_to_accumulate_grad():
    loop = Loop()
    result = memprof.categorize(profiled(loop.step), model=loop.model)
    for row in result.parameters.itertuples():
        path = result.explain(row.gradient_key.allocation_id).path
        assert (path[0].name, path[0].key, path[-1].name) == (row.name, row.key, "AccumulateGrad")
    path = result.explain(result.parameters.query("name == 'head.weight'").index[0]).path
    assert merge_windows(path) == [
        (None, "parameter"),
        ("read by", "aten::linear"),
        ("has grad_fn", "AddmmBackward0"),
        ("runs", "aten::mm"),
        ("makes", "gradient"),
        ("read by", "AccumulateGrad"),
    ]
    drawn = {text.get_text() for text in path.plot().texts}
    for name in ("head.weight", "AddmmBackward0", "has grad_fn"):
        assert name in drawn and name in str(path) and name in path._repr_html_()


def test_the_paths_of_other_categories():
    result, ids = profile_of("""
        old w:parameter m step:optimizer_state@w data
        x = index(data); *h = linear(x, w); *a = gelu(h); *side = tanh(a); item(side)
        node a():
            t = gelu_backward(h)
        node h(t):
            del t
        step:
            sub_(w!, m)
    """)
    paths = {
        name: " ".join(filter(None, sum(merge_windows(result.explain(at).path), ())))
        for name, at in ids.items()
    }
    assert paths["data"] == "input read by aten::index makes input read by aten::linear"
    assert paths["h"] == "input read by aten::linear makes activation saved for ABackward0"
    assert paths["side"].endswith("saved for the backward of aten::tanh, which never ran")
    assert paths["t"].startswith("aten::gelu has grad_fn ABackward0 runs aten::gelu_backward makes")
    assert paths["m"] == "optimizer_state read by aten::sub_ writes parameter"
    assert paths["step"] == "parameter owns optimizer_state"


def test_a_path_survives_edits_and_says_when_there_is_none(sample):
    at = sample.parameters["gradient_key"].iloc[0].allocation_id
    edited = sample.relabel(lambda rows: rows["bytes"] > 0, "mine").window(step=3)
    assert edited.explain(at).path == sample.explain(at).path
    chrome = memprof.load(FILES / "modules.json")
    path = chrome.explain(chrome.allocations.index[0]).path
    assert not path and "tensor ids" in str(path)
    with pytest.raises(memprof.MemprofError, match="not in the data-flow graph"):
        path.plot()


def test_the_callers_line_stands_beside_the_librarys(tmp_path):
    model, ids = gpt2(1), torch.ones(2, 8, dtype=torch.long)

    def work():
        model(ids, labels=ids).loss.backward()  # called

    prof = profiled(work)
    prof.export_chrome_trace(str(tmp_path / "trace.json"))
    live, own = memprof.categorize(prof), f"tests/analyses/{line_of('called')}"
    rows = live.allocations[live.allocations["source"].str.startswith("transformers/")]
    assert set(rows["phase"]) == {"forward", "backward"} and set(rows["caller"]) == {own}
    for at in (rows.index[0], rows.index[-1]):
        stack = live.explain(at).stack
        assert stack.index(f"{own} in work") < max(
            n for n, frame in enumerate(stack) if frame.startswith(f"{rows['source'][at]} in ")
        )
    assert "called from" in repr(live) and own in repr(live.explain(rows.index[0]))
    chrome = memprof.load(tmp_path / "trace.json").allocations.dropna(subset="source")
    assert {each.partition(":")[0] for each in chrome["caller"]} == {own.partition(":")[0]}


def test_the_summary_gives_shapes_and_the_classes_of_numbered_modules():
    model = torch.nn.Sequential(torch.nn.Linear(7, 300), torch.nn.Tanh())
    prof = profiled(lambda: model(torch.ones(50, 7)).sum().backward())
    text = repr(memprof.categorize(prof, model=model))
    assert "float32 [50, 300]" in text and "1 (Tanh)" in text and "0 (Linear)" in text
