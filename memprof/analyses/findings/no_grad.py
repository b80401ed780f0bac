"""An autograd graph that is built, and on which backward never runs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memprof.analyses.findings import phrases
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import is_held_as, main_holder
from memprof.analyses.findings.kind import FindingKind, Replay
from memprof.analyses.findings.script_edits import Action, ScriptEdit
from memprof.graph.matching import is_in
from memprof.graph.places import stack_of
from memprof.graph.unused_forward import UnusedForward
from memprof.semantics.autograd import NEEDS_GRAPH
from memprof.semantics.trace_patterns import MODULE_CODE
from memprof.trace import NONE, Category, HoldKind, Ints, Mask, pick
from memprof.trace.columns import group_ids, mask_of, scatter_max, scatter_min
from memprof.trace.nesting import depths, nearest, with_ancestors

_MIN_REPEATS = 3  # calls whose graphs all stay alive, after which no backward is expected
_WITH_CONDITION = (
    "Other calls from the same line do run backward. Put it under `torch.set_grad_enabled(...)`, "
    "with a condition that holds for those calls."
)


class _Graphs(NamedTuple):
    """The graphs that one call stack builds."""

    finding: Finding
    frame: int
    calls: int


def find(context: FindingContext, _: Mask) -> Iterator[Finding]:
    """Reports only whole module calls of which no node ran. A branch that the loss ignores is not a
    mistake. A line that several callers reach is one finding."""
    alike: dict[object, list[_Graphs]] = {}
    for each in _graphs_by_stack(context):
        found = each.finding
        alike.setdefault((found.source, found.fix, bool(found.release)), []).append(each)
    for first, *others in alike.values():
        yield _merged(context, [first, *others]) if others else first.finding


def _merged(context: FindingContext, parts: list[_Graphs]) -> Finding:
    rows = np.unique(np.concatenate([each.finding.rows for each in parts]))
    whole = _finding(context, rows, parts[0].frame, sum(each.calls for each in parts))
    first = parts[0].finding
    return first._replace(
        rows=rows,
        bytes=whole.bytes,
        holder=whole.holder,
        message=whole.message,
        release=first.release and first.release._replace(unsaved=rows),
        edits=tuple(edit for each in parts for edit in each.finding.edits),
    )


def _graphs_by_stack(context: FindingContext) -> Iterator[_Graphs]:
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
    # A tensor that a variable holds stays alive without the graph too.
    is_needed |= is_held_as(context, context.rows.hold, HoldKind.TENSOR)
    saves = saves.take(~is_needed[saves.allocation])
    saved_at = scatter_max(saves.allocation, site[saves.forward], len(context.rows))
    is_trained = _is_trained_line(context, has_run)
    lines = {
        frame: _line_to_wrap(context, frame, is_trained)
        for frame in np.unique(site[site >= 0]).tolist()
    }
    # A line may call both a model that trains and one that never does, such as its teacher.
    labels = context.trace.calls.label
    has_trained = with_ancestors(
        context.trace.calls.parent, mask_of(context.trace.ops.call[has_run], len(labels))
    )
    trains_elsewhere = pick(np.isin(labels, labels[has_trained]), unused.call, True)
    shared = {frame for frame, line in lines.items() if line == NONE} & {
        *site[trains_elsewhere].tolist()
    }
    for rows in context.groups((saved_at >= 0) & (context.rows.bytes > 0), saved_at):
        frame = int(saved_at[rows[0]])
        own = unexecuted & (site == frame)
        if not _backward_is_ruled_out(context, rows, own, call, frame, has_run):
            continue
        following = run.flow.downstream(own, unexecuted & ((site == NONE) | own))
        # In a GAN, the critic's steps train on the generator's output without its graph.
        is_fed_on = (run.flow.readers_of(run.flow.results_of(following)) & has_run).any()
        if frame in shared and is_fed_on and (_is_below(context, frame) & has_run).any():
            continue
        rows = np.unique(saves.allocation[following[saves.forward]])
        calls = len(np.unique(call[own]))
        found = _finding(context, rows, frame, calls)
        if needs_graph := _code_that_needs_a_graph(context, _is_below(context, frame)):
            fix = (
                f"{needs_graph} works on the graph itself, and would fail under `no_grad`. If a "
                "hook refers to its own tensor or that tensor's owner, the graph is never freed."
            )
            yield _Graphs(found._replace(fix=fix, is_described=True), frame, calls)
            continue
        if frame in shared:
            found = found._replace(fix=_WITH_CONDITION, only_if_it_saves=True)
        elif lines[frame] == NONE:
            found = found._replace(fix=_in_own_statement(context, int(unused.call[own.argmax()])))
        else:
            found = _with_wrapped_line(context, found, lines[frame])
        if shared:  # `what_if(no_grad=True)` would also change the shared lines
            none = np.zeros(0, np.int64)
            found = found._replace(release=Release(none, none, unsaved=rows))
        yield _Graphs(found, frame, calls)


def _is_trained_line(context: FindingContext, has_run: Mask) -> Mask:
    """Marks the frames whose line, under any caller, leads to an operator that backward ran."""
    frames = context.trace.frames
    is_above = with_ancestors(frames.parent, mask_of(context.trace.ops.frame[has_run], len(frames)))
    line, first = group_ids(frames.file, frames.line)
    return mask_of(line[is_above], len(first))[line]


def _line_to_wrap(context: FindingContext, frame: int, is_trained: Mask) -> int:
    """Returns the innermost frame of a stack whose line never trains, preferring the user's own
    code, or NONE if there is none."""
    places = context.run.places
    stack = [each for each in stack_of(context.trace, frame) if not is_trained[each]]
    if places.frame_caller[frame] >= 0:
        stack = [each for each in stack if places.is_own[each]]
    return stack[-1] if stack else NONE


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
    return call, pick(context.first_frame, np.where(is_outside_module, ops.frame, site))


def _call_site(context: FindingContext, frame: int, depth: int, enters: Mask) -> int:
    """Returns the frame that calls the module at nesting `depth` in the stack of `frame`."""
    entrances = [each for each in stack_of(context.trace, frame) if enters[each]]
    if not entrances:  # a compiled module's `forward` is not in the stack
        return frame
    return int(context.trace.frames.parent[entrances[min(depth, len(entrances) - 1)]])


def _code_that_needs_a_graph(context: FindingContext, ops: Mask) -> str | None:
    """Names a function of the user's that runs these operators, and uses `grad_fn` or a hook."""
    frames, text = context.trace.frames, context.strings.text
    runs = with_ancestors(frames.parent, mask_of(context.trace.ops.frame[ops], len(frames)))
    runs &= frames.function != context.strings.find("<module>")
    found = np.flatnonzero(runs & context.strings.where(frames.control_flow, NEEDS_GRAPH.search))
    return f"`{text(frames.function[found[-1]])}`" if len(found) else None


