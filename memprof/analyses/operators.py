"""The data-flow graph as users get it: with operators on its nodes and tensors on its edges."""

from collections import defaultdict

import networkx as nx
import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.flow import READ, FlowGraph, Tensor
from memprof.graph.phases import PHASES
from memprof.ledger import Ledger
from memprof.trace.collector import collector_paused
from memprof.trace.columns import marked


def require_flow(ledger: Ledger, purpose: str) -> None:
    if not ledger.structure.has_flow:
        raise EvidenceError(
            f"{purpose} needs data flow, and this trace does not say which tensors each operator "
            "was given. Record with memprof.record() or `memprof run`, or pass a live profiler "
            "with record_shapes=True to memprof.categorize."
        )


def operator_graph(ledger: Ledger) -> "nx.DiGraph[int]":
    """A new graph, which shares nothing that can change with the one that it is derived from."""
    require_flow(ledger, "The graph")
    run, strings, trace, ops = ledger.structure, ledger.strings, ledger.trace, ledger.trace.ops
    nodes = np.flatnonzero(marked(np.append(trace.uses.op, trace.allocations.op), len(ops)))
    phases = [str(phase) for phase in PHASES]
    columns = (
        strings.decode(ops.name[nodes]),
        *(column[nodes].tolist() for column in (ops.start, ops.end, ops.thread, ops.sequence)),
        run.phases.of_op[nodes].tolist(),
        strings.decode(run.places.op_module[nodes]),
        strings.decode(run.places.op_source[nodes]),
    )
    graph: nx.DiGraph[int] = nx.DiGraph()
    with collector_paused():
        graph.add_nodes_from(nodes.tolist())
        for attributes, name, start, end, thread, sequence, phase, module, source in zip(
            graph.nodes.values(), *columns, strict=True
        ):
            attributes.update(
                name=name,
                start_ns=start,
                end_ns=end,
                thread=thread,
                sequence_number=sequence,
                phase=phases[phase],
                module=module,
                source=source,
            )
        carried = _carried(run.flow)
        graph.add_edges_from((*edge, {"tensors": carried[edge]}) for edge in sorted(carried))
    return graph


def _carried(flow: FlowGraph) -> dict[tuple[int, int], list[Tensor]]:
    """Each tensor version becomes edges, from the operator that gave it to those that read it."""
    carried = defaultdict(list)
    for tensor in flow.tensors:
        for producer in flow.predecessors[tensor]:
            for reader, edge in flow.successors[tensor].items():
                if READ in edge:
                    carried[producer, reader].append(tensor)
    return carried
