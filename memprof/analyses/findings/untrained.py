"""Is a tensor saved for, or computed by, a part of backward that reaches no trained weight?

A backward operator is useful if its result reaches a reader, such as the optimizer's update. A
gradient that is only zeroed or freed reaches none. `no_grad.py` has the graphs on which backward
never runs at all.
"""

from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from memprof.analyses.findings import phrases, stale_optimizer
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.kind import FindingKind
from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD, OPTIMIZER
from memprof.graph.places import stack_of
from memprof.semantics.distributed import COLLECTIVES
from memprof.semantics.operators import READS_VALUE, ZEROES
from memprof.trace import BEFORE, NONE, Category, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, rank_in_group, scatter_min
from memprof.trace.nesting import latest


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    run, rows = context.run, context.rows
    if not len(run.phases.updates) or not len(run.accumulations):
        return
    is_useful = _useful_ops(context)
    is_unread = _is_unread(context, is_useful)
    if not is_unread.any() or stale_optimizer.is_old_weight(context).any():
        return
    unread = run.accumulations.take(is_unread)
    incoming, gradient, node = unread.incoming, unread.gradient, unread.node
    in_backward = (run.autograd.node >= 0) & ~is_useful
    is_wasted = run.flow.gradient_sources(mask_of(node, len(is_useful)), in_backward)
    place = _places(context)
    is_wasted &= ~np.isin(place, place[is_useful & context.computes]) & in_backward
    is_free = unexplained & ~run.usage.used_by(
        is_useful & context.computes & run.autograd.is_inside
    )
    saved = np.flatnonzero(is_free & _saved_only_for(context, is_wasted, is_useful))
    is_made = run.usage.made_by(is_wasted) | mask_of(np.append(incoming, gradient), len(rows))
    made = np.flatnonzero(unexplained & is_made & ~run.usage.used_by(is_useful))
    members = np.union1d(saved, made)
    size = context.size(members[context.at_peak[members]])
    if not context.is_large(size):
        return
    frame = _common_frame(context, np.flatnonzero(is_wasted & context.computes))
    never = np.where(run.lifetimes.is_preexisting[made], BEFORE, rows.start[made])
    yield Finding(
        members,
        size,
        phrases.source_at(context, frame),
        None,
        *_wording(context, gradient, saved, frame),
        release=Release(made, never, is_replaced=True, unsaved=saved),
    )


def _useful_ops(context: FindingContext) -> Mask:
    """Marks every reader outside backward, and the backward operators that lead to one."""
    run, trace = context.run, context.trace
    in_backward = (run.autograd.node >= 0) & (run.phases.of_op != OPTIMIZER)
    is_reader = ~in_backward | ops_named(trace, READS_VALUE) | ops_named(trace, COLLECTIVES)
    return run.flow.gradient_sources(is_reader & ~ops_named(trace, ZEROES), in_backward)


def _is_unread(context: FindingContext, is_useful: Mask) -> Mask:
    """Marks the accumulations whose gradient nothing reads, in any pass of the same line.

    Only a pass that an update has followed counts. A gradient that is still alive at the end may
    wait for an optimizer that steps rarely, so it counts only if its weight has no optimizer state.
    """
    run, ops, pairs = context.run, context.trace.ops, context.table.pairs
    gradient, node = run.accumulations.gradient, run.accumulations.node
    uses = context.trace.uses
    uses = uses.take((is_useful | ops_named(context.trace, ZEROES))[uses.op])
    following = pick(uses.op, latest(uses.allocation, -uses.op, gradient, -node))
    is_read = pick(is_useful, following, False)
    updates, window = run.phases.updates.start, context.trace.gaps.window_at
    update = np.append(updates, BEFORE)[updates.searchsorted(ops.start[node])]
    is_over = (update > BEFORE) & (window(update) == window(ops.start[node]))
    category = context.table.recorded.category[pairs.other]
    is_state = category == context.strings.find(Category.OPTIMIZER_STATE)
    has_state = np.isin(gradient, pairs.other[np.isin(pairs.parameter, pairs.parameter[is_state])])
    may_wait = has_state & (following == NONE) & run.lifetimes.is_never_freed[gradient]
    if (is_read | may_wait).all():  # as in most runs
        return np.zeros(len(node), bool)
    place = _places(context)[node]
    is_needed, is_known = np.isin(place, place[is_read | may_wait]), np.isin(place, place[is_over])
    found: Mask = is_known & ~is_needed & (run.autograd.forward[node] >= 0)
    return found


