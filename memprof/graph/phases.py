"""Divides a run into forward, backward, optimizer and other work."""

from dataclasses import dataclass

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.matching import in_scope, ops_named, scopes_named, under
from memprof.semantics import optimizers
from memprof.semantics.autograd import CPP_ENGINE, HOOK_FILES, PYTHON_ENGINE
from memprof.semantics.distributed import FSDP_BACKWARD
from memprof.semantics.operators import ADDS_IN_PLACE, LAYERS
from memprof.semantics.trace_patterns import MODULE_CODE
from memprof.trace import NEVER, NONE, Evidence, Ints, Mask, Phase, Spans, Trace, pick
from memprof.trace.columns import mask_of, run_starts, scatter_max, scatter_min
from memprof.trace.nesting import nearest, union

PHASES = tuple(Phase)
FORWARD, BACKWARD, OPTIMIZER, OTHER = range(len(PHASES))


@dataclass(frozen=True, eq=False)
class Phases:
    of_op: Ints  # an index into PHASES
    runs_model: Mask  # operators that are certainly part of a forward pass
    span_of_op: Ints  # a row of `spans`
    spans: Spans  # consecutive operators of one phase, whose index is in `name`
    updates: Spans  # the optimizer's steps, including hand-written ones

    def trains(self) -> bool:
        return bool(np.isin(self.spans.name, (BACKWARD, OPTIMIZER)).any())

    def following(self, span: Ints) -> Ints:
        """Returns the phase that follows each span: OTHER after the last, and NONE for NONE."""
        return pick(np.append(self.spans.name[1:], OTHER), span)

    def next_update(self, time: Ints) -> Ints:
        """Returns the start of the first optimizer step at or after each time, or NEVER."""
        return np.append(self.updates.start, NEVER)[np.searchsorted(self.updates.start, time)]

    def forward_or_other(self) -> Mask:
        """Selects the operators outside backward passes and optimizer steps."""
        found: Mask = (self.of_op == FORWARD) | (self.of_op == OTHER)
        return found


def find_phases(trace: Trace, autograd: Autograd) -> Phases:
    ops = trace.ops
    backward = _backward(trace, autograd)
    stepping = in_scope(trace, optimizers.STEP, ops.start)
    stepping |= pick(under(trace, optimizers.STEP_CODE), ops.frame, False)
    runs_model = ~backward & _certainly_forward(trace, autograd, stepping)

    # Between two backward passes or optimizer steps, forward starts at the first operator
    # that certainly belongs to it. A closure, as in LBFGS, puts a forward pass inside a step.
    if not stepping.any():
        stepping = _hand_written_updates(trace, backward, runs_model)
    row = np.arange(len(ops))
    window = trace.gaps.window_at(ops.start)  # no phase continues through a gap
    segment = np.cumsum(run_starts(backward, stepping, window)) - 1
    forward = row >= scatter_min(segment[runs_model], row[runs_model], len(ops), NEVER)[segment]
    if not runs_model.any() and (backward.any() or not len(trace.frames)):
        forward = ~stepping  # nothing distinguishes forward work from the rest
    phase = np.select([backward, forward, stepping], [BACKWARD, FORWARD, OPTIMIZER], OTHER)

    starts = run_starts(phase, window)
    span = np.cumsum(starts) - 1
    end = scatter_max(span, ops.end, int(starts.sum()))
    start, name = ops.start[starts], phase[starts]
    limit = np.append(start[1:], trace.end)[: len(start)]
    callbacks = scopes_named(trace, FSDP_BACKWARD)
    owner = np.searchsorted(start, callbacks.start, "right") - 1
    end = np.maximum(end, scatter_max(owner, callbacks.end, len(end)))
    spans = Spans.of(name=name, start=start, end=np.minimum(end, limit))
    steps = scopes_named(trace, optimizers.STEP)
    if not len(steps):
        steps = spans.take(spans.name == OPTIMIZER)
    first, last = union(steps.start, steps.end)  # one optimizer may wrap another
    return Phases(phase, runs_model, span, spans, Spans.of(start=first, end=last))


def from_engine(trace: Trace) -> Mask:
    """For each frame, whether its stack belongs to a backward pass."""
    found = under(trace, PYTHON_ENGINE) | under(trace, CPP_ENGINE)
    if not trace.has(Evidence.OPERATORS):  # the backward thread's stack starts inside torch
        frames = trace.frames
        in_hook = trace.strings.where(frames.file, HOOK_FILES.match)
        found |= nearest(frames.parent, (frames.parent == NONE) & in_hook) >= 0
    return found


def _backward(trace: Trace, autograd: Autograd) -> Mask:
    ops = trace.ops
    backward = (autograd.node >= 0) | in_scope(trace, FSDP_BACKWARD, ops.start)
    if not trace.has(Evidence.OPERATORS) and (ops.frame >= 0).any():
        backward |= ops.frame == NONE  # on a GPU, backward's thread has no Python stack
    return backward | pick(from_engine(trace), ops.frame, False)


def _certainly_forward(trace: Trace, autograd: Autograd, stepping: Mask) -> Mask:
    ops = trace.ops
    found = autograd.makes_node | (ops.call >= 0) | (ops.hierarchy >= 0)
    if not len(trace.calls):
        in_module = under(trace, MODULE_CODE)
        found |= pick(in_module, ops.frame, False)
        found |= ops_named(trace, LAYERS) & ~stepping
    return found


def _hand_written_updates(trace: Trace, backward: Mask, runs_model: Mask) -> Mask:
    """For a run without an Optimizer: selects the operators from the end of a backward pass up to
    the last write to a weight."""
    ops, uses, allocations = trace.ops, trace.uses, trace.allocations
    row = np.arange(len(ops))
    is_weight = mask_of(uses.allocation[runs_model[uses.op]], len(allocations))
    is_weight &= (allocations.end == NEVER) & (
        allocations.start < ops.start[runs_model].min(initial=NEVER)
    )
    writes = mask_of(uses.op[(uses.writes > 0) & is_weight[uses.allocation]], len(ops))
    writes &= ~backward & ~runs_model & (np.cumsum(backward) > 0)
    span = np.cumsum(run_starts(backward, runs_model)) - 1
    # Refilling a batch in place is a write too, but no addition.
    writes &= ops_named(trace, ADDS_IN_PLACE)
    found: Mask = row <= scatter_max(span[writes], row[writes], len(ops))[span]
    return found
