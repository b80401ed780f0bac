"""Finds the steps: as `memprof run` counted them, from `ProfilerStep` marks, or from the
optimizer."""

from dataclasses import dataclass

import numpy as np

from memprof.graph.matching import scopes_named
from memprof.graph.phases import Phases
from memprof.semantics.trace_patterns import PROFILER_STEP
from memprof.trace import NEVER, Ints, Spans, Trace
from memprof.trace.columns import scatter_min


@dataclass(frozen=True, eq=False)
class Steps:
    spans: Spans  # they cover the recording without overlap, and `name` holds the step's number
    ends: Ints  # the same point of each finished step, at which memory can be compared

    def at(self, time: Ints) -> Ints:
        found: Ints = self.spans.name[
            (np.searchsorted(self.spans.start, time, "right") - 1).clip(0)
        ]
        return found


def find_steps(trace: Trace, phases: Phases) -> Steps:
    if len(trace.steps):
        spans = _consecutive_spans(trace, np.arange(len(trace.steps)), trace.steps.start[1:])
        return Steps(spans, trace.iterations.time[trace.iterations.loop == 0])
    marks = scopes_named(trace, PROFILER_STEP)
    marks = marks.take(np.argsort(marks.end, kind="stable"))
    ends = _last_updates(trace, phases)
    # record() always opens a first mark. If the loop never calls step(), it covers every step.
    if len(marks) == 1 and trace.strings.texts[marks.name[0]].endswith("#0") and len(ends) > 2:
        marks = Spans.of()
    # Only their ends are used: torch 2.5 moves the start of a mark to the next prof.step().
    if len(marks) > 1 and not (trace.ops.start >= marks.end[-2]).any():
        marks = marks.take(np.arange(len(marks) - 1))  # opened by the loop's last prof.step()
    if len(marks):
        number = trace.strings.map(marks.name, lambda name: int(name.partition("#")[2]))
        return Steps(_consecutive_spans(trace, number, marks.end[:-1] + 1), marks.end)
    has_unfinished_step = len(ends) == 0 or (trace.ops.start[phases.runs_model] > ends[-1]).any()
    later_starts = (ends if has_unfinished_step else ends[:-1]) + 1
    return Steps(_consecutive_spans(trace, np.arange(len(later_starts) + 1), later_starts), ends)


def _consecutive_spans(trace: Trace, number: Ints, later_starts: Ints) -> Spans:
    start, end = np.append(trace.start, later_starts), np.append(later_starts, trace.end)
    return Spans.of(name=number, start=start, end=end)


def _last_updates(trace: Trace, phases: Phases) -> Ints:
    """Returns the end of each step. With several optimizers, a step ends with the last optimizer
    that runs before any runs again."""
    updates, uses, allocations = phases.updates, trace.uses, trace.allocations
    if not len(updates):
        return updates.end
    time = trace.ops.start[uses.op]
    update = np.searchsorted(updates.start, time, "right") - 1
    is_persistent = (allocations.start < updates.start[0]) & (allocations.end == NEVER)
    own = (uses.writes > 0) & is_persistent[uses.allocation] & (time <= updates.end[update])
    # An optimizer is identified by the first weight that it updates.
    optimizer = scatter_min(update[own], uses.allocation[own], len(updates))
    _, firsts = np.unique(optimizer, return_index=True)
    first_repeat = np.setdiff1d(np.arange(len(updates) + 1), firsts)[0]
    ends: Ints = updates.end[optimizer == optimizer[first_repeat - 1]]
    return ends
