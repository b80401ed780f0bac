"""Kinds of evidence that a tensor is a weight. None is proof by itself."""

from memprof.graph.matching import ops_named
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.semantics import operators
from memprof.trace import Category, Mask
from memprof.trace.columns import mask_of
from memprof.trace.shapes import is_floating


def weight_arguments(run: RunIndex) -> Mask:
    """Finds the weights of a module that is never called, and those of fused or compiled code."""
    is_layer = ~ops_named(run.trace, operators.HAS_SCALING_WEIGHT)[run.trace.uses.op]
    return run.usage.used_in(run.usage.as_argument(operators.WEIGHT_ARGUMENTS) & is_layer)


def right_operands(run: RunIndex) -> Mask:
    """Selects the `w` of `h @ w`, unless the tensor is also a left operand somewhere."""
    trace, uses = run.trace, run.trace.uses
    in_matmul = (ops_named(trace, operators.PRODUCTS) & run.phases.forward_or_other())[uses.op]
    # addmm takes a bias, the data and a weight.
    is_right = (uses.position == 1) != ops_named(trace, operators.ADDMM)[uses.op]
    is_weight = in_matmul & is_right & trace.strings.where(uses.dtype, is_floating)
    return run.usage.used_in(is_weight) & ~run.usage.used_in(in_matmul & ~is_right)


def receives_gradient(run: RunIndex, labels: Labels, candidates: Mask) -> Mask:
    candidates = candidates & labels.missing
    if not candidates.any():
        return candidates
    leaves = run.leaves(labels.of(Category.PARAMETER), candidates)
    return mask_of(leaves.allocation, len(candidates)) & candidates


def data_of_layers(run: RunIndex, labels: Labels) -> Mask:
    """Selects the first operand of each operator that reads a weight. It may receive a gradient
    too."""
    uses, is_layer = run.trace.uses, run.flow.readers_of(labels.of(Category.PARAMETER))
    return run.usage.used_in((uses.position == 0) & is_layer[uses.op])
