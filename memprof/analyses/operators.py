"""The data-flow graph as users get it: with operators on its nodes and tensors on its edges."""

import networkx as nx
import numpy as np

from memprof.analyses.dataframes import keys
from memprof.categories import Ledger
from memprof.errors import EvidenceError
from memprof.graph.phases import PHASES
from memprof.trace import Evidence
from memprof.trace.collector import collector_paused
from memprof.trace.columns import group_ids


def require_flow(ledger: Ledger, purpose: str) -> None:
    if Evidence.TENSORS not in ledger.trace.evidence:
        raise EvidenceError(
            f"{purpose} needs data flow, and this trace does not say which tensors each operator "
            "was given. Record with memprof.record() or `memprof run`, or pass a live profiler "
            "with record_shapes=True to memprof.categorize."
        )


def annotated_graph(ledger: Ledger) -> "nx.DiGraph[int]":
    """Fills in the graph that the rules queried. `ledger` is the whole run's."""
    require_flow(ledger, "The graph")
    structure, strings = ledger.structure, ledger.strings
    flow, ops, uses = structure.flow, ledger.trace.ops, ledger.trace.uses
    graph = flow.graph
    if graph.graph.get("annotated"):
        return graph
    with collector_paused():
        nodes = np.fromiter(graph, np.int64, len(graph))
        columns = {
            "name": strings.decode(ops.name[nodes]),
            "start_ns": ops.start[nodes].tolist(),
            "end_ns": ops.end[nodes].tolist(),
            "thread": ops.thread[nodes].tolist(),
            "sequence_number": ops.sequence[nodes].tolist(),
            "phase": [str(PHASES[phase]) for phase in structure.phases.of_op[nodes].tolist()],
            "module": strings.decode(structure.places.op_module[nodes]),
            "source": strings.decode(structure.places.op_source[nodes]),
        }
        values = zip(*columns.values(), strict=True)
        for attributes, row in zip(graph.nodes.values(), values, strict=True):
            attributes.update(zip(columns, row, strict=True))

        key = keys(ledger.rows, strings)
        rows = np.flatnonzero(flow.producer >= 0)
        rows = rows[group_ids(uses.op[rows], uses.allocation[rows])[1]]
        carried = flow.producer[rows], uses.op[rows], uses.allocation[rows], flow.version[rows]
        successors = dict(graph.adjacency())
        for tail, head, block, version in zip(*(c.tolist() for c in carried), strict=True):
            successors[tail][head].setdefault("tensors", []).append((key[block], version))
    graph.graph["annotated"] = True
    return graph
