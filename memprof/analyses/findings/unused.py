"""Memory that a variable holds and no later pass uses, such as a loaded checkpoint, a model whose
work is done, or the value of a notebook's cell."""

import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from memprof.analyses.findings import deletion, phrases
from memprof.analyses.findings.call_stack import CallStack
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.deletion import Fix
from memprof.analyses.findings.holders import (
    HolderPath,
    holder_keys,
    is_held_as,
    is_held_via,
    is_reached_from,
    is_reached_only_from,
    main_holder,
    without_item_suffix,
)
from memprof.analyses.findings.references import (
    NOTEBOOK_KINDS,
    References,
    also_held_by,
    references_to,
)
from memprof.analyses.findings.stale_objects import is_earlier_model
from memprof.analyses.idle import is_finished, is_unused
from memprof.trace import Category, HeldThrough, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of
from memprof.trace.names import ANY_ITEM
from memprof.trace.referrers import ReferrerKind

_EXPRESSION_PART = re.compile(r"\.?\w+|\[[^]]*\]")
_MIN_ITERATIONS = 2  # without a use, after which a weight or a gradient counts as left behind


def find(stack: CallStack, unexplained: Mask) -> Iterator[Finding]:
    """Memory that earlier passes used may be used again after the recording, so it is reported only
    if the source shows that it is not, or if it is a whole model that training has left behind.
    Memory that no pass used is always reported."""
    context, rows, holds = stack.context, stack.context.rows, stack.context.trace.holds
    held = unexplained & context.at_peak & (pick(holds.is_users, rows.hold) > 0)
    held &= ~is_held_as(context, rows.hold, HoldKind.CYCLE)
    held &= ~is_held_via(context, rows.hold, HeldThrough.DATASET)
    name, _ = group_ids(pick(holds.variable, rows.hold), pick(holds.function, rows.hold))
    unused = is_unused(context.table, rows)
    unused |= is_reached_from(context, rows.hold, *NOTEBOOK_KINDS) & context.is_untouched
    finished = unused | is_finished(context.table, rows, stack.time)
    if stack.is_in_notebook:  # the next cell may well use what this one has
        finished &= unused | ~context.run.lifetimes.is_preexisting
    is_needed = np.isin(name, name[(rows.hold >= 0) & context.at_peak & ~finished])
    is_done = finished & ~is_needed
    groups = [
        (own, references_to(stack, own, rows.hold)) for own in context.groups(held & is_done, name)
    ]
    # The fix for a model drops its optimizer too, and so also frees the optimizer's state.
    for group, references in sorted(groups, key=lambda each: -len(each[1].paths)):
        if not held[group].all():
            continue
        is_freed_too = held & is_done & is_reached_only_from(context, rows.hold, references.paths)
        own = np.union1d(group, np.flatnonzero(is_freed_too))
        if (fix := deletion.fix_for(stack, own, own, references)).is_safe:
            held[own] = False
            holder = _common_holder(context, group)
            yield _finding(stack, own, holder, references, fix, bool(unused[own].all()))
    for find_groups in (_never_used, _idle_models):
        for own in find_groups(context, held, unused, name):
            held[own] = False
            references, holder = references_to(stack, own, rows.hold), _common_holder(context, own)
            fix = deletion.fix_for(stack, own, own, references)
            yield _finding(stack, own, holder, references, fix, bool(unused[own].all()))
    for own in context.groups(held & _is_abandoned_gradient(context, stack.time), name):
        yield from _gradient_finding(context, own)


def _never_used(context: FindingContext, held: Mask, unused: Mask, name: Ints) -> Iterator[Ints]:
    """Skips a container that is partly in use, which is probably a dataset, and the unused layers
    of a model that is in use."""
    rows, pairs = context.rows, context.table.pairs
    key = holder_keys(context, rows.hold)
    in_use = (rows.hold >= 0) & context.run.lifetimes.is_never_freed & ~unused
    is_partly_used = np.isin(name, name[in_use])
    is_state = context.labelled(Category.PARAMETER, Category.BUFFER, Category.GRADIENT)
    is_update = context.labelled(Category.OPTIMIZER_STATE, Category.GRADIENT)
    chosen = held & unused & ~np.isin(key, key[in_use]) & ~(is_state & is_partly_used)
    is_of_unused_weight = mask_of(pairs.other[chosen[pairs.parameter]], len(rows))
    chosen &= ~(is_update & context.trains & ~is_of_unused_weight)
    return context.groups(chosen, name, np.where(is_partly_used, key, 0))


