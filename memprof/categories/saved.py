"""Which allocations autograd keeps for a backward pass."""

import numpy as np

from memprof.graph.phases import BACKWARD, FORWARD
from memprof.graph.saving import taken_by_backward
from memprof.graph.structure import Structure
from memprof.trace import Evidence, Mask, pick
from memprof.trace.columns import marked


def is_saved(run: Structure) -> Mask:
    """By the graph's edges, and by a census, which reads the graphs that are alive."""
    count = len(run.trace.allocations)
    saved = marked(run.saves.allocation, count) if run.has_flow else _freed_by_backward(run)
    return saved | (run.usage.stated("saved") & ~run.lives.is_scratch)


def _freed_by_backward(run: Structure) -> Mask:
    """Without tensor ids, the one sign of a saved tensor is that a backward pass frees it."""
    trace, stretches = run.trace, run.phases.stretches
    if Evidence.OPERATORS in trace.evidence:
        freed, _ = taken_by_backward(trace, run.autograd, run.phases, run.nested, run.lives)
        return marked(freed, len(trace.allocations))
    end = trace.allocations.end
    freed_in = np.searchsorted(stretches.start, end, "right") - 1
    in_backward = (pick(stretches.name, freed_in) == BACKWARD) & (
        end <= pick(stretches.end, freed_in)
    )
    found: Mask = in_backward & (run.lives.phase == FORWARD)
    return found
