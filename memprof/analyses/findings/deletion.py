"""Advice on what to `del` and where, in the script's own variable names."""

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.analyses.findings.holders import Holder, without_item_suffix
from memprof.trace import NONE, HoldKind, Holds, Ints, pick
from memprof.trace.names import ANY_ITEM
from memprof.trace.nesting import nearest

_MAX_NAMES = 3


def special_release_advice(holder: Holder) -> str | None:
    """Returns the advice for a holder that `del` cannot release, or None for any other."""
    if holder.is_cache:
        return f"Call `{holder.detail}`."
    if holder.variable.startswith("sys.last_"):
        return "Set `sys.last_exc`, `sys.last_value` and `sys.last_traceback` to None."
    return None


def advice(context: FindingContext, own: Ints, hold: Ints, holder: Holder | None) -> str | None:
    """Returns a sentence on how to free the rows `own`, or None if `del` would not help: the tensor
    is an argument that the caller still holds, or the statement that last uses it is still running
    at the peak."""
    rows, ops = context.rows, context.trace.ops
    last = int(np.maximum(rows.last_user, rows.maker)[own].max())
    used_at = context.strings.text(context.run.places.op_source[last]) if last >= 0 else None
    when = f" after its last use, at {used_at}" if used_at else ""
    if holder is None:
        return f"`del` the variable or the output that holds it{when}."
    frame = _frames_of(context, holder)
    line = pick(context.trace.frames.line, pick(frame, ops.frame))
    used_in = int(line[last]) if last >= 0 else NONE
    between = np.arange(last + 1, ops.start.searchsorted(context.peak.time_ns, "right"))
    next_line_op = between[(line[between] != used_in) & (line[between] != NONE)][:1]
    is_argument = (rows.frame[own] >= 0) & (pick(frame, rows.frame[own]) == NONE)
    is_same_iteration = context.iteration_of(rows.last_use[own].max()) == context.iteration_of(
        context.peak.time_ns
    )
    is_running = is_same_iteration and (line[between] == used_in).all()
    if used_in != NONE and (is_running or (holder.function and is_argument.all())):
        return None
    # A `del` above the line that assigns the name would fail in the loop's first iteration.
    made_in = pick(context.trace.frames.line, pick(frame, rows.frame[own])).max()
    if max(used_in, made_in) == NONE:  # no line is known: the name surely exists only at the peak
        next_line_op = between[line[between] != NONE][-1:]
    if len(next_line_op) and line[next_line_op[0]] > max(used_in, made_in):
        when = f" before line {line[next_line_op[0]]}"
    elif used_in >= max(made_in, 0):  # the next line is the loop's header, or in the caller
        when = f" after line {used_in}"
    since = int(ops.start[next_line_op[0]]) if len(next_line_op) else context.peak.time_ns
    best = int(hold[context.representative(own)])
    statement = _statement(holder, _still_needed(context, best, since))
    others = " and ".join(_other_holders(context, best)[:_MAX_NAMES])
    also = f" Do the same for {others}." if others else ""
    return special_release_advice(holder) or f"{statement}{when}{holder.place}.{also}"


def _frames_of(context: FindingContext, holder: Holder) -> Ints:
    """For each frame, returns the frame in its stack that has the holder's variable."""
    function = (holder.function or "<module>").rpartition(".")[2]
    frames = context.trace.frames
    is_own = context.run.places.is_own & (frames.function == context.strings.find(function))
    return nearest(frames.parent, is_own)


def _statement(holder: Holder, needed: list[str]) -> str:
    target = without_item_suffix(holder.expression)
    if holder.is_attribute:
        return f"Empty `{target}`" if target != holder.expression else f"Set `{target}` to None"
    if needed:
        names = ", ".join(f"`{each}`" for each in needed[:_MAX_NAMES])
        return f"Give {names} a variable of its own, and `del {holder.variable}`"
    if holder.expression == holder.variable + ANY_ITEM:
        return f"`{target}.clear()`"
    return f"`del {holder.variable}`"


def _holds_in_same_search(context: FindingContext, hold: int) -> tuple[Holds, Holds]:
    """Returns what the search behind `hold` found in the same variable, and what it found in the
    user's other variables."""
    holds = context.trace.holds
    seen = holds.take(
        (holds.time == holds.time[hold]) & (holds.grip != HoldKind.GRAPH) & (holds.is_users > 0)
    )
    is_same = (seen.variable == holds.variable[hold]) & (seen.function == holds.function[hold])
    return seen.take(is_same), seen.take(~is_same)


def _still_needed(context: FindingContext, hold: int, since: int) -> list[str]:
    """Returns the expressions, such as `outputs.loss`, that the script reads from the variable of
    `hold` after the time `since`."""
    uses, (inside, outside) = context.trace.uses, _holds_in_same_search(context, hold)
    is_later = (context.trace.ops.start[uses.op] >= since) & (
        context.run.autograd.node[uses.op] < 0
    )
    is_needed = np.isin(inside.allocation, uses.allocation[is_later])
    is_needed &= ~np.isin(inside.allocation, outside.allocation)
    is_needed &= inside.allocation != context.trace.holds.allocation[hold]
    return context.strings.decode(np.unique(inside.expression[is_needed]))


def _other_holders(context: FindingContext, hold: int) -> list[str]:
    _, outside = _holds_in_same_search(context, hold)
    outside = outside.take(outside.allocation == context.trace.holds.allocation[hold])
    return context.strings.decode(outside.name)
