"""Builds a `Step` from an allocation table. Its holds reproduce every recorded lifetime exactly."""

import numpy as np

from memprof.inference import AllocationTable
from memprof.predict.step.facts import RecordingFacts
from memprof.predict.step.model import HeldBy, Holds, Step
from memprof.predict.step.unexecuted import held_only_by_unexecuted_nodes, saved_by_earlier_graphs
from memprof.trace import BEFORE, NONE, Category, Mask, Spans, pick
from memprof.trace.columns import mask_of, scatter_max, scatter_min


def build_step(table: AllocationTable) -> Step:
    facts, rows, ops = RecordingFacts(table), table.rows, table.trace.ops
    return Step(
        facts=facts,
        ops=Spans.of(name=ops.name, start=ops.start, end=ops.end),
        phases=table.phases,
        tensors=rows.replace(bytes=facts.requested),
        copy_of=rows.id,
        stream=np.zeros(len(rows), np.int64),
        owner=np.full(len(rows), NONE),
        holds=_holds(facts),
    )


def _holds(facts: RecordingFacts) -> Holds:
    """For a tensor that autograd saved, the trace does not show when the program dropped its own
    reference, so that is estimated. Any other tensor was held by the program for as long as it
    lived."""
    table, saves = facts.table, facts.saves
    rows, ops = table.rows, table.trace.ops
    earlier = saved_by_earlier_graphs(facts)
    saves = saves.take(~facts.is_workspace[saves.allocation]).concat(earlier)
    recorded = rows.end[saves.allocation]
    until = np.minimum(pick(ops.end, saves.node, recorded.max(initial=0)), recorded)
    saved = Holds(
        saves.allocation, np.full(len(saves), HeldBy.AUTOGRAD), until, saves.forward, saves.node
    )

    is_only_saved = (rows.freeing_node >= 0) | held_only_by_unexecuted_nodes(facts)
    is_only_saved[earlier.allocation] = True
    is_only_saved &= scatter_max(saved.tensor, saved.end, len(rows), BEFORE) == rows.end
    is_gradient = table.labelled(Category.GRADIENT)
    is_only_saved &= ~is_gradient
    used_until, variable_until = (
        np.where(mask_of(earlier.allocation, len(rows)), BEFORE, each)
        for each in facts.release_times
    )
    only = np.flatnonzero(is_only_saved)
    holder = np.where(is_gradient, HeldBy.GRAD, HeldBy.PROGRAM)
    return saved.concat(
        Holds.of(tensor=only, by=HeldBy.USE, end=used_until[only]),
        Holds.of(tensor=rows.id, by=holder, end=np.where(is_only_saved, variable_until, rows.end)),
        _until_accumulated(table, is_gradient),
    )


def _until_accumulated(table: AllocationTable, is_gradient: Mask) -> Holds:
    """Returns holds that keep each gradient until its AccumulateGrad has run, whether or not that
    node stores it in `.grad`."""
    rows, stored = table.rows, table.run_index.accumulations
    arrived = scatter_min(stored.gradient, table.trace.ops.end[stored.node], len(rows))
    made = np.flatnonzero(is_gradient & (rows.maker != NONE))
    end = np.maximum(arrived[made], table.trace.ops.end[rows.maker[made]])
    return Holds.of(tensor=made, by=HeldBy.USE, end=np.minimum(end, rows.end[made]))
