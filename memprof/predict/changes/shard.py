"""FSDP2: `fully_shard` on each layer and then on the model, with its default settings.

A unit all-gathers its weights into one buffer and copies them out. In forward, that buffer lives
until the next unit's has been copied out. In backward, the next unit's buffer is prefetched. A
layer frees its unsharded weights after each use, and the root keeps its own until the backward pass
ends. A unit then copies its gradients into a reduce-scatter buffer, which lives until the next
unit's, and keeps one shard of them.
"""

from dataclasses import replace

import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.matching import scopes_named
from memprof.inference import Rows
from memprof.predict.changes.batch import CONVOLUTION_CAVEAT
from memprof.predict.changes.fsdp_units import FsdpUnits
from memprof.predict.changes.optimizer import is_scratch
from memprof.predict.compiled import require_eager
from memprof.predict.step import HeldBy, Step
from memprof.predict.step.model import Stream
from memprof.semantics.distributed import FSDP_STAGING
from memprof.trace import BEFORE, NONE, Category, Ints, Phase, pick
from memprof.trace.columns import join, scatter_add, scatter_max
from memprof.trace.shapes import MAX_ITEM_SIZE, parse_shape

_TICKS = 6


def shard(step: Step, ranks: int) -> Step:
    table = step.facts.table
    if len(scopes_named(table.trace, FSDP_STAGING)):
        raise EvidenceError(
            "shard needs a recording without FSDP, and this one is sharded already. For another "
            "number of ranks, run `memprof simulate --ranks N`."
        )
    require_eager(table)
    units = FsdpUnits(step)
    step = step.with_note(
        f"Assumes fully_shard on each layer in {units.layer_names}, and then on the whole model."
    )
    step = step.with_caveat(step.facts.is_convolution_scratch, CONVOLUTION_CAVEAT)
    step = step.without_tensors(step.labelled(Category.COMMUNICATION))  # DDP's buckets
    step, pauses = step.with_time_inserted(units.times.ravel(), _TICKS)
    units.times = pauses.reshape(units.times.shape)
    shards = _shards(step, ranks)
    step = _all_gather(step, units, shards.bytes * ranks)
    step = _reduce_scatter(step, units, shards, ranks)
    is_sharded = step.labelled(Category.PARAMETER, Category.OPTIMIZER_STATE) | is_scratch(step)
    cut, rows = np.flatnonzero(is_sharded[: len(shards)]), step.tensors
    size, shape = rows.bytes.copy(), rows.shape.copy()
    size[cut], shape[cut] = shards.bytes[cut], shards.shape[cut]
    return replace(step, tensors=rows.replace(bytes=size, shape=shape))


