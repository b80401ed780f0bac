"""The public data-flow graph, with operators as nodes and tensors on the edges."""

from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np

from memprof.analyses.evidence import require_flow
from memprof.graph.bulk import Builder, take_items
from memprof.graph.digraph import tensors_of
from memprof.graph.phases import PHASES
from memprof.graph.run_index import RunIndex
from memprof.inference import AllocationTable
from memprof.trace import Ints
from memprof.trace.columns import group_ids, mask_of, run_starts
from memprof.trace.gc_pause import gc_paused


def operator_graph(table: AllocationTable) -> "nx.DiGraph[int]":
    """Returns a new graph that shares no mutable state with memprof's internal one."""
    require_flow(table, "The graph")
    trace, ops = table.trace, table.trace.ops
    is_node = mask_of(np.append(trace.uses.op, trace.allocations.op), len(ops))
    nodes, position, builder = np.flatnonzero(is_node), np.cumsum(is_node) - 1, Builder()
    with gc_paused():
        builder.add_nodes(nodes.tolist(), _attributes(table, nodes))
        tails, heads, carried = _edges(table.run_index)
        builder.add_edges(position[tails], position[heads], carried)
    return builder.graph


def exportable_graph(table: AllocationTable) -> "nx.DiGraph[int]":
    """Returns the graph with only numbers and text as attributes, for formats such as GraphML.

    A node has no attribute that is None, and has its name as its `label` too. An edge lists its
    tensors as `allocation_id:version`, and has the `bytes` of their allocations.
    """
    graph, sizes = operator_graph(table), table.trace.allocations.bytes.tolist()
    for _, attributes in graph.nodes(data=True):
        attributes["label"] = attributes["name"]
        for name in [name for name, value in attributes.items() if value is None]:
            del attributes[name]
    for _, _, attributes in graph.edges(data=True):
        tensors = [(key.allocation_id, version) for key, version in attributes["tensors"]]
        attributes["tensors"] = " ".join(f"{number}:{version}" for number, version in tensors)
        attributes["bytes"] = sum(sizes[number] for number in dict(tensors))
    return graph


def _attributes(table: AllocationTable, nodes: Ints) -> list[dict[str, Any]]:
    run, decode, ops = table.run_index, table.strings.decode, table.trace.ops
    columns = (
        decode(ops.name[nodes]),
        *(column[nodes].tolist() for column in (ops.start, ops.end, ops.thread, ops.sequence)),
        take_items(list(map(str, PHASES)), run.phases.of_op[nodes]),
        decode(run.places.op_module[nodes]),
        decode(run.places.op_source[nodes]),
    )
    return [
        {
            "name": name,
            "start_ns": start,
            "end_ns": end,
            "thread": thread,
            "sequence_number": sequence,
            "phase": phase,
            "module": module,
            "source": source,
        }
        for name, start, end, thread, sequence, phase, module, source in zip(*columns, strict=True)
    ]


def _edges(run: RunIndex) -> tuple[Ints, Ints, list[dict[str, Any]]]:
    """Returns an edge for each pair of operators, with all the tensors that pass between them."""
    reads = run.flow.reads.take(run.flow.reads.producer >= 0)
    reads = reads.take(group_ids(reads.producer, reads.reader, reads.version)[1])
    tail, head = reads.producer, reads.reader
    tensors = tensors_of(run.trace, run.flow.versions.take(reads.version))
    first = np.flatnonzero(run_starts(tail, head))
    bounds = pairwise([*first.tolist(), len(tensors)])
    return tail[first], head[first], [{"tensors": tensors[start:stop]} for start, stop in bounds]
