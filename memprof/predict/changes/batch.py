"""Another batch size."""

from dataclasses import replace

import numpy as np

from memprof.errors import InputError
from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD
from memprof.inference import AllocationTable
from memprof.predict.step import Step
from memprof.semantics import operators
from memprof.trace import Ints, pick
from memprof.trace.columns import mask_of, scatter_add
from memprof.trace.shapes import view_bytes

_MAX_BYTES = 1 << 60
_GUESSED_CAVEAT = (
    "The batch could not be followed into up to {size} at a time, such as a kernel's scratch, "
    "noise or a loop over the samples. That is scaled where its size is a multiple of the batch."
)
CONVOLUTION_CAVEAT = (
    "Convolutions need up to {size} of scratch. For other sizes or strides they may pick another "
    "kernel, which needs more or less."
)


def scale_batch(step: Step, scale: float) -> Step:
    batch, rows = step.facts.batch, step.tensors
    power, size = pick(batch.power, step.copy_of, 0), rows.bytes
    if batch.size == 1 < scale:
        size = np.minimum(size, pick(_copied_slices(step.facts.table), step.copy_of, _MAX_BYTES))
    scaled = np.where(power > 0, np.ceil(np.round(size * scale**power, 3)), rows.bytes)
    if scaled.sum() > _MAX_BYTES:
        raise InputError(f"batch_scale={scale:g} gives more bytes than can be counted. Try less.")
    shape = np.where(power > 0, pick(batch.shapes(scale), step.copy_of), rows.shape)
    step = replace(step, tensors=rows.replace(bytes=scaled, shape=shape))
    step = step.with_note(f"The batch is {batch.size}: axis {batch.axis} of {list(batch.shape)}.")
    if batch.other_shapes:
        step = step.with_note(
            f"A pass that does not train, on {list(batch.other_shapes[0])}, has another batch "
            "size, and is left as it is."
        )
    step = step.with_caveat(step.facts.is_convolution_scratch, CONVOLUTION_CAVEAT)
    return step.with_caveat(batch.is_guessed & ~step.facts.is_convolution_scratch, _GUESSED_CAVEAT)


def _copied_slices(table: AllocationTable) -> Ints:
    """A batch of one lets `matmul` fold batch and heads without a copy, so a slice of a fused
    projection keeps the whole of it alive. Any larger batch saves a copy of just the slice."""
    rows, uses = table.rows, table.trace.uses
    in_backward = table.run_index.phases.of_op[uses.op] == BACKWARD
    in_product = ops_named(table.trace, operators.BATCHED_PRODUCT)[uses.op]
    seen = view_bytes(table.strings, uses.shape, uses.dtype)
    read = scatter_add(uses.allocation, seen * (in_backward & in_product), len(rows))
    other = in_backward & ~in_product & ~ops_named(table.trace, operators.TRANSPOSES)[uses.op]
    is_sliced = (read > 0) & ~mask_of(uses.allocation[other], len(rows)) & (rows.saved > 0)
    return np.where(is_sliced, read, rows.bytes)
