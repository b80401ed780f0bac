"""Finds the targets that the model's outputs are compared with, by their place in the graph.

A loss may be a module, and then its target looks like that module's own state.
"""

from memprof.graph.matching import ops_named
from memprof.graph.phases import FORWARD
from memprof.graph.run_index import RunIndex
from memprof.semantics import operators
from memprof.trace import Mask
from memprof.trace.columns import mask_of, scatter_max
from memprof.trace.shapes import parse_shape


def is_target(run: RunIndex, weights: Mask, model: Mask) -> Mask:
    """A target is combined with the outputs after the last layer with a weight."""
    trace, flow, usage = run.trace, run.flow, run.usage
    in_forward = run.phases.of_op == FORWARD
    layers = flow.readers_of(weights) & in_forward
    before_a_layer = flow.upstream(layers, in_forward)
    after_layers = model & in_forward & ~before_a_layer
    is_combined = flow.inputs_of(flow.upstream(after_layers, in_forward & ~model))
    is_after_layers = is_combined & ~flow.inputs_of(before_a_layer)

    in_loss = ops_named(trace, operators.HAS_SCALING_WEIGHT)[trace.uses.op]
    is_named = usage.used_in(usage.as_argument(operators.TARGET_ARGUMENTS) & in_loss)
    is_factor = usage.used_in(usage.as_argument(operators.WEIGHT_ARGUMENTS) & in_loss)
    return is_named | (is_after_layers & _compared(run, after_layers, model) & ~is_factor)


def _compared(run: RunIndex, after_layers: Mask, model: Mask) -> Mask:
    """Selects the tensors that are compared with an output or have a row for each of its rows, and
    the tensors that those were sliced from. A module's table is instead broadcast in an addition or
    a multiplication."""
    uses, usage = run.trace.uses, run.usage
    rows = run.strings.map(uses.shape, lambda text: next(iter(parse_shape(text)), 0))
    is_result = usage.made_by(model)[uses.allocation]
    result_rows = scatter_max(uses.op[is_result], rows[is_result], len(model))
    is_compared = ops_named(run.trace, operators.COMPARES)[uses.op]
    has_rows = (rows == result_rows[uses.op]) & (rows > 0)
    matches = after_layers[uses.op] & ~is_result & (is_compared | has_rows)
    compared, counts = usage.used_in(matches), set(rows[matches].tolist()) - {0}

    def has_these_rows(text: str) -> bool:
        first, *rest = parse_shape(text) or (0,)
        is_flattened = bool(rest) and first > 1 and any(count % first == 0 for count in counts)
        return first in counts or is_flattened

    makers = mask_of(run.trace.allocations.op[compared], len(model))
    sources = run.flow.inputs_of(run.flow.upstream(makers, ~model))
    return compared | (sources & run.strings.where(usage.first_shape, has_these_rows))
