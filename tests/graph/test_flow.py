import networkx as nx
import torch

import memprof
from tests.support.runs import profiled


def test_a_small_graph_as_text():
    x = torch.ones(8)

    def work():
        a = x.exp()
        b = a.sin()
        a.add_(b)
        c = torch.cos(a)
        torch.mul(a, c, out=b)
        torch._foreach_neg_([b, c])
        return b.sum()

    graph = memprof.categorize(profiled(work)).graph
    name = {node: text.removeprefix("aten::") for node, text in graph.nodes(data="name")}
    letters = {}
    lines = [
        f"{name[tail]} -> {name[head]}: {letters.setdefault(key, 'abc'[len(letters) % 3])}{version}"
        for tail, head, tensors in sorted(graph.edges(data="tensors"))
        for key, version in tensors
    ]
    assert lines == [
        "exp -> sin: a0",
        "exp -> add_: a0",
        "sin -> add_: b0",
        "sin -> mul: b0",
        "add_ -> cos: a1",
        "add_ -> mul: a1",
        "cos -> mul: c0",
        "cos -> _foreach_neg_: c0",
        "mul -> _foreach_neg_: b1",
        "_foreach_neg_ -> sum: b2",
    ]


def test_a_training_run_is_a_dag_whose_keys_index_the_allocations(sample):
    graph, rows = sample.graph, sample.allocations
    assert nx.is_directed_acyclic_graph(graph)
    for tail, _, tensors in graph.edges(data="tensors"):
        for key, version in tensors:
            assert isinstance(key, memprof.TensorKey)
            assert version or rows.at[key.allocation_id, "op"] == graph.nodes[tail]["name"]
    first = min(node for node, name in graph.nodes(data="name") if name == "aten::embedding")
    assert "optimizer" in {graph.nodes[node]["phase"] for node in nx.descendants(graph, first)}
