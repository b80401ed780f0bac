"""The lifetime of each allocation, relative to the operators and phases."""

from dataclasses import dataclass

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.phases import BACKWARD, OPTIMIZER, OTHER, Phases
from memprof.trace import BEFORE, NEVER, NONE, Evidence, Ints, Mask, Trace, pick
from memprof.trace.nesting import covered
from memprof.trace.shapes import MAX_ITEM_SIZE


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """Columns over the allocations."""

    is_preexisting: Mask  # allocated before the recording, or in a gap
    is_never_freed: Mask  # alive after the recording, or freed in a gap
    on_cpu: Mask
    phase: Ints  # the phase that allocated it, or NONE
    span: Ints  # the phase span that allocated it, or NONE
    outlives_span: Mask
    is_scratch: Mask  # freed inside the operator that allocated it
    is_external: Mask  # not computed by the model: preexisting, or allocated outside any pass
    is_persistent: Mask  # `is_external`, and preexisting or never freed
    freeing_node: Ints  # the backward node that freed it, or NONE


def find_lifetimes(trace: Trace, autograd: Autograd, phases: Phases) -> Lifetimes:
    allocations, spans = trace.allocations, phases.spans
    is_preexisting = trace.gaps.hides_start(allocations.start)
    phase, span = (np.where(is_preexisting, NONE, column) for column in _made_in(trace, phases))
    in_pass = np.isin(phase, (BACKWARD, OPTIMIZER)) | pick(phases.runs_model, allocations.op, False)
    is_external = ~in_pass & (allocations.call == NONE)
    if trace.has(Evidence.OPERATORS):
        span_end = spans.end
        is_scratch = allocations.end <= pick(trace.ops.end, allocations.op, BEFORE)
    else:  # a snapshot has only allocations, so a phase is known to be over when the next starts
        span_end = np.append(spans.start[1:], NEVER - 1)[: len(spans)]
        is_scratch = np.zeros(len(allocations), bool)
    return Lifetimes(
        is_preexisting=is_preexisting,
        is_never_freed=trace.gaps.hides_end(allocations.end),
        on_cpu=allocations.device == trace.strings.find("cpu"),
        phase=phase,
        span=span,
        outlives_span=allocations.end > pick(span_end, span, NEVER),
        is_scratch=is_scratch,
        is_external=is_external,
        is_persistent=is_external & (is_preexisting | (allocations.end == NEVER)),
        freeing_node=pick(autograd.node, allocations.free_op),
    )


def _made_in(trace: Trace, phases: Phases) -> tuple[Ints, Ints]:
    """Returns the phase and the phase span in which each allocation was made."""
    op, time, spans = trace.allocations.op, trace.allocations.start, phases.spans
    # A Python number is wrapped in a tensor just before the operator that takes it.
    following = np.searchsorted(trace.ops.start, time)
    is_number = (following < len(trace.ops)) & (trace.allocations.bytes <= MAX_ITEM_SIZE)
    span = pick(phases.span_of_op, np.where((op < 0) & is_number, following, op))
    inside = np.searchsorted(spans.start, time, "right") - 1
    span = np.where((op < 0) & (pick(spans.end, inside) >= time), inside, span)
    phase = pick(spans.name, span, OTHER if len(trace.ops) else NONE)
    in_update = covered(phases.updates.start, phases.updates.end, time)
    return np.where(in_update & (phase == OTHER), OPTIMIZER, phase), span
