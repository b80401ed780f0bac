"""Cutting a run into forward, backward, optimizer and other work."""

import re
from dataclasses import dataclass

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.places import in_scope, scopes_named, under
from memprof.trace import NEVER, NONE, Evidence, Ints, Mask, Phase, Spans, Trace, pick
from memprof.trace.columns import greatest, least, marked, run_starts
from memprof.trace.nesting import covered, nearest, union
from memprof.trace.shapes import LARGEST_NUMBER

PHASES = tuple(Phase)
FORWARD, BACKWARD, OPTIMIZER, OTHER = range(len(PHASES))
OPTIMIZER_STEP = r"Optimizer\.step#"
# FSDP finishes its backward work in callbacks, after the last node.
_BACKWARD_SCOPE = r"(FSDP::|FullyShardedDataParallel\.).*backward"
_ADDS_IN_PLACE = re.compile(r"aten::(_foreach_)?(add\w*|sub|lerp)_$")
_LAYER = re.compile(r"aten::(conv\w+|linear|addmm|embedding\w*|(layer|batch|group|rms)_norm)$")


@dataclass(frozen=True, eq=False)
class Phases:
    of_op: Ints  # an index into PHASES
    runs_model: Mask  # operators that are surely part of a forward pass
    run_of_op: Ints  # a row of `runs`
    runs: Spans  # stretches of one phase, whose index is in `name`
    updates: Spans  # the optimizer's steps, hand-written ones too


def divide(trace: Trace, autograd: Autograd) -> Phases:
    ops = trace.ops
    backward = _backward(trace, autograd)
    stepping = in_scope(trace, OPTIMIZER_STEP, ops.start)
    stepping |= pick(under(trace, r"torch/optim/optimizer\.py$", "wrapper$"), ops.frame, False)
    runs_model = ~backward & _anchors(trace, autograd, stepping)

    # Between two backward passes or optimizer steps, forward starts at its first sure sign.
    # A closure, as in LBFGS, puts a forward pass inside the optimizer's step.
    if not stepping.any():
        stepping = _hand_written_updates(trace, backward, runs_model)
    row = np.arange(len(ops))
    part = trace.gaps.part_at(ops.start)  # no phase goes on through a gap
    segment = np.cumsum(run_starts(backward, stepping, part)) - 1
    forward = row >= least(segment[runs_model], row[runs_model], len(ops), NEVER)[segment]
    if not runs_model.any() and (backward.any() or not len(trace.frames)):
        forward = ~stepping  # nothing tells forward work from the rest
    phase = np.select([backward, forward, stepping], [BACKWARD, FORWARD, OPTIMIZER], OTHER)

    starts = run_starts(phase, part)
    run = np.cumsum(starts) - 1
    end = greatest(run, ops.end, int(starts.sum()))
    start, name = ops.start[starts], phase[starts]
    limit = np.append(start[1:], trace.end)[: len(start)]
    callbacks = scopes_named(trace, _BACKWARD_SCOPE)
    owner = np.searchsorted(start, callbacks.start, "right") - 1
    end = np.maximum(end, greatest(owner, callbacks.end, len(end)))
    runs = Spans.of(name=name, start=start, end=np.minimum(end, limit))
    steps = scopes_named(trace, OPTIMIZER_STEP)
    if not len(steps):
        steps = runs.take(runs.name == OPTIMIZER)
    first, last = union(steps.start, steps.end)  # one optimizer may wrap another
    return Phases(phase, runs_model, run, runs, Spans.of(start=first, end=last))


def phases_of_blocks(trace: Trace, phases: Phases) -> tuple[Ints, Ints]:
    """The phase and the run in which each allocation was made."""
    op, time = trace.allocations.op, trace.allocations.start
    # A number is wrapped in a tensor just ahead of the operator that it is for.
    following = np.searchsorted(trace.ops.start, time)
    is_number = (following < len(trace.ops)) & (trace.allocations.bytes <= LARGEST_NUMBER)
    run = pick(phases.run_of_op, np.where((op < 0) & is_number, following, op))
    inside = np.searchsorted(phases.runs.start, time, "right") - 1
    run = np.where((op < 0) & (pick(phases.runs.end, inside) >= time), inside, run)
    phase = pick(phases.runs.name, run, OTHER if len(trace.ops) else NONE)
    in_update = covered(phases.updates.start, phases.updates.end, time)
    return np.where(in_update & (phase == OTHER), OPTIMIZER, phase), run


def _backward(trace: Trace, autograd: Autograd) -> Mask:
    ops, frames = trace.ops, trace.frames
    in_engine = under(trace, r"torch/autograd/__init__\.py$", "(backward|grad)$")
    in_engine |= under(trace, "", "torch::autograd::Engine::")
    backward = (autograd.node >= 0) | in_scope(trace, _BACKWARD_SCOPE, ops.start)
    if Evidence.OPERATORS not in trace.evidence and (ops.frame >= 0).any():
        # On a GPU, backward has its own thread: no Python stack, or one that starts inside torch.
        is_root = frames.parent == NONE
        in_hook = trace.strings.where(
            frames.file, re.compile(r"torch/(autograd|utils/check)").match
        )
        in_engine |= nearest(frames.parent, is_root & in_hook) >= 0
        backward |= ops.frame == NONE
    return backward | pick(in_engine, ops.frame, False)


def _anchors(trace: Trace, autograd: Autograd, stepping: Mask) -> Mask:
    ops = trace.ops
    anchors = autograd.makes_node | (ops.call >= 0) | (ops.hierarchy >= 0)
    if not len(trace.calls):
        in_module = under(trace, r"torch/nn/modules/module\.py$", "_call_impl$")
        anchors |= pick(in_module, ops.frame, False)
        anchors |= trace.strings.where(ops.name, _LAYER.match) & ~stepping
    return anchors


def _hand_written_updates(trace: Trace, backward: Mask, runs_model: Mask) -> Mask:
    """Without an Optimizer: the work from a backward pass up to the last write to a weight."""
    ops, uses, blocks = trace.ops, trace.uses, trace.allocations
    row = np.arange(len(ops))
    is_weight = marked(uses.allocation[runs_model[uses.op]], len(blocks))
    is_weight &= (blocks.end == NEVER) & (blocks.start < ops.start[runs_model].min(initial=NEVER))
    writes = marked(uses.op[(uses.writes > 0) & is_weight[uses.allocation]], len(ops))
    writes &= ~backward & ~runs_model & (np.cumsum(backward) > 0)
    stretch = np.cumsum(run_starts(backward, runs_model)) - 1
    # Refilling a batch in place is a write too, but no addition.
    writes &= trace.strings.where(ops.name, _ADDS_IN_PLACE.match)
    found: Mask = row <= greatest(stretch[writes], row[writes], len(ops))[stretch]
    return found
