"""An autograd graph that is built, and on which backward never runs."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import phrases
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.holders import is_held_as, main_holder
from memprof.analyses.findings.kind import FindingKind, Replay
from memprof.graph.matching import is_in
from memprof.graph.places import stack_of
from memprof.graph.unused_forward import UnusedForward
from memprof.semantics.trace_patterns import MODULE_CODE
from memprof.trace import NONE, Category, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max, scatter_min
from memprof.trace.nesting import depths, nearest

_MIN_REPEATS = 3  # calls whose graphs all stay alive, after which no backward is expected


def find(context: FindingContext, _: Mask) -> Iterator[Finding]:
    """Reports only whole module calls of which no node ran. A branch that the loss ignores is not a
    mistake."""
    run, unused = context.run, UnusedForward(context.run)
    unexecuted, has_run = unused.ops, unused.has_run
    if not unexecuted.any():
        return
    call, site = _unused_calls(context, unused)
    saves = run.saves.take(run.saves.node == NONE)
    is_needed = mask_of(run.saves.allocation[run.saves.node >= 0], len(context.rows))
    is_needed |= (
        ~context.labelled(Category.ACTIVATION, Category.INPUT) | run.lifetimes.is_preexisting
    )
    is_needed |= is_held_as(
        context, context.rows.hold, HoldKind.TENSOR
    )  # a variable keeps it in any case
    saves = saves.take(~is_needed[saves.allocation])
    saved_at = scatter_max(saves.allocation, site[saves.forward], len(context.rows))
    for rows in context.groups((saved_at >= 0) & (context.rows.bytes > 0), saved_at):
        frame = int(saved_at[rows[0]])
        own = unexecuted & (site == frame)
        if _backward_is_ruled_out(context, rows, own, call, frame, has_run):
            following = run.flow.downstream(own, unexecuted & ((site == NONE) | own))
            rows = np.unique(saves.allocation[following[saves.forward]])
            yield _finding(context, rows, frame, len(np.unique(call[own])))


def _unused_calls(context: FindingContext, unused: UnusedForward) -> tuple[Ints, Ints]:
    """For each operator, returns the outermost enclosing call of which no backward node ran, and
    the frame that made the call. Outside any module, an operator on a weight counts as a call."""
    trace, calls, ops = context.trace, context.trace.calls, context.trace.ops
    call, depth = unused.call, depths(calls.parent)
    inner = pick(ops.frame, scatter_min(call, np.arange(len(ops)), len(calls)))
    group, first = group_ids(inner, depth)
    enters = is_in(trace, MODULE_CODE)
    sites = [_call_site(context, int(inner[at]), int(depth[at]), enters) for at in first.tolist()]
    site = pick(np.array(sites, np.int64)[group], call)
    is_outside_module = unused.ops & (ops.call == NONE) & context.reads_weight
    call = np.where(is_outside_module, len(calls) + np.arange(len(ops)), call)
    return call, np.where(is_outside_module, ops.frame, site)


def _call_site(context: FindingContext, frame: int, depth: int, enters: Mask) -> int:
    """Returns the frame that calls the module at nesting `depth` in the stack of `frame`."""
    entrances = [each for each in stack_of(context.trace, frame) if enters[each]]
    if not entrances:  # a compiled module's `forward` is not in the stack
        return frame
    return int(context.trace.frames.parent[entrances[min(depth, len(entrances) - 1)]])


def _backward_is_ruled_out(
    context: FindingContext, rows: Ints, own: Mask, call: Ints, frame: int, has_run: Mask
) -> bool:
    """Whether backward can neither be still to come after the recording, nor have been skipped only
    once."""
    trace, count = context.trace, len(np.unique(call[own]))
    is_below = nearest(trace.frames.parent, np.arange(len(trace.frames)) == frame) >= 0
    here = pick(is_below, trace.ops.frame, False)
    if (here & has_run).any() and count < 2:
        return False
    size, is_never_freed = context.rows.bytes[rows], context.run.lifetimes.is_never_freed[rows]
    has_failed = context.table.has_failed and context.table.ooms.time[-1] > trace.ops.start[own][0]
    is_whole_script = bool(len(trace.steps)) and not trace.caveat and not len(trace.gaps)
    if not has_failed and (is_whole_script or size[~is_never_freed].sum() * 2 >= size.sum()):
        return True
    # The calls of a recurrent cell feed each other, and wait for one backward pass.
    given = trace.uses.take(own[trace.uses.op])
    maker = trace.allocations.op[given.allocation]
    is_recurrent = (pick(own, maker, False) & (pick(call, maker) != call[given.op])).any()
    return count >= _MIN_REPEATS and not is_recurrent


def _finding(context: FindingContext, rows: Ints, frame: int, count: int) -> Finding:
    places, text = context.run.places, context.strings.text
    size, _ = context.peak_of(rows)
    source, caller = text(places.frame_source[frame]), text(places.frame_caller[frame])
    holder, place = main_holder(context, rows), phrases.line(context, frame)
    times = f", {count:,} times" if count > 1 else ""
    message = f"An autograd graph is built at {place}{times}, but backward never runs on it."
    if holder and holder.grip is HoldKind.GRAPH:
        message += f" {holder.subject} keeps it."
    fix = f"Run {caller or source} under `with torch.no_grad():`."
    return Finding(
        rows,
        size,
        source,
        holder and holder.name,
        message,
        fix,
        phrases.saving_bound(context, rows, size),
    )


KIND = FindingKind(
    "no_grad",
    find,
    replay=Replay.NO_GRAD,
    title="use torch.no_grad() where backward never runs",
    title_has_source=False,
)