def _is_below(context: FindingContext, frame: int) -> Mask:
    """Marks the operators whose stack passes through `frame`."""
    is_below = nearest(context.trace.frames.parent, context.first_frame == frame) >= 0
    return pick(is_below, context.trace.ops.frame, False)


def _backward_is_ruled_out(
    context: FindingContext, rows: Ints, own: Mask, call: Ints, frame: int, has_run: Mask
) -> bool:
    """Whether backward can neither be still to come after the recording, nor have been skipped only
    once."""
    trace, count = context.trace, len(np.unique(call[own]))
    if (_is_below(context, frame) & has_run).any() and count < 2:
        return False
    size, is_never_freed = context.rows.bytes[rows], context.run.lifetimes.is_never_freed[rows]
    has_failed = context.table.has_failed and context.table.ooms.time[-1] > trace.ops.start[own][0]
    if not has_failed and (
        context.is_whole_script or size[~is_never_freed].sum() * 2 >= size.sum()
    ):
        return True
    # The calls of a recurrent cell feed each other, and wait for one backward pass.
    given = trace.uses.take(own[trace.uses.op])
    maker = trace.allocations.op[given.allocation]
    is_recurrent = (pick(own, maker, False) & (pick(call, maker) != call[given.op])).any()
    return count >= _MIN_REPEATS and not is_recurrent


def _finding(context: FindingContext, rows: Ints, frame: int, count: int) -> Finding:
    places, text = context.run.places, context.strings.text
    size, _ = context.peak_of(rows)
    holder, place = main_holder(context, rows), phrases.line(context, frame)
    times = f", {count:,} times" if count > 1 else ""
    message = f"An autograd graph is built at {place}{times}, but backward never runs on it."
    if holder and holder.grip is HoldKind.GRAPH:
        message += f" {holder.subject} keeps it."
    return Finding(
        rows, size, text(places.frame_source[frame]), holder and holder.name, message, ""
    )


def _in_own_statement(context: FindingContext, call: int) -> str:
    name = context.strings.text(context.run.places.call_module[call])
    return (
        f"Call {f'`{name}`' if name else 'that model'} in a statement of its own, under "
        "`with torch.no_grad():`. The rest of that line trains."
    )


def _with_wrapped_line(context: FindingContext, found: Finding, wrapped: int) -> Finding:
    places, text = context.run.places, context.strings.text
    line = int(context.trace.frames.line[wrapped])
    return found._replace(
        fix=f"Run {text(places.frame_source[wrapped])} under `with torch.no_grad():`.",
        edits=(ScriptEdit(Action.WRAP, wrapped, line, "torch.no_grad()"),),
    )


KIND = FindingKind(
    "no_grad",
    find,
    replay=Replay.NO_GRAD,
    title="use torch.no_grad() where backward never runs",
    title_has_source=False,
)
