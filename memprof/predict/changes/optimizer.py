"""Fuses the optimizer's step, or replaces the optimizer."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.matching import ops_named, scopes_named
from memprof.graph.phases import OPTIMIZER
from memprof.inference import AllocationTable, Rows
from memprof.predict.changes.reduction_scratch import partial_sum_bytes
from memprof.predict.step import HeldBy, Step
from memprof.semantics import optimizers
from memprof.semantics.distributed import COLLECTIVES
from memprof.semantics.optimizers import TICKS_PER_WEIGHT, Optimizer, Size
from memprof.text import listed
from memprof.trace import BEFORE, NEVER, NONE, Category, Ints, Mask, Phase
from memprof.trace.columns import group_ids, scatter_add, scatter_min
from memprof.trace.shapes import item_size, parse_shape


class _ParamGroup(NamedTuple):
    """The weights that one call of an optimizer's update function receives."""

    op: int  # the first operator that writes one of the weights
    weights: Ints


def recorded_optimizers(table: AllocationTable) -> dict[str, Optimizer | None]:
    """Returns the class names of the optimizers that stepped, with their records if known."""
    steps = scopes_named(table.trace, optimizers.STEP)
    names = map(optimizers.name_from_scope, table.strings.decode(np.unique(steps.name)))
    return {name: optimizers.find_optimizer(name) for name in names}


def fuse(step: Step) -> Step:
    if not (recorded := recorded_optimizers(step.facts.table)):
        raise EvidenceError(
            "fused_optimizer needs the step of a torch.optim optimizer, and this trace has none. "
            "Record a whole training step."
        )
    for name, record in recorded.items():
        if record is None or not (record.can_fuse or record.is_wrapper):
            fusable = listed([each.name for each in optimizers.OPTIMIZERS if each.can_fuse])
            raise EvidenceError(
                f"{name} has no fused implementation. "
                f"torch.optim fuses {fusable}; record a step with one of those."
            )
    return step.without_tensors(is_scratch(step))


def is_scratch(step: Step) -> Mask:
    in_update: Mask = step.tensors.phase == step.facts.table.strings.find(Phase.OPTIMIZER)
    return step.labelled(Category.TEMPORARY) & in_update


def swap_optimizer(step: Step, name: str, is_fused: bool) -> Step:
    table, optimizer = step.facts.table, optimizers.predictable_optimizers()[name]
    if not (groups := list(_groups(table))):
        raise EvidenceError(
            "optimizer= needs a step that updates the weights, and this trace has none. Record a "
            "whole training step; if that runs out of memory, record it with SGD."
        )
    is_state = step.labelled(Category.OPTIMIZER_STATE)
    has_preexisting_state = not is_state.any() or (step.tensors.start[is_state] == BEFORE).any()
    step = step.without_tensors(is_state | is_scratch(step))
    ticks = [TICKS_PER_WEIGHT * len(group.weights) + 1 for group in groups]
    step, pause = step.with_time_inserted(step.ops.start[[group.op for group in groups]], ticks)

    weights = np.concatenate([group.weights for group in groups])
    updated_at = np.repeat(pause, [len(group.weights) for group in groups])
    first = scatter_min(weights, updated_at, len(step.tensors))
    own = np.unique(weights)
    step = _with_state(
        step, optimizer, own, np.where(has_preexisting_state, BEFORE, first[own]), is_fused
    )
    return step if is_fused else _with_scratch(step, optimizer, groups, pause + 1)


def _groups(table: AllocationTable) -> Iterator[_ParamGroup]:
    """Yields the parameter groups. A foreach operator's list of weights shows a group. The for-loop
    implementation shows no groups, so all its weights count as one."""
    run, uses, ops = table.run_index, table.trace.uses, table.trace.ops
    updates = (run.phases.of_op == OPTIMIZER) & ~ops_named(table.trace, COLLECTIVES)
    is_weight = table.labelled(Category.PARAMETER)[uses.allocation]
    uses = uses.take(updates[uses.op] & (uses.writes > 0) & is_weight)
    span = run.phases.span_of_op[uses.op]
    first = np.sort(group_ids(span, uses.allocation)[1])
    op, weight, span = uses.op[first], uses.allocation[first], span[first]
    is_list = scatter_add(op, 1, len(ops))[op] > 1
    group, leaders = group_ids(span, np.where(is_list, op, NONE), table.rows.device[weight])
    for number, leader in enumerate(leaders.tolist()):
        yield _ParamGroup(int(op[leader]), weight[group == number])


