"""Scales the tensors that grow with the batch."""

from dataclasses import replace

import numpy as np

from memprof.analyses.scans import only_scanned
from memprof.errors import InputError
from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD
from memprof.inference import AllocationTable
from memprof.predict.step import Step
from memprof.semantics import operators
from memprof.trace import Category, Ints, pick
from memprof.trace.columns import mask_of, scatter_add
from memprof.trace.shapes import view_bytes

_MAX_BYTES = 1 << 60
_GUESSED_CAVEAT = (
    "The batch dimension could not be followed into up to {size} of tensors. Assumes that they "
    "scale on a GPU, and on the CPU if their size is a multiple of the batch size."
)
_COLLECTED_CAVEAT = (
    "A loop collects up to {size} from separate batches. Assumes that smaller batches give the "
    "same total, and that larger ones are as many as before."
)
_SCANNED_CAVEAT = (
    "Up to {size} was seen only by a scan of the live tensors, and is not scaled. If it depends on "
    "the batch, the peak changes by more than predicted."
)
CONVOLUTION_CAVEAT = (
    "Convolutions use up to {size} of workspace, which may differ with other sizes."
)


def scale_batch(step: Step, scale: float) -> Step:
    batch, rows = step.facts.batch, step.tensors
    power, size = pick(batch.power, step.copy_of, 0), rows.bytes
    if scale < 1:
        power = power * ~step.from_recorded(step.facts.is_collected)
    if batch.size == 1 < scale:
        size = np.minimum(size, pick(_copied_slices(step.facts.table), step.copy_of, _MAX_BYTES))
    fixed = np.minimum(pick(batch.fixed, step.copy_of, 0), size)
    grown = fixed + np.ceil(np.round((size - fixed) * scale**power, 3))
    scaled = np.where(power > 0, grown, rows.bytes)
    if scaled.sum() > _MAX_BYTES:
        raise InputError(f"batch_scale={scale:g} overflows the byte counts. Use a smaller one.")
    shape = np.where(power > 0, pick(batch.shapes(scale), step.copy_of), rows.shape)
    step = replace(step, tensors=rows.replace(bytes=scaled, shape=shape))
    step = step.with_note(
        f"Batch size {batch.size} is dimension {batch.axis} of {list(batch.shape)}."
    )
    if batch.other_shapes:
        step = step.with_note(
            "A pass that does not train has another batch size, and is not scaled. Its input is "
            f"{list(batch.other_shapes[0])}."
        )
    if step.facts.scales_evaluation:
        step = step.with_note("A pass that does not train has this batch size, and is scaled too.")
    table = step.facts.table
    is_fixed = table.labelled(Category.PARAMETER, Category.BUFFER, Category.OPTIMIZER_STATE)
    is_scanned = only_scanned(table.trace, table.rows) & (batch.power == 0) & ~is_fixed
    step = step.with_caveat(is_scanned, _SCANNED_CAVEAT)
    step = step.with_caveat(step.facts.is_collected, _COLLECTED_CAVEAT)
    step = step.with_caveat(step.facts.is_convolution_scratch, CONVOLUTION_CAVEAT)
    return step.with_caveat(batch.is_guessed & ~step.facts.is_convolution_scratch, _GUESSED_CAVEAT)


def _copied_slices(table: AllocationTable) -> Ints:
    """Returns each row's bytes as they would be per sample in a batch larger than one.

    With a batch of one, `matmul` folds the batch and head axes without a copy, so a slice of a
    fused projection keeps the whole projection alive. A larger batch saves a copy of only the
    slice.
    """
    rows, uses = table.rows, table.trace.uses
    in_backward = table.run_index.phases.of_op[uses.op] == BACKWARD
    in_product = ops_named(table.trace, operators.BATCHED_PRODUCT)[uses.op]
    seen = view_bytes(table.strings, uses.shape, uses.dtype)
    read = scatter_add(uses.allocation, seen * (in_backward & in_product), len(rows))
    other = in_backward & ~in_product & ~ops_named(table.trace, operators.TRANSPOSES)[uses.op]
    is_sliced = (read > 0) & ~mask_of(uses.allocation[other], len(rows)) & (rows.saved > 0)
    return np.where(is_sliced, read, rows.bytes)
