import pickle

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import memprof
from memprof.graph.bulk import Builder
from memprof.graph.digraph import UnexecutedNode
from memprof.graph.run_index import RunIndex
from tests.support import FILES, SAMPLE
from tests.support.runs import profiled
from tests.support.text import Writer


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


def test_the_graph_of_a_step_as_text():
    writer = Writer("""
        old w x
        *h = linear(x, w); *side = gelu(h)
        node h():
            g = mm(x)
        accumulate g:
        sub_(w!, g)
    """)
    trace, names = writer.trace(), list(writer.ids)

    def name(node):
        if isinstance(node, int):
            return trace.strings.text(trace.ops.name[node]).rpartition(":")[2]
        return (
            "unexecuted"
            if isinstance(node, UnexecutedNode)
            else f"{names[node[0].allocation_id]}{node[1]}"
        )

    graph = RunIndex.of(trace).digraph.graph
    assert {f"{name(a)} {'+'.join(kind)} {name(b)}" for a, b, kind in graph.edges(data=True)} == {
        *("x0 read linear", "w0 read linear", "linear made h0", "h0 read gelu", "gelu made side0"),
        *(
            "gelu grad_fn unexecuted",
            "h0 saved unexecuted",
            "linear grad_fn HBackward0",
            "x0 saved HBackward0",
        ),
        *("HBackward0 runs mm", "x0 read mm", "mm made g0", "HBackward0 feeds AccumulateGrad"),
        *("g0 read AccumulateGrad", "w0 read sub_", "g0 read sub_", "sub_ written w1"),
    }


@pytest.mark.parametrize("file", [SAMPLE, FILES / "gpu-trainer.memprof"], ids=lambda f: f.stem)
def test_the_real_graph_has_no_cycle_and_holds_every_tensor(file):
    profile = memprof.load(file)
    graph, rows = profile._whole.run_index.digraph.graph, profile.allocations
    # A node that recomputes a tensor is also what that tensor is saved for.
    flows = nx.subgraph_view(graph, filter_edge=lambda *edge: list(graph.edges[edge]) != ["saved"])
    assert nx.is_directed_acyclic_graph(flows)
    assert all((key, 0) in graph for key in rows.query("category != 'untraced'")["key"])


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=20))
def test_a_graph_from_columns_is_the_graph_that_networkx_makes(edges):
    nodes, builder, expected = list("abcdefgh"), Builder(), nx.DiGraph()
    builder.add_nodes(nodes, ({"own": node} for node in nodes))
    tails, heads = np.array(edges, np.int64).reshape(-1, 2).T
    builder.add_edges(tails, heads, [{"at": at} for at in range(len(edges))])
    expected.add_nodes_from((node, {"own": node}) for node in nodes)
    expected.add_edges_from((nodes[a], nodes[b], {"at": at}) for at, (a, b) in enumerate(edges))
    for graph in (builder.graph, expected):
        graph.remove_node("a")
        graph.add_edge("b", "new")
    assert nx.utils.graphs_equal(builder.graph, expected)
    assert list(builder.graph.in_edges(data=True)) == list(expected.in_edges(data=True))


def test_a_graph_from_columns_is_a_plain_digraph():
    builder = Builder()
    builder.add_nodes("ab", [{}, {}])
    builder.add_edges(np.array([0]), np.array([1]), [{}])
    for other in (builder.graph.copy(), pickle.loads(pickle.dumps(builder.graph))):
        assert type(other) is nx.DiGraph and list(other.edges) == [("a", "b")]
        other.clear()
    assert list(builder.graph.nodes) == ["a", "b"] and list(builder.graph.pred["b"]) == ["a"]


@given(st.lists(st.lists(st.integers(0, 99), max_size=3), min_size=1, max_size=15), st.data())
def test_a_search_finds_what_a_replay_of_the_program_finds(program, data):
    """Each operator reads some tensors, writes to its third, and makes one more."""
    source = data.draw(st.integers(0, len(program)))
    lines, tainted, expected = ["old t0"], {0} if source == 0 else set(), []
    for made, picks in enumerate(program, 1):
        given = [pick % made for pick in picks]
        arguments = [f"t{each}{'!' * (at == 2)}" for at, each in enumerate(given)]
        lines.append(f"t{made} = f({', '.join(arguments)})")
        expected.append(bool(tainted & set(given)))
        tainted |= {made, *given[2:]} if expected[-1] else {made} & {source}
    flow = RunIndex.of(Writer("\n".join(lines)).trace()).flow
    assert flow.dependents(np.arange(len(program) + 1) == source).tolist() == expected


@pytest.mark.parametrize("file", [SAMPLE, FILES / "gpu-trainer.memprof"], ids=lambda f: f.stem)
def test_searches_among_operators_find_what_the_graph_with_tensors_has(file):
    run = memprof.load(file)._whole.run_index
    flow, random = run.flow, np.random.default_rng(0)
    edges = list(run.digraph.graph.edges(data=True))
    data = nx.DiGraph((a, b) for a, b, kinds in edges if {"made", "written", "read"} & set(kinds))
    with_runs = nx.compose(data, nx.DiGraph((a, b) for a, b, kinds in edges if "runs" in kinds))
    for search, graph in (
        (flow.downstream, data),
        (flow.upstream, data.reverse()),
        (flow.gradient_sources, with_runs.reverse()),
    ):
        ops, within = random.random((2, flow.op_count)) < [[0.01], [0.9]]
        graph = graph.copy()
        graph.remove_nodes_from(np.flatnonzero(~within & ~ops).tolist())
        graph.add_edges_from(("start", op) for op in np.flatnonzero(ops).tolist())
        expected = sorted(op for op in nx.descendants(graph, "start") if isinstance(op, int))
        assert np.flatnonzero(search(ops, within)).tolist() == expected
        assert len(expected) > 2 * ops.sum()


def test_the_users_graph_is_their_own():
    profile, untouched = memprof.load(SAMPLE), memprof.load(SAMPLE)
    profile.graph.nodes[next(iter(profile.graph))]["name"] = "mine"
    profile.graph.remove_edges_from(list(profile.graph.edges))
    assert profile.graph.number_of_edges() == 0
    assert nx.utils.graphs_equal(profile.window(step=1).graph, untouched.graph)
    assert (
        profile.what_if(batch_scale=4).peak().bytes == untouched.what_if(batch_scale=4).peak().bytes
    )
