"""Where in the user's program something happened: its line, module and scope."""

import numpy as np

from memprof.graph.autograd import Autograd
from memprof.graph.matching import ops_named
from memprof.semantics.frames import is_users, seems_installed
from memprof.semantics.operators import COMPILED
from memprof.semantics.trace_patterns import PROFILER_STEP, class_of_label
from memprof.trace import NONE, Evidence, Ints, Mask, Strings, Trace, pick
from memprof.trace.columns import group_ids, mask_of, rank_in_group, scatter_min
from memprof.trace.names import MODEL_ROLE
from memprof.trace.nesting import covered, innermost, levels, nearest


def scope_at(trace: Trace, time: Ints, thread: Ints) -> Ints:
    """Returns the name of the innermost scope at each time. Backward threads on a GPU inherit the
    scope of the main thread."""
    scopes = trace.scopes.take(~trace.strings.where(trace.scopes.name, PROFILER_STEP.match))
    found = innermost(scopes.start, scopes.end, scopes.thread, time, thread)
    if len(trace.ops):
        main = np.full(len(time), trace.ops.thread[0])
        outer = innermost(scopes.start, scopes.end, scopes.thread, time, main)
        found = np.where(found >= 0, found, outer)
    return pick(scopes.name, found)


def is_duplicate_root_frame(trace: Trace) -> Mask:
    """For each frame, whether it is a duplicate: the Python tracer reports the outermost function,
    which has no caller, as its own caller."""
    frames = trace.frames
    repeats = (pick(frames.file, frames.parent) == frames.file) & (frames.parent >= 0)
    repeats &= pick(frames.function, frames.parent) == frames.function
    repeats &= pick(frames.parent, frames.parent, 0) == NONE
    return mask_of(
        frames.parent[repeats & (not trace.has(Evidence.ALLOCATOR_HISTORY))], len(frames)
    )


def stack_of(trace: Trace, frame: int) -> list[int]:
    """Returns the frames of a stack, outermost first."""
    stack = []
    while frame >= 0:
        stack.append(frame)
        frame = int(trace.frames.parent[frame])
    return stack[::-1]


class Places:
    """The source line and the module of frames, calls and operators. They are text codes in
    `strings`, which extends the trace's own pool."""

    def __init__(self, trace: Trace, autograd: Autograd, strings: Strings) -> None:
        ops = trace.ops
        frames = trace.frames
        is_source = strings.where(frames.file, is_users)
        looks_installed = strings.where(frames.file, seems_installed)
        self.is_own = is_source & ~np.where(
            frames.installed >= 0, frames.installed > 0, looks_installed
        )
        self.frame_source = _lines(trace, is_source, strings)
        self.frame_caller = _lines(trace, self.is_own, strings)
        self.call_module = _module_paths(trace, autograd, strings)
        self.models = _models(trace)
        module = np.where(ops.hierarchy >= 0, ops.hierarchy, pick(self.call_module, ops.call))
        first_run = _first_runs(trace, autograd)
        module, own_frame = module[first_run], ops.frame[first_run]
        source = pick(self.frame_source, own_frame)
        # Recomputation calls its modules again, and so has its own module and line.
        recomputes = autograd.in_recomputed_call | (first_run != np.arange(len(ops)))
        # Compiled code is one backward node, and names the origin of each of its operators.
        is_compiled = (ops.hierarchy >= 0) & (source >= 0) & (autograd.node >= 0)
        forward = np.where(recomputes | is_compiled, NONE, autograd.forward)
        self.op_module = np.where(forward >= 0, pick(module, forward), module)
        self.op_frame = np.where(pick(source, forward) >= 0, pick(own_frame, forward), own_frame)
        self.op_source = pick(self.frame_source, self.op_frame)
        op, frame = trace.allocations.op, trace.allocations.frame
        self.made_at = np.where(op >= 0, pick(self.op_frame, op), frame)  # each allocation's frame


def _models(trace: Trace) -> frozenset[str]:
    """Returns the names of the root modules that have one. A single model has none.

    The roles state those names. If they state none, a name counts if it is that of the module's
    class.
    """
    calls, roles, strings = trace.calls, trace.roles, trace.strings
    stated = strings.decode(roles.name[roles.role == strings.find(MODEL_ROLE)])
    outermost = calls.take((calls.name >= 0) & (calls.parent == NONE))
    outermost = outermost.take(group_ids(outermost.name)[1])
    named = zip(strings.decode(outermost.name), strings.decode(outermost.label), strict=True)
    by_class = (
        name for name, label in named if class_of_label(label) in (name, class_of_label(name))
    )
    return frozenset(filter(None, stated or by_class))


def _first_runs(trace: Trace, autograd: Autograd) -> Ints:
    """Maps each operator that a reentrant checkpoint recomputes without a stack to its original.
    Others map to themselves. The Python tracer misses a GPU's backward thread
    during the pass that starts that thread."""
    ops, found = trace.ops, np.arange(len(trace.ops))
    is_direct = autograd.is_inside & (ops.parent == autograd.function) & (autograd.forward >= 0)
    is_direct &= ~pick(ops_named(trace, COMPILED), autograd.function, False)  # not a checkpoint
    has_children = mask_of(ops.parent, len(ops))
    is_direct &= ~autograd.in_recomputed_call
    again = np.flatnonzero(is_direct & pick(has_children, autograd.forward, False))
    first = np.flatnonzero(np.isin(ops.parent, autograd.forward[again]))
    both, region = np.append(first, again), np.append(ops.parent[first], autograd.forward[again])
    kind, _ = group_ids(region, ops.name[both], ops.shapes[both])
    rank = np.append(rank_in_group(kind[: len(first)]), rank_in_group(kind[len(first) :]))
    pair, pairs = group_ids(kind, rank)
    original = scatter_min(pair[: len(first)], first, len(pairs))[pair[len(first) :]]
    found[again] = np.where(original >= 0, original, again)
    return found


def _lines(trace: Trace, wanted: Mask, strings: Strings) -> Ints:
    """For each frame, returns the innermost `file:line` of its stack that is in a `wanted`
    frame."""
    frames = trace.frames
    own = nearest(frames.parent, wanted)
    rows = np.unique(own[own >= 0])
    places = zip(strings.decode(frames.file[rows]), frames.line[rows].tolist(), strict=True)
    source = np.full(len(frames), NONE)
    source[rows] = strings.codes(f"{file}:{line}" for file, line in places)
    return pick(source, own)


def _module_paths(trace: Trace, autograd: Autograd, strings: Strings) -> Ints:
    calls, ops = trace.calls, trace.ops
    # A recomputed module is called without its parents, so it takes those of its first call.
    nodes = np.flatnonzero(autograd.node == np.arange(len(ops)))
    is_recomputed = (calls.parent == NONE) & covered(ops.start[nodes], ops.end[nodes], calls.start)
    first_call = scatter_min(calls.label, np.arange(len(calls)), len(strings.texts))
    parent = np.where(
        is_recomputed, pick(calls.parent, pick(first_call, calls.label)), calls.parent
    )

    path = np.append(calls.name, NONE)
    for level in levels(parent):
        level = level[path[level] == NONE]
        above, label = path[parent[level]], calls.label[level]
        group, first = group_ids(above, label)
        parts = zip(strings.decode(above[first]), strings.decode(label[first]), strict=True)
        path[level] = strings.codes(".".join(filter(None, part)) for part in parts)[group]
    return path[:-1]
