"""The scratch of CUDA's sums over columns, such as the one that computes a bias's gradient. That
scratch is far from linear in the batch size."""

from dataclasses import replace

import numpy as np

from memprof.allocator.gpus import nearest_card
from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD
from memprof.inference import AllocationTable
from memprof.predict.step import HeldBy, Step
from memprof.semantics.operators import SUMS
from memprof.semantics.scratch import partial_sums
from memprof.trace import NONE, Category, Ints, pick
from memprof.trace.columns import scatter_max, scatter_min
from memprof.trace.shapes import BLOCK_SLACK, BLOCK_UNIT, element_counts, parse_shape


def partial_sum_bytes(table: AllocationTable, device: Ints, length: Ints, columns: Ints) -> Ints:
    """Returns the scratch of each reduction of `columns` columns of that length. Only CUDA's kernel
    is known to have any."""
    found = np.zeros(len(device), np.int64)
    for code in np.unique(device).tolist():
        if (name := table.strings.texts[code]).startswith("cuda"):
            threads, own = nearest_card(table.trace.capacity.get(name, 0)).threads, device == code
            pairs = zip(length[own].tolist(), columns[own].tolist(), strict=True)
            found[own] = [max(partial_sums(*each, threads), default=0) for each in pairs]
    return found


def rescale_reduction_scratch(step: Step, scale: float) -> Step:
    """Changes only the sums for which the kernel's formula reproduces the recorded scratch."""
    table, strings = step.facts.table, step.facts.table.strings
    rows, trace, count = table.rows, table.trace, len(table.trace.ops)
    is_sum = ops_named(trace, SUMS) & (table.run_index.phases.of_op == BACKWARD)
    on_cuda = strings.where(rows.device, lambda name: name.startswith("cuda"))
    made = np.flatnonzero(pick(is_sum, rows.maker, False) & on_cuda)
    is_scratch = table.run_index.lifetimes.is_scratch[made]
    result, buffers = made[~is_scratch], made[is_scratch & (rows.bytes[made] > BLOCK_UNIT)]
    op = rows.maker[result]
    scratch = scatter_max(rows.maker[buffers], buffers, count)[op]
    use = scatter_min(trace.uses.op, np.arange(len(trace.uses)), count)[op]
    shape, columns = pick(trace.uses.shape, use), element_counts(strings, rows.shape[result])
    last_axis = strings.map(shape, lambda text: max(parse_shape(text)[-1:], default=0), 0)
    length = element_counts(strings, shape) // last_axis.clip(1)

    def sizes(lengths: Ints) -> Ints:
        return partial_sum_bytes(table, rows.device[result], lengths, columns)

    slack = pick(rows.bytes, scratch, 0) - sizes(length)
    matches_rule = (columns == last_axis) & (slack >= 0) & (slack <= BLOCK_SLACK)
    matches_rule &= pick(step.facts.batch.power, pick(trace.uses.allocation, use), 0) == 1
    size = sizes(np.ceil(length * scale).astype(np.int64))

    requested, is_resized = step.tensors.bytes.copy(), matches_rule & (scratch >= 0)
    requested[scratch[is_resized]] = size[is_resized]
    step = replace(step, tensors=step.tensors.replace(bytes=requested))
    is_new = matches_rule & (scratch < 0) & (size > 0)
    results = step.tensors.take(result[is_new])
    new = results.replace(
        bytes=size[is_new],
        category=strings.code(Category.TEMPORARY),
        shape=NONE,
        name=NONE,
        last_use=step.ops.end[op[is_new]],
    )
    step, ids = step.with_tensors(new, "scratch of a sum over the larger batch")
    return step.with_holds(ids, HeldBy.USE, np.maximum(new.last_use, new.start + 1))
