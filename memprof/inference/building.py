"""Builds the allocation table of a trace."""

from collections.abc import Collection

import numpy as np

from memprof.graph.phases import PHASES
from memprof.graph.places import scope_at
from memprof.graph.run_index import RunIndex
from memprof.inference.caught_ooms import is_worked_around
from memprof.inference.labels import Labels
from memprof.inference.lifetimes.resolve import resolve_lifetimes
from memprof.inference.notes import notes_on
from memprof.inference.pairs import Pairs, find_pairs
from memprof.inference.passes import label, rules_for
from memprof.inference.preexisting.rows import with_preexisting
from memprof.inference.preexisting.saved_rows import with_saved_rows
from memprof.inference.preexisting.untraced import partial_categories
from memprof.inference.storage_shapes import shapes_and_dtypes
from memprof.inference.table import AllocationTable, Rows
from memprof.trace import (
    NONE,
    Allocations,
    Category,
    Evidence,
    HoldKind,
    Ints,
    RoleSource,
    Trace,
    pick,
    progress,
)
from memprof.trace.columns import group_ids, mask_of, scatter_max, scatter_min
from memprof.trace.edits import EstimatedRow
from memprof.trace.gc_pause import gc_paused
from memprof.trace.names import MODEL_ROLE
from memprof.trace.shapes import view_bytes

_MANY_OPERATORS = 4_000_000  # from which building the graph can take seconds


def build(trace: Trace, labelled: Collection[EstimatedRow] = ()) -> AllocationTable:
    """Labels a trace. `labelled` are estimated rows from a saved file, which the table must
    contain."""
    progress.report("building the graph", is_slow=len(trace.ops) >= _MANY_OPERATORS)
    with gc_paused():
        run = RunIndex.of(trace)
        labels, estimate = label(run)
        pairs = find_pairs(run, labels)
    allocations, inferred_ends = resolve_lifetimes(run, labels, pairs)
    rows = with_preexisting(run, estimate, _rows(run, labels, allocations, pairs))
    rows = with_saved_rows(run, rows, labelled)
    rows = rows.replace(id=np.arange(len(rows)))
    spans, is_caught = run.phases.spans, is_worked_around(run)
    return AllocationTable(
        run_index=run,
        recorded=rows,
        rows=rows,
        pairs=pairs,
        preexisting=estimate,
        start=trace.start,
        end=trace.end,
        phases=spans.replace(name=run.strings.codes(PHASES)[spans.name]),
        steps=run.steps.spans,
        step_ends=run.steps.ends,
        scopes=trace.scopes,
        gaps=trace.gaps,
        totals=trace.totals,
        ooms=trace.ooms.take(~is_caught),
        notes=(*trace.notes, *notes_on(run, estimate, rows, inferred_ends, is_caught)),
        partial=tuple(partial_categories(run, estimate, rows)),
    )


def _rows(run: RunIndex, labels: Labels, allocations: Allocations, pairs: Pairs) -> Rows:
    trace, places, usage = run.trace, run.places, run.usage
    ops = trace.ops
    op, made = allocations.op, ~trace.gaps.hides_start(allocations.start)
    name, owner = _names(run, labels)
    owner[pairs.other] = owner[pairs.parameter]
    is_shared = owner[pairs.other] != owner[pairs.parameter]  # between modules, as a bucket is
    owner[pairs.other[is_shared]] = NONE
    module = np.where(
        op >= 0, pick(places.op_module, op), pick(places.call_module, allocations.call)
    )
    hold = _best_holds(run)
    shape, dtype = shapes_and_dtypes(run, labels)
    has_steps = trace.has(Evidence.TIMES) and len(ops) > 0
    return Rows.of(
        device=allocations.device,
        bytes=allocations.bytes,
        start=allocations.start,
        end=allocations.end,
        made=made | (not trace.has(Evidence.TIMES)),
        address=allocations.address,
        tensor=allocations.tensor,
        origin=allocations.origin,
        category=run.strings.codes(labels.categories)[labels.rule],
        reason=_reasons(run)[labels.rule],
        op=pick(ops.name, op),
        module=np.where(owner >= 0, owner, module),
        scope=scope_at(trace, allocations.start, allocations.thread),
        source=pick(places.frame_source, places.made_at),
        caller=pick(places.frame_caller, places.made_at),
        holder=pick(trace.holds.name, hold),
        hold=hold,
        frame=places.made_at,
        phase=pick(run.strings.codes(PHASES), run.lifetimes.phase),
        step=np.where(made & has_steps, run.steps.at(allocations.start), NONE),
        shape=shape,
        dtype=dtype,
        saved=run.is_saved & labels.of(Category.ACTIVATION, Category.INPUT),
        input_shapes=pick(ops.shapes, op),
        backend=pick(ops.backend, op),
        node=pick(ops.node, op),
        name=name,
        last_use=usage.last_time,
        maker=op,
        last_user=usage.last_user,
        freeing_node=run.lifetimes.freeing_node,
    )