def _idle_models(context: FindingContext, held: Mask, unused: Mask, name: Ints) -> Iterator[Ints]:
    """Yields the large models, such as `pipeline.text_encoder`, of which the last steps of training
    use no weight."""
    rows = context.rows
    model = pick(context.trace.holds.model, rows.hold)
    is_idle = unused | (_iterations_since_use(context) > _MIN_ITERATIONS)
    is_idle &= context.last_needed_at < context.peak.time_ns
    is_state = context.labelled(Category.PARAMETER, Category.BUFFER, Category.GRADIENT)
    is_state &= (model >= 0) & context.at_peak
    chosen = held & is_state & context.trains & ~np.isin(model, model[is_state & ~is_idle])
    for own in context.groups(chosen, name, model):
        if context.is_large(context.size(own)):
            yield own


def _iterations_since_use(context: FindingContext) -> Ints:
    """Counts for each row the iterations that end after its last use."""
    found: Ints = len(context.iteration_ends) - context.iteration_of(context.last_needed_at)
    return found


def _finding(
    stack: CallStack,
    own: Ints,
    holder: HolderPath,
    references: References,
    fix: Fix,
    is_never_used: bool,
) -> Finding:
    context, size = stack.context, stack.context.size(own)
    shown = context.representative(own)
    unneeded = (
        "unused by any recorded pass" if is_never_used else "unused by any later recorded pass"
    )
    message = (
        f"{holder.subject} holds {phrases.describe_group(context, own, shown)}, {unneeded}."
        f"{also_held_by(references, holder)}"
    )
    if stack.is_in_notebook and is_earlier_model(context, own):
        message = f"An earlier model is still alive. {message}"
    is_state = holder.expression == f"{holder.variable}.state"
    if stack.is_in_notebook and is_state and references.of_kind(ReferrerKind.OPTIMIZER):
        clear = f"`{holder.expression}.clear()`"  # the training cell needs the name to run again
        fix = Fix(f"Only more training needs it. If there is none, run {clear}.", fix.release)
    # Without its referrers, a weight has one known path, and another model may wrap this one.
    is_complete = context.trace.holds.referrers[context.rows.hold[shown]] >= 0
    release = fix.release if is_complete or not context.is_weight[own].any() else None
    source = phrases.source(context, shown)
    return Finding(
        own, size, source, holder.name, message, fix.text, release=release, edits=fix.edits
    )


def _common_holder(context: FindingContext, own: Ints) -> HolderPath:
    """Returns the main holder, shortened to the expression that all of `own` start with."""
    holder, holds = main_holder(context, own), context.trace.holds
    assert holder
    expressions = context.strings.decode(np.unique(holds.expression[context.rows.hold[own]]))
    common_parts = takewhile(
        lambda parts: len(set(parts)) == 1,
        zip(*map(_EXPRESSION_PART.findall, expressions), strict=False),
    )
    shared = without_item_suffix("".join(parts[0] for parts in common_parts))
    if not holder.name.startswith(holder.expression):
        return holder
    return holder._replace(name=shared + holder.place, expression=shared)


def _is_abandoned_gradient(context: FindingContext, time: int) -> Mask:
    """Marks the gradients of a model that is still in use, but no longer trains."""
    is_old = _iterations_since_use(context) > _MIN_ITERATIONS
    is_old |= context.is_untouched & (not context.trains)
    is_kept = context.labelled(Category.GRADIENT) & context.run.lifetimes.is_never_freed
    is_grad = context.strings.where(context.rows.holder, lambda name: ".grad" in name)
    found: Mask = is_kept & is_grad & is_old & (context.last_needed_at < time)
    return found


def _gradient_finding(context: FindingContext, own: Ints) -> Iterator[Finding]:
    shown, holder = context.representative(own), _common_holder(context, own)
    call, owner = "zero_grad(set_to_none=True)", holder.model or holder.variable
    is_callable = holder.model and ANY_ITEM not in holder.model
    how = f"call `{owner}.{call}`" if is_callable else f"call `{call}` on the model in `{owner}`"
    message = (
        f"`{owner}`{holder.place} still has its gradients, "
        f"{phrases.describe_group(context, own, shown)}, and no later recorded step uses them."
    )
    fix = f"Unless an optimizer is still to apply them, {how} when its training ends."
    release = Release(own, context.last_needed_at[own] + 1)
    source = phrases.source(context, shown)
    yield Finding(own, context.size(own), source, holder.name, message, fix, release=release)
