"""The passes for weights that are moved or copied during the run.

A module lists only the tensors that it has at that moment. The source or the destination of a copy
is the same weight in another place. A cast on one device is not, unless the module keeps the
result: the casts of autocast and of the forward pass are activations.
"""

from functools import partial

import numpy as np

from memprof.graph.bulk import connected_components
from memprof.graph.matching import ops_named
from memprof.graph.phases import OPTIMIZER, OTHER
from memprof.graph.run_index import RunIndex
from memprof.inference.input_shapes import arguments, layer_weights
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.inference.rules.weight_evidence import weight_arguments
from memprof.semantics import operators, trace_patterns
from memprof.trace import NEVER, Category, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of
from memprof.trace.nesting import nearest
from memprof.trace.shapes import BLOCK_UNIT


def _moved_with_module(category: Category, context: RuleContext) -> Mask:
    source, copy = _copies(context.run)
    if not len(copy):
        return context.nothing()
    is_kept = _moved_by_a_module(context.run)[copy]
    return _connected(source[is_kept], copy[is_kept], context.labels.of(category))


def _moved_weights(context: RuleContext) -> Mask:
    run, labels = context.run, context.labels
    device, by_module = run.trace.allocations.device, _moved_by_a_module(run)
    source, copy = _copies(run)
    is_move = by_module[copy] | (device[source] != device[copy])
    weights = labels.of(Category.PARAMETER) | (by_module & labels.missing)
    if not is_move.any():
        return weights
    is_offloaded = mask_of(copy[is_move & run.lifetimes.is_persistent[source]], len(device))
    weights |= is_offloaded & weight_arguments(run)
    return _connected(source[is_move], copy[is_move], weights)


def _moved_or_loaded(context: RuleContext) -> Mask:
    """Everything that a module moves counts as a weight, even if it is soon moved back."""
    run = context.run
    is_loaded = run.usage.made_under(*trace_patterns.MAKING_WEIGHTS)
    is_loaded &= (run.trace.allocations.end == NEVER) & ~run.usage.made_under(
        trace_patterns.MODULE_CODE
    )
    return _moved_by_a_module(run) | is_loaded


def _copies_for_forward(context: RuleContext) -> Mask:
    run = context.run
    precedes_step = run.phases.following(run.lifetimes.span) == OPTIMIZER
    is_for_step: Mask = (run.lifetimes.phase == OTHER) & precedes_step
    return _copies_with_weight_shape(context) & ~is_for_step


def _copies_with_weight_shape(context: RuleContext) -> Mask:
    """Selects what `to` allocates on an accelerator for an input with a weight's shape. The result
    must have the input's size, or the call is a cast."""
    run, ops, made = context.run, context.run.trace.ops, context.run.trace.allocations
    moves = ops_named(run.trace, operators.CASTS) & (ops.dtypes >= 0)
    rows = np.flatnonzero(moves & run.phases.forward_or_other())
    size = np.zeros(len(ops), np.int64)
    if len(rows):
        weights = {tensor for _, tensor in layer_weights(run, np.arange(len(ops)))}
        kind, first = group_ids(ops.shapes[rows], ops.dtypes[rows])
        given = [arguments(run, row).get(0) for row in rows[first].tolist()]
        sizes = [each.bytes if each and each in weights else 0 for each in given]
        size[rows] = np.array(sizes)[kind]
    size = pick(size, made.op, 0)
    is_same_type = (size <= made.bytes) & (made.bytes < np.maximum(2 * size, size + BLOCK_UNIT))
    found: Mask = (size > 0) & is_same_type & ~run.lifetimes.on_cpu & ~run.lifetimes.is_scratch
    return found


def _moved_by_a_module(run: RunIndex) -> Mask:
    """Selects what `Module.to` and similar methods allocate, and copies for offloading or for a
    replica. It excludes a broadcast's own buffers, which are freed before the broadcast ends."""
    ops, made = run.trace.ops, run.trace.allocations
    broadcast = pick(nearest(ops.parent, ops_named(run.trace, operators.BROADCAST)), made.op)
    is_moved = run.usage.made_under(*trace_patterns.MOVING_WEIGHTS)
    found: Mask = is_moved & ~run.lifetimes.is_scratch & (made.end > pick(ops.end, broadcast))
    return found


def _copies(run: RunIndex) -> tuple[Ints, Ints]:
    """Returns the input and the result of each `to` that allocates."""
    source = pick(run.trace.uses.allocation, run.usage.first_input_of_maker())
    is_copy = run.usage.made_by(ops_named(run.trace, operators.CASTS)) & ~run.lifetimes.is_scratch
    copy = np.flatnonzero(is_copy & (source >= 0))
    return source[copy], copy


def _connected(source: Ints, copy: Ints, chosen: Mask) -> Mask:
    """Selects `chosen`, and everything linked to it by a chain of copies in either direction."""
    component = connected_components(source, copy, len(chosen))
    return mask_of(component[chosen], len(chosen))[component]


MOVES = Pass(
    "moves",
    Traces.WITH_IDS,
    (
        Rule(
            Category.BUFFER, "moved with its module", partial(_moved_with_module, Category.BUFFER)
        ),
        Rule(
            Category.GRADIENT,
            "moved with its module",
            partial(_moved_with_module, Category.GRADIENT),
        ),
        Rule(Category.PARAMETER, "a weight that was moved or copied", _moved_weights),
    ),
)

MOVES_WITHOUT_IDS = Pass(
    "moves",
    Traces.WITHOUT_IDS,
    (
        Rule(Category.PARAMETER, "allocated while a module was built or moved", _moved_or_loaded),
        Rule(Category.PARAMETER, "a copy of a tensor with a weight's shape", _copies_for_forward),
        Rule(
            Category.OPTIMIZER_STATE,
            "has a weight's shape, and was copied for an optimizer step",
            _copies_with_weight_shape,
        ),
    ),
)