def _shards(step: Step, ranks: int) -> Rows:
    """Returns each tensor as one rank's shard, with its first axis divided and rounded up."""
    rows, strings = step.tensors, step.facts.table.strings
    whole = strings.map(rows.shape, lambda text: max(parse_shape(text)[:1] or [0]), 0)
    unit = np.where((whole > 0) & (rows.bytes % whole.clip(1) == 0), rows.bytes // whole.clip(1), 1)

    def cut(text: str) -> int:
        shape = parse_shape(text)
        return strings.code(str([-(-size // ranks) for size in shape[:1]] + list(shape[1:])))

    size = np.where(rows.bytes > MAX_ITEM_SIZE, -(-rows.bytes // (unit * ranks)) * unit, rows.bytes)
    return rows.replace(bytes=size, shape=strings.map(rows.shape, cut))


def _all_gather(step: Step, units: FsdpUnits, padded: Ints) -> Step:
    forward_start, forward_end, backward_start, backward_end = units.times
    has_backward = units.backward_pass >= 0
    size = scatter_add(units.of_weight, padded[: len(units.of_weight)], units.count)[units.unit]
    calls, regathered = np.arange(len(size)), np.flatnonzero(has_backward & ~units.is_root)
    following = pick(forward_start, units.next_in_forward)
    in_forward = np.where(following >= 0, following + 3, forward_end[units.root])
    fetched = pick(backward_start, units.previous_in_backward[regathered])
    prefetch_start = np.where(fetched >= 0, fetched + 3, backward_start[regathered])
    step = _with_buffers(step, units, calls, size, forward_start, in_forward, Stream.ALL_GATHER)
    step = _with_buffers(
        step,
        units,
        regathered,
        size[regathered],
        prefetch_start,
        backward_start[regathered] + 2,
        Stream.ALL_GATHER,
    )

    call = np.append(calls, regathered)
    start = np.append(forward_start + 2, backward_start[regathered] + 1)
    end = np.append(
        np.where(units.is_root & has_backward, backward_end, forward_end), backward_end[regathered]
    )
    at, weight = join(units.unit[call], units.of_weight)
    whole = _rows(step, units, call[at], padded[weight], start[at])
    own = step.tensors.take(weight)
    whole = whole.replace(shape=own.shape, dtype=own.dtype, module=own.module, device=own.device)
    step, ids = step.with_tensors(whole, "a weight that FSDP has all-gathered")
    return step.with_holds(ids, HeldBy.USE, end[at])


def _reduce_scatter(step: Step, units: FsdpUnits, shards: Rows, ranks: int) -> Step:
    table, backward_end = step.facts.table, units.times[-1]
    owner = scatter_max(table.pairs.other, table.pairs.parameter, len(shards))
    stored = table.run_index.accumulations
    incoming, kept, node = stored.incoming, stored.gradient, stored.node
    call = units.next_to_finish(pick(units.of_weight, owner[kept]), step.ops.start[node])
    incoming, kept, node, call = (each[call >= 0] for each in (incoming, kept, node, call))
    run = table.run_index
    is_new = run.lifetimes.span[kept] == run.phases.span_of_op[node]
    step = step.with_holds(np.where(is_new, kept, incoming), HeldBy.USE, backward_end[call] + 3)

    size = scatter_add(call, shards.bytes[owner[kept]] * ranks, len(backward_end))
    reducing = np.flatnonzero(size)[np.argsort(backward_end[size > 0])]
    passes, at = units.backward_pass[reducing], backward_end[reducing]
    is_last = np.append(passes[1:] != passes[:-1], True)[: len(at)]
    until = np.where(is_last, at + _TICKS - 1, np.roll(at, -1) + 1)
    step = _with_buffers(step, units, reducing, size[reducing], at + 2, until)

    holds = step.holds.take(step.holds.by == HeldBy.GRAD)
    made_in = scatter_max(kept[is_new], call[is_new], len(shards))[holds.tensor]
    own = shards.take(holds.tensor)
    own = own.replace(start=np.where(made_in >= 0, pick(backward_end, made_in) + 4, own.start))
    step = step.without_holds(step.holds.by == HeldBy.GRAD)
    step, ids = step.with_tensors(
        own,
        "one rank's shard of a gradient",
        holds.tensor,
        Stream.REDUCE_SCATTER,
        owner[holds.tensor],
    )
    is_made = own.start > BEFORE
    return step.with_holds(ids, HeldBy.GRAD, holds.end).with_holds(
        ids[is_made], HeldBy.USE, own.start[is_made] + 1
    )


def _with_buffers(
    step: Step,
    units: FsdpUnits,
    calls: Ints,
    size: Ints,
    start: Ints,
    end: Ints,
    stream: Stream = Stream.DEFAULT,
) -> Step:
    step, ids = step.with_tensors(
        _rows(step, units, calls, size, start), "FSDP's communication buffer", NONE, stream
    )
    return step.with_holds(ids[size > 0], HeldBy.USE, end[size > 0])


def _rows(step: Step, units: FsdpUnits, calls: Ints, size: Ints, start: Ints) -> Rows:
    table, code = step.facts.table, step.facts.table.strings.code
    is_forward = start <= units.times[1][units.root[calls]]
    return Rows.of(
        device=units.device,
        bytes=size,
        start=start,
        made=1,
        category=code(Category.COMMUNICATION),
        module=table.run_index.places.call_module[units.calls[calls]],
        phase=np.where(is_forward, code(Phase.FORWARD), code(Phase.BACKWARD)),
        step=table.run_index.steps.at(table.trace.calls.start[units.calls[calls]]),
        last_use=step.ops.end.max(),
    )
