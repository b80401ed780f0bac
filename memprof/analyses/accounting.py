"""Says for each allocation at the peak whether it has to be there, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from memprof.analyses.findings import phrases
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.holders import holder_keys, main_holder
from memprof.analyses.scans import only_scanned
from memprof.inference.workspaces import workspaces
from memprof.trace import NONE, Category, Evidence, Ints, Mask, pick
from memprof.trace.columns import mask_of

_LARGEST_DIVISOR = 3


@dataclass(frozen=True)
class Accounting:
    """The parts of the peak, in bytes. They add up to it."""

    needed: dict[str, int]  # by reason, largest first
    avoidable: int  # named by a finding
    unused: int  # never read again in the recording, with no finding
    untraced: int  # no event describes it, or how it is used
    largest: str | None  # the line or holder with the most, if that is a third of the peak


def account(context: FindingContext, findings: Sequence[Finding]) -> Accounting | None:
    """Returns None for a trace without data flow, which cannot show what is needed."""
    if not context.trace.has(Evidence.TENSORS):
        return None
    left, avoidable = context.rows.bytes * context.at_peak, 0
    for each in (each for each in findings if not each.is_needed):
        # A finding may spare a part of its tensors, such as the slice that is read.
        own = left[each.rows]
        taken = np.diff(np.cumsum(own).clip(max=each.bytes), prepend=0)
        left[each.rows] -= taken
        avoidable += int(taken.sum())
    needed = _inferred_rows(context)
    caches = mask_of(_rows_of([each for each in findings if each.is_needed]), len(left))
    needed["cache"], left = int(left[caches].sum()), left * ~caches
    is_named = mask_of(_rows_of(findings), len(left))
    largest = _largest(context, context.at_peak & ~is_named)
    for reason, is_own in _reasons(context):
        needed[reason] = needed.get(reason, 0) + int(left[is_own].sum())
        left = left * ~is_own
    by_size = sorted(needed.items(), key=lambda each: -each[1])
    unused = int(left[~only_scanned(context.trace, context.rows)].sum())
    untraced = context.highest.bytes - avoidable - unused - sum(needed.values())
    needed = {reason: size for reason, size in by_size if size}
    return Accounting(needed, avoidable, unused, untraced, largest)


def _rows_of(findings: Sequence[Finding]) -> Ints:
    return np.concatenate([np.zeros(0, np.int64), *(each.rows for each in findings)])


def _largest(context: FindingContext, chosen: Mask) -> str | None:
    """Describes the tensors of one line, or of one holder where no line is known, apart from the
    model's state."""
    rows = context.rows
    is_state = context.labelled(Category.PARAMETER, Category.GRADIENT, Category.OPTIMIZER_STATE)
    holder = np.where(rows.source == NONE, holder_keys(context, rows.hold), NONE)
    is_known = chosen & ~is_state & ((rows.source >= 0) | (holder >= 0))
    for own in context.groups(is_known, rows.source, holder, rows.shape):
        if context.size(own) * _LARGEST_DIVISOR < context.peak.bytes:
            break
        held = f", held by {each.subject}" if (each := main_holder(context, own)) else ""
        tensors = phrases.describe_group(context, own, context.representative(own))
        return f"{context.size(own) / context.peak.bytes:.0%} of it is {tensors}{held}"
    return None


_BY_CATEGORY = {
    Category.PARAMETER: "weights",
    Category.BUFFER: "buffers",
    Category.OPTIMIZER_STATE: "optimizer state",
    Category.GRADIENT: "gradients",
    Category.COMMUNICATION: "communication buffers",
}


def _inferred_rows(context: FindingContext) -> dict[str, int]:
    """Returns the state that the table estimates, and no event of the trace describes."""
    rows = context.peak._rows
    rows = rows.take(rows.id >= len(context.rows))
    return {
        reason: int(rows.bytes[rows.category == context.strings.find(category)].sum())
        for category, reason in _BY_CATEGORY.items()
    }


def _reasons(context: FindingContext) -> Iterator[tuple[str, Mask]]:
    """Yields the reasons to be alive at the peak. An allocation gets the first that holds."""
    rows, run, ops, time = context.rows, context.run, context.trace.ops, context.peak.time_ns
    for category, reason in _BY_CATEGORY.items():
        yield reason, context.labelled(category)
    waits = (run.saves.node == NONE) | (pick(ops.end, run.saves.node) >= time)
    yield "saved for backward", mask_of(run.saves.allocation[waits], len(rows))
    is_running = (ops.start <= time) & (ops.end >= time)
    is_in_use = run.usage.made_by(is_running) | run.usage.used_by(is_running)
    yield "in the running operator", is_in_use
    yield "read later", rows.last_use > time
    yield "data", run.lifetimes.is_persistent & context.labelled(Category.INPUT)
    is_workspace = context.labelled(Category.TEMPORARY) & (rows.last_user == NONE)
    yield "workspaces", is_workspace | workspaces(run)