def _places(context: FindingContext) -> Ints:
    """Returns a key that is equal for the operators that do the same work in each backward pass."""
    run, names = context.run, context.trace.ops.name
    rank = rank_in_group(group_ids(run.autograd.node, names)[0])
    node_name = pick(names, run.autograd.node)
    place, _ = group_ids(
        pick(context.first_frame, run.places.op_frame), run.places.op_module, node_name, names, rank
    )
    return place


def _saved_only_for(context: FindingContext, is_wasted: Mask, is_useful: Mask) -> Mask:
    """A node that computes both a useful and a wasted gradient frees only what the wasted
    operators read."""
    run, count = context.run, len(context.rows)
    saves = run.saves.take(run.lifetimes.phase[run.saves.allocation] != BACKWARD)
    has_wasted_read = run.usage.used_by(is_wasted & context.computes)[saves.allocation]
    is_dropped = pick(is_wasted & ~is_useful, saves.node, False) | has_wasted_read
    is_dropped &= saves.node != NONE
    is_kept = mask_of(saves.allocation[~is_dropped], count) | run.lifetimes.is_preexisting
    return mask_of(saves.allocation, count) & ~is_kept & ~context.is_weight


def _common_frame(context: FindingContext, ops: Ints) -> int:
    """Returns the innermost frame of the user's code that leads to most of these operators."""
    trace, places = context.trace, context.run.places
    frames, counts = np.unique(places.op_frame[ops], return_counts=True)
    below = np.zeros(len(trace.frames), np.int64)
    for frame, count in zip(frames.tolist(), counts.tolist(), strict=True):
        below[stack_of(trace, frame)] += count
    stack = stack_of(trace, int(frames[counts.argmax()])) if len(frames) else []
    shared = [each for each in stack if 10 * below[each] >= 9 * len(ops) and places.is_own[each]]
    own = [each for each in stack if places.is_own[each]]
    return (shared or own or stack or [NONE])[-1]


def _wording(context: FindingContext, gradients: Ints, saved: Ints, frame: int) -> tuple[str, str]:
    recorded, pairs = context.table.recorded, context.table.pairs
    place = f" at {line}" if (line := phrases.line(context, frame)) else ""
    weights = np.unique(pairs.parameter[np.isin(pairs.other, gradients)])
    if not len(weights):
        name = _common_name(context, context.rows.module[saved]) or "those layers"
        return (
            f"Backward runs through {name}{place}, where nothing trains, only because an input "
            "requires grad. Nothing reads that input's gradient.",
            "Do not make that input require grad: look for `requires_grad`, a forward hook or "
            f"`enable_input_require_grads()`. Or run {name} under `torch.no_grad()`.",
        )
    names = context.strings.decode(recorded.name[weights])
    name = _common_name(context, recorded.name[weights]) or (
        f"`{names[0]}` and {len(names) - 1:,} more" if names[0] else "some weights"
    )
    message = f"Backward computes gradients for {name}{place}, but no update reads them."
    uses = context.trace.uses
    writers = scatter_min(uses.allocation[uses.writes > 0], uses.op[uses.writes > 0], len(recorded))
    if (pick(context.run.phases.of_op, writers[weights]) == OPTIMIZER).any():
        return message, (
            "Other passes train these weights. In this one, `detach()` their output, or set "
            "`requires_grad_(False)` on them until it ends if gradients must flow through them."
        )
    return message, (
        "If these weights are not meant to train, call `requires_grad_(False)` on them. If they "
        "are, give them to the optimizer."
    )


def _common_name(context: FindingContext, names: Ints) -> str | None:
    """Returns the module that contains nine tenths of these dotted names, in backticks."""
    paths = sorted((each or "").split(".") for each in context.strings.decode(names))
    margin = len(paths) // 20
    parts = zip(paths[margin], paths[-1 - margin], strict=False) if paths else ()
    common = ".".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], parts))
    return f"`{common}`" if common else None


KIND = FindingKind("untrained", find, title="keep backward out of what does not train")
