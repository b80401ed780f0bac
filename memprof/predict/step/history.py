"""Estimates the requests that brought the caching allocator to its state at the start of a
recording. What it reserves later depends on where those left each preexisting block."""

from typing import NamedTuple

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD
from memprof.inference import Rows
from memprof.predict.step.model import Step
from memprof.semantics.operators import ANY_PRODUCT
from memprof.semantics.scratch import BLAS_WORKSPACES
from memprof.trace import BEFORE, NEVER, Category, Ints, Mask, Origin, Phase
from memprof.trace.columns import group_ids, mask_of, scatter_max


class Untraced(NamedTuple):
    """The bytes that a device's allocator counts throughout, and that no event describes. They are
    not one block, but cuBLAS's workspaces, the padding of preexisting blocks, and any others."""

    row: Ints  # empty if there are none
    bytes: int
    workspace: int  # the size of each
    first_products: Ints  # for each workspace, an operator like the one that allocated it


def find_untraced(recorded: Step, device: int) -> Untraced:
    """A thread's first matrix product allocates a workspace, and backward has its own thread."""
    table = recorded.facts.table
    rows, ops, uses = table.rows, table.trace.ops, table.trace.uses
    own = rows.device == device
    is_total = own & recorded.labelled(Category.UNTRACED) & (rows.origin == Origin.INFERRED)
    row = np.flatnonzero(is_total & (rows.start == BEFORE) & (rows.end == NEVER))[:1]
    total = int(rows.bytes[row].sum())

    thread, threads = group_ids(ops.thread, table.run_index.phases.of_op == BACKWARD)
    is_traced = mask_of(thread[rows.maker[own & recorded.facts.is_workspace]], len(threads))
    on_device = mask_of(uses.op[own[uses.allocation]], len(ops))
    products = np.flatnonzero(ops_named(table.trace, ANY_PRODUCT) & on_device & ~is_traced[thread])
    first = np.sort(products[group_ids(thread[products])[1]])
    first = first[: 0 if recorded.facts.workspace_of_calls else total // min(BLAS_WORKSPACES)]
    size = max(each for each in BLAS_WORKSPACES if each * len(first) <= total)
    return Untraced(row, total, size, first)


def warm_up_events(step: Step, rows: Rows, own: Mask, untraced: Untraced) -> Ints:
    """Returns a row for each allocation, and that row again for its free. The untraced workspaces
    are numbered after the last row.

    The weights come first. An earlier step then allocated the workspaces and the optimizer's state,
    from the blocks that its passes had left cached, which scatters them over the segments. The
    first recorded step stands in for that step.
    """
    table = step.facts.table
    updates = step.phases.take(step.phases.name == table.strings.find(Phase.OPTIMIZER))
    is_preexisting = own & (rows.start == BEFORE)
    is_state = is_preexisting & step.labelled(Category.OPTIMIZER_STATE) & bool(len(updates))
    if not is_state.any() and not len(untraced.first_products):
        return np.flatnonzero(is_preexisting)
    end = [*updates.end, *step.clock(np.append(table.step_ends, table.end))][0]
    stays = np.flatnonzero(is_preexisting & ~is_state & (rows.end > end))
    played = np.flatnonzero(own & ~is_preexisting & (rows.start <= end))
    state = _weight_by_weight(step, np.flatnonzero(is_state))
    workspaces = len(rows) + np.arange(len(untraced.first_products))
    time = [
        np.maximum(rows.end, rows.start + 1)[played].clip(max=end + 1),
        rows.start[played],
        np.repeat(updates.start[:1], len(state)),
        step.ops.end[untraced.first_products],
    ]
    row = np.concatenate([played, played, state, workspaces])
    return np.append(stays, row[np.argsort(np.concatenate(time), kind="stable")])


def _weight_by_weight(step: Step, state: Ints) -> Ints:
    """Sorts state as an optimizer allocates it."""
    pairs = step.facts.table.pairs
    owner = np.maximum(scatter_max(pairs.other, pairs.parameter, len(step.owner)), step.owner)
    return state[np.argsort(owner[state], kind="stable")]
