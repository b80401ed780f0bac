"""Telling what the model's results are compared with, by its place in the graph.

A loss may be a module, and then its target looks like that module's private state.
"""

import numpy as np

from memprof.graph.matching import ops_named
from memprof.graph.phases import FORWARD
from memprof.graph.structure import Structure
from memprof.semantics import operators
from memprof.trace import NONE, Mask, pick
from memprof.trace.columns import marked
from memprof.trace.nesting import nearest
from memprof.trace.shapes import parse_shape


def is_target(run: Structure, weights: Mask, model: Mask) -> Mask:
    """A target meets the results after the last weight, and is not broadcast over them."""
    trace, flow, usage = run.trace, run.flow, run.usage
    in_forward = run.phases.of_op == FORWARD
    layers = flow.readers_of(weights) & in_forward
    before_a_layer = flow.upstream(layers, in_forward)
    after_layers = model & in_forward & ~before_a_layer
    meets_results = flow.inputs_of(flow.upstream(after_layers, in_forward & ~model))
    is_late = meets_results & ~flow.inputs_of(before_a_layer)

    in_loss = ops_named(trace, operators.WEIGHTED)[trace.uses.op]
    is_named = usage.used_in(usage.as_argument(operators.TARGET_ARGUMENTS) & in_loss)
    is_factor = usage.used_in(usage.as_argument(operators.WEIGHT_ARGUMENTS) & in_loss)
    is_compared = usage.used_by(_in_criterion(run, layers)) | _has_their_rows(
        run, after_layers, model
    )
    return is_named | (is_late & is_compared & ~is_factor)


def _in_criterion(run: Structure, layers: Mask) -> Mask:
    """Operators of a module that has no weights, and is called apart from any that has."""
    calls = run.trace.calls
    outermost = pick(nearest(calls.parent, calls.parent == NONE), run.trace.ops.call)
    return pick(~marked(outermost[layers], len(calls)), outermost, False)


def _has_their_rows(run: Structure, after_layers: Mask, model: Mask) -> Mask:
    """Its first dimension is that of a result, or a factor of it where rows were flattened."""
    uses, strings = run.trace.uses, run.strings
    is_result = run.usage.made_by(model)[uses.allocation]
    meets = after_layers & marked(uses.op[~is_result], len(model))
    shapes = strings.decode(np.unique(uses.shape[meets[uses.op] & is_result]))
    counts = {shape[0] for shape in map(parse_shape, shapes) if shape}

    def has_rows(text: str) -> bool:
        rows = next(iter(parse_shape(text)), 0)
        return rows in counts or (rows > 1 and any(count % rows == 0 for count in counts))

    return strings.where(run.usage.first_shape, has_rows)