def _shapes(step: Step, weights: Ints) -> list[tuple[int, ...]]:
    """Returns the weights' shapes. A storage that holds several weights counts as one flat
    weight."""
    strings, rows = step.facts.table.strings, step.tensors.take(weights)
    elements = (rows.bytes // strings.map(rows.dtype, item_size, 1).clip(1)).tolist()
    shapes = (parse_shape(text or "[]") for text in strings.decode(rows.shape))
    return [each if prod(each) == n else (n,) for each, n in zip(shapes, elements, strict=True)]


def _for_weights(step: Step, weights: Ints, category: Category, start: Ints) -> Rows:
    table, rows = step.facts.table, step.tensors.take(weights)
    is_made, steps = start > BEFORE, table.steps
    number = steps.name[(step.clock(steps.start).searchsorted(start, "right") - 1).clip(0)]
    return Rows.of(
        **{name: getattr(rows, name) for name in ("device", "bytes", "module", "shape", "dtype")},
        start=start,
        made=is_made,
        category=table.strings.code(category),
        phase=np.where(is_made, table.strings.code(Phase.OPTIMIZER), NONE),
        step=np.where(is_made, number, NONE),
        last_use=NEVER - 1 if category is Category.TEMPORARY else step.ops.end.max(),
    )


def _with_state(
    step: Step, optimizer: Optimizer, weights: Ints, start: Ints, is_fused: bool
) -> Step:
    strings = step.facts.table.strings
    kept = [
        (at, each)
        for at, shape in enumerate(_shapes(step, weights))
        for each in optimizer.state(shape)
    ]
    at = np.array([number for number, _ in kept], np.int64)
    state = _for_weights(step, weights[at], Category.OPTIMIZER_STATE, start[at])
    width = strings.map(state.dtype, item_size, 1).clip(1)
    state = state.replace(
        bytes=np.array([prod(shape) for _, shape in kept], np.int64) * width,
        shape=strings.codes(str(list(shape)) for _, shape in kept),
    )
    if optimizer.has_step_count:
        counts = _for_weights(step, weights, Category.OPTIMIZER_STATE, start)
        device = counts.device if is_fused else strings.code("cpu")
        number = {"shape": strings.code("[]"), "dtype": strings.code("float32")}
        state = state.concat(counts.replace(bytes=4, device=device, **number))
        at = np.append(at, np.arange(len(weights)))
    step, ids = step.with_tensors(state, "the state that this optimizer keeps", owner=weights[at])
    return step.with_holds(ids, HeldBy.PROGRAM, NEVER)


def _with_scratch(step: Step, optimizer: Optimizer, groups: list[_ParamGroup], pause: Ints) -> Step:
    assert optimizer.scratch
    facts, strings = step.facts, step.facts.table.strings
    on_cpu = step.tensors.device == strings.find("cpu")
    needed = [
        (group.weights[each.weight], start + each.start, start + each.end, each.size)
        for group, start in zip(groups, pause.tolist(), strict=True)
        for each in optimizer.scratch(_shapes(step, group.weights), not on_cpu[group.weights[0]])
    ]
    weights, start, end, kind = np.array(needed, np.int64).reshape(-1, 4).T
    scratch = _for_weights(step, weights, Category.TEMPORARY, start)
    is_widened = optimizer.computes_in_float32 & (strings.map(scratch.dtype, item_size, 0) == 2)
    size = scratch.bytes * (1 + is_widened) * (is_widened | (kind != Size.UPCAST))
    is_sums, is_workspace = kind == Size.COLUMN_SUMS, kind == Size.BLAS_WORKSPACE
    size[is_sums] = _column_sums(step, weights[is_sums])
    size[is_workspace] = facts.workspace_of_calls * ~on_cpu[weights[is_workspace]]
    dtype = np.where(is_widened, strings.code("float32"), scratch.dtype)
    scratch = scratch.replace(
        bytes=size,
        shape=np.where(is_sums | is_workspace, NONE, scratch.shape),
        dtype=np.where(is_sums | is_workspace, NONE, dtype),
    )
    step, ids = step.with_tensors(scratch.take(size > 0), "scratch of this optimizer's step")
    return step.with_holds(ids, HeldBy.USE, end[size > 0])


def _column_sums(step: Step, weights: Ints) -> Ints:
    """Returns the scratch bytes for reducing each weight's shape over the axis before the last."""
    shapes, devices = _shapes(step, weights), step.tensors.device[weights]
    length = np.array([shape[-2] for shape in shapes], np.int64)
    results = np.array([prod(shape) for shape in shapes], np.int64) // length.clip(1)
    return partial_sum_bytes(step.facts.table, devices, length, results)
