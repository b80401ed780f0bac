"""Memory past its last use that a library keeps during a call from the user's line."""

import re
from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import deletion, phrases
from memprof.analyses.findings.call_stack import CallStack
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import HolderPath, main_holder
from memprof.analyses.findings.script_edits import Action, ScriptEdit
from memprof.semantics.optional_outputs import OPTIONAL_OUTPUTS, OptionalOutput
from memprof.trace import NONE, Ints, Mask, pick
from memprof.trace.columns import mask_of
from memprof.trace.nesting import nearest

# Every forward pass has a few locals that it no longer needs. They are reported only if one line's
# results pile up, or if they are a large part of the peak.
_MIN_COLLECTED, _MIN_SHARE_COLLECTED, _MIN_SHARE = 3, 0.05, 0.25


def find(stack: CallStack, idle: Mask, hold: Ints) -> Iterator[Finding]:
    """Looks at what a library made in a call that is still running at the peak, and that none of
    the user's variables has held yet."""
    context, rows, holds = stack.context, stack.context.rows, stack.context.trace.holds
    places = context.run.places
    calling = pick(nearest(context.trace.frames.parent, places.is_own), rows.frame)
    is_in_call = np.isin(calling, stack.frames) & (rows.source != rows.caller)
    is_returned = mask_of(
        holds.allocation[(holds.is_users > 0) & (holds.time <= stack.time)], len(rows)
    )
    chosen = np.flatnonzero(idle & is_in_call & ~is_returned)
    chosen = chosen[deletion.end_of_last_use(context, chosen) <= stack.time]
    for own in context.groups(mask_of(chosen, len(rows)), calling, rows.source, rows.op):
        is_collected = len(own) >= _MIN_COLLECTED
        share = _MIN_SHARE_COLLECTED if is_collected else _MIN_SHARE
        if context.size(own) >= share * context.peak.bytes:
            yield _finding(stack, own, main_holder(context, own, hold), is_collected)


def _finding(stack: CallStack, own: Ints, holder: HolderPath | None, is_collected: bool) -> Finding:
    context, rows = stack.context, stack.context.rows
    shown = context.representative(own)
    line = context.strings.text(rows.caller[shown])
    count = f"{len(own):,} tensors like " if len(own) > 1 else ""
    message = (
        f"The call at {line} {'collects' if is_collected else 'keeps'} {count}"
        f"{phrases.tensor(context, shown)} from {phrases.source(context, shown)}"
        f"{f' in {holder.subject}' if holder else ''}, never used again."
    )
    known = known_remedy(context, shown, holder)
    general = (
        f"Ask the call at {line} only for the outputs that you read, or call the part of the model "
        "that computes them. If it has no such option, give it less input at a time."
    )
    fix = f"Pass {known}." if known else general
    is_alike = np.isin(stack.site, stack.site[own]) & (rows.freeing_node < 0)
    alike = np.flatnonzero(is_alike)
    release = Release(alike, deletion.end_of_last_use(context, alike))
    edits = tuple(
        ScriptEdit(Action.DROP_OUTPUT, int(rows.frame[shown]), NONE, f"{e.keyword}=False", e.field)
        for e in _known_outputs(context, shown, holder)
    )
    name = holder and holder.name
    return Finding(own, context.size(own), line, name, message, fix, release=release, edits=edits)


def known_remedy(context: FindingContext, row: int, holder: HolderPath | None) -> str:
    """Returns what to pass instead, if `row` is an output that a known keyword asks for."""
    line, known = (
        context.strings.text(context.rows.caller[row]),
        _known_outputs(context, row, holder),
    )
    return ", or ".join(f"`{e.keyword}=False` at {line}, and {e.alternative}" for e in known)


def _known_outputs(
    context: FindingContext, row: int, holder: HolderPath | None
) -> list[OptionalOutput]:
    rows = context.rows
    if rows.source[row] == rows.caller[row] or rows.caller[row] < 0:
        return []
    callers = CallStack(context, int(rows.start[row])).functions
    keywords, path = callers[0].keywords if callers else [], holder.expression if holder else ""
    is_named = [each for each in OPTIONAL_OUTPUTS if re.search(rf"[.']{each.field}\b", path)]
    is_passed = [each for each in OPTIONAL_OUTPUTS if each.keyword in keywords]
    is_users = holder is not None and holder.is_users
    return is_named or ([] if is_users else is_passed)