def _reasons(run: RunIndex) -> Ints:
    is_inferred = not run.has_tensor_ids and run.trace.has(Evidence.ADDRESSES)
    no_claim = Category.UNKNOWN, Category.UNTRACED
    return run.strings.codes(
        f"inferred: {reason}" if is_inferred and category not in no_claim else reason
        for category, reason, _ in rules_for(run)
    )


def _names(run: RunIndex, labels: Labels) -> tuple[Ints, Ints]:
    """Returns the name of each parameter and buffer, and the module that it belongs to."""
    strings, roles, places = run.strings, run.trace.roles, run.places
    is_state = labels.of(Category.PARAMETER, Category.BUFFER)
    roles = roles.take((roles.name >= 0) & (roles.role != strings.find(MODEL_ROLE)))
    # A name without a role is that of a variable, and the tensor may be anything.
    roles = roles.take((roles.role != NONE) | is_state[roles.allocation])
    roles = roles.take(np.lexsort((roles.witness != RoleSource.LIVE, roles.role == NONE)))
    roles = roles.take(group_ids(roles.allocation)[1])
    modules = strings.decode(pick(places.call_module, roles.call))
    parts = zip(modules, strings.decode(roles.name), strict=True)
    names = [".".join(filter(None, part)) for part in parts]
    name, owner = np.full((2, len(run.trace.allocations)), NONE)
    name[roles.allocation] = strings.codes(names)
    owner[roles.allocation] = strings.codes(each.rpartition(".")[0] for each in names)
    bare = roles.allocation[roles.role == NONE]
    owner[bare] = name[bare]
    # A weight or a buffer without a name belongs to the first module that uses it.
    unnamed = is_state & (owner == NONE)
    owner[unnamed] = pick(places.op_module, run.usage.first_user)[unnamed]
    return name, owner


def _best_holds(run: RunIndex) -> Ints:
    """Returns the most informative hold of each allocation, or NONE.

    The holder that kept a tensor longest is in the last scan that found the tensor. Within that
    scan, a list of many similar tensors says more than a variable with the newest one. Otherwise
    the shortest path wins, unless it leads to a part of what another of the user's variables holds.
    """
    holds, count = run.trace.holds, len(run.trace.allocations)
    if not len(holds):
        return np.full(count, NONE)
    is_state = run.usage.reported_as(Category.PARAMETER) | run.usage.reported_as(Category.BUFFER)
    is_irrelevant = (holds.grip == HoldKind.GRAPH) & is_state[holds.allocation]
    # The garbage collector's report names no object, so a scan that named the cycle is better.
    is_named_cycle = (holds.grip == HoldKind.CYCLE) & (holds.expression != NONE)
    # A tensor that a name held across steps belongs to that name, even if it ended as garbage.
    is_cycle, step = holds.grip == HoldKind.CYCLE, run.steps.at(holds.time)
    is_later = step > run.steps.at(run.trace.allocations.start)[holds.allocation]
    is_irrelevant |= (
        is_cycle & mask_of(holds.allocation[is_later & ~is_cycle], count)[holds.allocation]
    )
    scan, _ = group_ids(holds.allocation, holds.time)
    is_direct = holds.is_user_reference()
    # A graph that saves the user's data is not the reason why that data is alive.
    is_saved_data = (holds.grip == HoldKind.GRAPH) & run.lifetimes.is_preexisting[holds.allocation]
    is_saved_data &= mask_of(scan[is_direct], len(holds))[scan]
    size = view_bytes(run.trace.strings, holds.shape, holds.dtype)
    is_part = size < scatter_max(scan, size * is_direct, len(holds))[scan]
    kind, _ = group_ids(holds.time, holds.name, run.places.made_at[holds.allocation])
    within_scan = is_part, -np.bincount(kind)[kind], is_saved_data
    order = np.lexsort((*within_scan, -holds.time, ~is_named_cycle, is_irrelevant))
    best = scatter_min(holds.allocation[order], np.arange(len(order)), count)
    return np.where(best >= 0, order[best], NONE)
