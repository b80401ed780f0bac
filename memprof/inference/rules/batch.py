"""Distinguishes the batch from a module's constant tables, by shape."""

import numpy as np

from memprof.graph.phases import FORWARD
from memprof.graph.run_index import RunIndex
from memprof.semantics.operators import DATA_ARGUMENTS
from memprof.trace import Ints, Mask
from memprof.trace.columns import mask_of, scatter_min
from memprof.trace.shapes import parse_shape


def is_like_batch(run: RunIndex, weights: Mask, model: Mask) -> Mask:
    """Selects the data inputs of layers, and tensors with the same first dimension, such as masks
    and labels."""
    uses, strings, first_shape = run.trace.uses, run.strings, run.usage.first_shape
    feeding = _feeding(run, weights, model)
    fed = uses.allocation[feeding]
    codes = np.unique(np.append(uses.shape[feeding], first_shape[fed]))
    batches = {shape[:2] for shape in map(parse_shape, strings.decode(codes[codes >= 0])) if shape}
    sizes = {shape[0] for shape in batches} - {1}

    def starts_alike(text: str) -> bool:
        shape = parse_shape(text)[:2]
        if shape[:1] == (1,):  # tables are often stored with a leading 1
            return not sizes and (len(shape) == 1 or shape in batches)
        return bool(shape) and (shape[0] in sizes or shape[::-1] in batches)

    is_table = strings.where(
        first_shape, lambda text: bool(sizes) and parse_shape(text)[:1] == (1,)
    )
    return strings.where(first_shape, starts_alike) | (mask_of(fed, len(weights)) & ~is_table)


def _feeding(run: RunIndex, weights: Mask, model: Mask) -> Ints:
    """Returns the uses in which a layer receives data from outside the model."""
    uses, flow, phases = run.trace.uses, run.flow, run.phases
    is_layer = flow.readers_of(weights) & (phases.of_op == FORWARD)
    is_data = (~weights & ~run.usage.made_by(model))[uses.allocation] & (uses.writes == 0)
    rows = np.flatnonzero(is_layer[uses.op] & is_data)
    rows = rows[rows == scatter_min(uses.op[rows], rows, len(is_layer))[uses.op[rows]]]
    # Position ids that the model generates itself say nothing about the batch.
    prepares = phases.forward_or_other() & ~model
    outside = run.lifetimes.is_external & ~weights
    outside |= flow.results_of(flow.dependents(outside & run.usage.used_by(prepares), prepares))
    rows = rows[outside[uses.allocation[rows]]]
    # A table that is added to a weight is not the batch. The batch is passed as a layer's data
    # argument, or to the first layer.
    span = phases.span_of_op[uses.op[rows]]
    runs_first = rows == scatter_min(span, rows, len(phases.spans))[span]
    is_named = run.usage.as_argument(DATA_ARGUMENTS)[rows]
    found: Ints = rows[is_named | runs_first]
    return found
