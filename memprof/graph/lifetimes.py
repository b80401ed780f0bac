"""When each allocation came and went, measured against the operators and phases."""

from dataclasses import dataclass

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.phases import BACKWARD, OPTIMIZER, OTHER, Phases
from memprof.trace import BEFORE, NEVER, NONE, Evidence, Ints, Mask, Trace, pick
from memprof.trace.nesting import covered
from memprof.trace.shapes import LARGEST_NUMBER


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """Columns over the allocations."""

    is_preexisting: Mask  # the recorder did not see its making
    is_never_freed: Mask  # nor this one's end
    on_cpu: Mask
    phase: Ints  # in which it was made, or NONE
    span: Ints  # likewise
    outlives_span: Mask
    is_scratch: Mask  # freed inside the operator that made it
    is_given: Mask  # not computed by the model: old, or made outside any pass
    is_persistent: Mask  # given, and old or never freed
    freeing_node: Ints


def find_lifetimes(trace: Trace, autograd: Autograd, phases: Phases) -> Lifetimes:
    allocations, spans = trace.allocations, phases.spans
    is_preexisting = trace.gaps.hides_start(allocations.start)
    phase, span = (np.where(is_preexisting, NONE, column) for column in _made_in(trace, phases))
    in_pass = np.isin(phase, (BACKWARD, OPTIMIZER)) | pick(phases.runs_model, allocations.op, False)
    is_given = ~in_pass & (allocations.call == NONE)
    if trace.has(Evidence.OPERATORS):
        over, is_scratch = (
            spans.end,
            allocations.end <= pick(trace.ops.end, allocations.op, BEFORE),
        )
    else:  # a snapshot shows only requests, so a phase is sure to be over when the next one starts
        over = np.append(spans.start[1:], NEVER - 1)[: len(spans)]
        is_scratch = np.zeros(len(allocations), bool)
    return Lifetimes(
        is_preexisting=is_preexisting,
        is_never_freed=trace.gaps.hides_end(allocations.end),
        on_cpu=allocations.device == trace.strings.find("cpu"),
        phase=phase,
        span=span,
        outlives_span=allocations.end > pick(over, span, NEVER),
        is_scratch=is_scratch,
        is_given=is_given,
        is_persistent=is_given & (is_preexisting | (allocations.end == NEVER)),
        freeing_node=pick(autograd.node, allocations.free_op),
    )


def _made_in(trace: Trace, phases: Phases) -> tuple[Ints, Ints]:
    """The phase and the stretch in which each allocation was made."""
    op, time, spans = trace.allocations.op, trace.allocations.start, phases.spans
    # A number is wrapped in a tensor just ahead of the operator that it is for.
    following = np.searchsorted(trace.ops.start, time)
    is_number = (following < len(trace.ops)) & (trace.allocations.bytes <= LARGEST_NUMBER)
    span = pick(phases.span_of_op, np.where((op < 0) & is_number, following, op))
    inside = np.searchsorted(spans.start, time, "right") - 1
    span = np.where((op < 0) & (pick(spans.end, inside) >= time), inside, span)
    phase = pick(spans.name, span, OTHER if len(trace.ops) else NONE)
    in_update = covered(phases.updates.start, phases.updates.end, time)
    return np.where(in_update & (phase == OTHER), OPTIMIZER, phase), span
