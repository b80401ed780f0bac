"""FSDP2: `fully_shard` on each layer and then on the model, with its default settings.

A unit gathers its weights into one buffer and copies them out. In forward that buffer lasts until
the next unit's is there, and in backward the next unit's is fetched ahead. A layer frees its whole
weights after each use, and the model keeps its own until its backward pass is over. Then a unit
copies its gradients into one buffer, which lasts until the next unit's, and keeps a share.
"""

from dataclasses import replace

import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.matching import scopes_named
from memprof.inference import Rows
from memprof.predict.changes.batch import OTHER_KERNEL
from memprof.predict.changes.optimizer import is_scratch
from memprof.predict.changes.units import Units
from memprof.predict.compiled import require_eager
from memprof.predict.step import By, Step
from memprof.semantics.distributed import FSDP_STAGING
from memprof.trace import BEFORE, NONE, Category, Ints, Phase, pick
from memprof.trace.columns import join, scatter_add, scatter_max
from memprof.trace.shapes import LARGEST_NUMBER, parse_shape

_TICKS = 6
_GATHERING, _SCATTERING = 1, 2  # streams


def shard(step: Step, ranks: int) -> Step:
    table = step.facts.table
    if len(scopes_named(table.trace, FSDP_STAGING)):
        raise EvidenceError(
            "shard needs a recording without FSDP, and this one is sharded already. For another "
            "number of ranks, run `memprof simulate --ranks N`."
        )
    require_eager(table)
    units = Units(step)
    step = step.saying(f"Each of these is sharded apart, and then the model: {units.described}.")
    step = step.with_caveat(step.facts.is_convolutions_scratch, OTHER_KERNEL)
    step = step.dropping(step.labelled(Category.COMMUNICATION))  # DDP's buckets
    step, pauses = step.paused(units.moments.ravel(), _TICKS)
    units.moments = pauses.reshape(units.moments.shape)
    shares = _shares(step, ranks)
    step = _gather(step, units, shares.bytes * ranks)
    step = _scatter(step, units, shares, ranks)
    is_cut = step.labelled(Category.PARAMETER, Category.OPTIMIZER_STATE) | is_scratch(step)
    cut, rows = np.flatnonzero(is_cut[: len(shares)]), step.tensors
    size, shape = rows.bytes.copy(), rows.shape.copy()
    size[cut], shape[cut] = shares.bytes[cut], shares.shape[cut]
    return replace(step, tensors=rows.replace(bytes=size, shape=shape))


def _shares(step: Step, ranks: int) -> Rows:
    """Each tensor as one rank has it: a part of its first axis, rounded up."""
    rows, strings = step.tensors, step.facts.table.strings
    whole = strings.map(rows.shape, lambda text: max(parse_shape(text)[:1] or [0]), 0)
    unit = np.where((whole > 0) & (rows.bytes % whole.clip(1) == 0), rows.bytes // whole.clip(1), 1)

    def cut(text: str) -> int:
        shape = parse_shape(text)
        return strings.code(str([-(-size // ranks) for size in shape[:1]] + list(shape[1:])))

    size = np.where(
        rows.bytes > LARGEST_NUMBER, -(-rows.bytes // (unit * ranks)) * unit, rows.bytes
    )
    return rows.replace(bytes=size, shape=strings.map(rows.shape, cut))


def _gather(step: Step, units: Units, padded: Ints) -> Step:
    enters, leaves, returns, finishes = units.moments
    has_backward = units.backward_pass >= 0
    size = scatter_add(units.of_weight, padded[: len(units.of_weight)], units.count)[units.unit]
    calls, again = np.arange(len(size)), np.flatnonzero(has_backward & ~units.is_root)
    following = pick(enters, units.next_in_forward)
    in_forward = np.where(following >= 0, following + 1, leaves[units.root])
    fetched = pick(returns, units.previous_in_backward[again])
    ahead = np.where(fetched >= 0, fetched + 3, returns[again])
    step = _staged(step, units, calls, size, enters, in_forward, _GATHERING)
    step = _staged(step, units, again, size[again], ahead, returns[again] + 2, _GATHERING)

    call = np.append(calls, again)
    start = np.append(enters + 2, returns[again] + 1)
    end = np.append(np.where(units.is_root & has_backward, finishes, leaves), finishes[again])
    at, weight = join(units.unit[call], units.of_weight)
    whole = _rows(step, units, call[at], padded[weight], start[at])
    own = step.tensors.take(weight)
    whole = whole.replace(shape=own.shape, dtype=own.dtype, module=own.module, device=own.device)
    step, ids = step.adding(whole, "a weight that FSDP has gathered")
    return step.holding(ids, By.USE, end[at])


def _scatter(step: Step, units: Units, shares: Rows, ranks: int) -> Step:
    table, finishes = step.facts.table, units.moments[-1]
    owner = scatter_max(table.pairs.other, table.pairs.parameter, len(shares))
    incoming, kept, node = table.run_index.arrivals
    call = units.finishing(pick(units.of_weight, owner[kept]), step.ops.start[node])
    incoming, kept, node, call = (each[call >= 0] for each in (incoming, kept, node, call))
    run = table.run_index
    is_new = run.lifetimes.span[kept] == run.phases.span_of_op[node]
    step = step.holding(np.where(is_new, kept, incoming), By.USE, finishes[call] + 3)

    size = scatter_add(call, shares.bytes[owner[kept]] * ranks, len(finishes))
    reducing = np.flatnonzero(size)[np.argsort(finishes[size > 0])]
    passes, at = units.backward_pass[reducing], finishes[reducing]
    is_last = np.append(passes[1:] != passes[:-1], True)[: len(at)]
    until = np.where(is_last, at + _TICKS - 1, np.roll(at, -1) + 1)
    step = _staged(step, units, reducing, size[reducing], at + 2, until)

    holds = step.holds.take(step.holds.by == By.GRAD)
    made_in = scatter_max(kept[is_new], call[is_new], len(shares))[holds.tensor]
    own = shares.take(holds.tensor)
    own = own.replace(start=np.where(made_in >= 0, pick(finishes, made_in) + 4, own.start))
    step = step.releasing(step.holds.by == By.GRAD)
    step, ids = step.adding(own, "one rank's share", holds.tensor, _SCATTERING, owner[holds.tensor])
    is_made = own.start > BEFORE
    return step.holding(ids, By.GRAD, holds.end).holding(
        ids[is_made], By.USE, own.start[is_made] + 1
    )


def _staged(
    step: Step, units: Units, calls: Ints, size: Ints, start: Ints, end: Ints, stream: int = 0
) -> Step:
    step, ids = step.adding(_rows(step, units, calls, size, start), "FSDP's buffer", NONE, stream)
    return step.holding(ids[size > 0], By.USE, end[size > 0])


def _rows(step: Step, units: Units, calls: Ints, size: Ints, start: Ints) -> Rows:
    table, code = step.facts.table, step.facts.table.strings.code
    is_forward = start <= units.moments[1][units.root[calls]]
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
