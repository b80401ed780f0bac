"""A graph that is built and never run backward."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, Scene
from memprof.analyses.findings.holding import has_grip, holder_of
from memprof.graph.matching import is_in
from memprof.graph.places import stack_of
from memprof.graph.unused import Unused
from memprof.semantics.marks import MODULE_CODE
from memprof.trace import NONE, Category, Grip, Ints, Mask, pick
from memprof.trace.columns import greatest, group_ids, least, marked
from memprof.trace.nesting import depths, nearest

_FEWEST_REPEATS = 3  # of a call whose graphs all stay alive, before no backward is expected


def find(scene: Scene, _: Mask) -> Iterator[Finding]:
    """A module's whole call must go unused. A branch that the loss ignores is no mistake."""
    run, unused = scene.run, Unused(scene.run)
    unrun, has_run = unused.ops, unused.has_run
    if not unrun.any():
        return
    call, site = _unused_calls(scene, unused)
    saves = run.saves.take(run.saves.node == NONE)
    is_needed = marked(run.saves.allocation[run.saves.node >= 0], len(scene.rows))
    is_needed |= ~scene.labelled(Category.ACTIVATION, Category.INPUT) | run.lives.is_old
    is_needed |= has_grip(scene, scene.rows.hold, Grip.TENSOR)  # a variable keeps it in any case
    saves = saves.take(~is_needed[saves.allocation])
    saved_at = greatest(saves.allocation, site[saves.forward], len(scene.rows))
    for rows in scene.groups((saved_at >= 0) & (scene.rows.bytes > 0), saved_at):
        frame = int(saved_at[rows[0]])
        own = unrun & (site == frame)
        if _is_settled(scene, rows, own, call, frame, has_run):
            following = run.flow.downstream(own, unrun & ((site == NONE) | own))
            rows = np.unique(saves.allocation[following[saves.forward]])
            yield _finding(scene, rows, frame, len(np.unique(call[own])))


def _unused_calls(scene: Scene, unused: Unused) -> tuple[Ints, Ints]:
    """For each operator: the outermost call around it of which no node ran, and that call's frame.
    Outside any module, an operator on a weight counts as a call."""
    trace, calls, ops = scene.trace, scene.trace.calls, scene.trace.ops
    call, depth = unused.call, depths(calls.parent)
    inner = pick(ops.frame, least(call, np.arange(len(ops)), len(calls)))
    group, first = group_ids(inner, depth)
    enters = is_in(trace, MODULE_CODE)
    sites = [_entrance(scene, int(inner[at]), int(depth[at]), enters) for at in first.tolist()]
    site = pick(np.array(sites, np.int64)[group], call)
    is_bare = unused.ops & (ops.call == NONE) & scene.reads_weight
    call = np.where(is_bare, len(calls) + np.arange(len(ops)), call)
    return call, np.where(is_bare, ops.frame, site)


def _entrance(scene: Scene, frame: int, depth: int, enters: Mask) -> int:
    """The frame that calls the module at this depth of the stack."""
    entrances = [each for each in stack_of(scene.trace, frame) if enters[each]]
    if not entrances:  # a compiled module's is not in the stack
        return frame
    return int(scene.trace.frames.parent[entrances[min(depth, len(entrances) - 1)]])


def _is_settled(scene: Scene, rows: Ints, own: Mask, call: Ints, frame: int, has_run: Mask) -> bool:
    """Whether a backward pass cannot be yet to come, nor have been skipped just once."""
    trace, count = scene.trace, len(np.unique(call[own]))
    is_below = nearest(trace.frames.parent, np.arange(len(trace.frames)) == frame) >= 0
    here = pick(is_below, trace.ops.frame, False)
    if (here & has_run).any() and count < 2:
        return False
    size, is_open = scene.rows.bytes[rows], scene.run.lives.is_open[rows]
    has_failed = scene.ledger.has_failed and scene.ledger.ooms.time[-1] > trace.ops.start[own][0]
    is_whole_script = bool(len(trace.steps)) and not trace.doubt and not len(trace.gaps)
    if not has_failed and (is_whole_script or size[~is_open].sum() * 2 >= size.sum()):
        return True
    # The calls of a recurrent cell feed each other, and wait for one backward pass.
    given = trace.uses.take(own[trace.uses.op])
    maker = trace.allocations.op[given.allocation]
    is_recurrent = (pick(own, maker, False) & (pick(call, maker) != call[given.op])).any()
    return count >= _FEWEST_REPEATS and not is_recurrent


def _finding(scene: Scene, rows: Ints, frame: int, count: int) -> Finding:
    places, text = scene.run.places, scene.strings.text
    size, _ = scene.highest(rows)
    source, caller = text(places.frame_source[frame]), text(places.frame_caller[frame])
    holder, place = holder_of(scene, rows), words.line(scene, frame)
    times = f", {count:,} times" if count > 1 else ""
    message = f"An autograd graph is built at {place}{times}, and never run backward."
    if holder and holder.grip is Grip.GRAPH:
        message += f" {holder.subject} keeps it."
    fix = f"Run {caller or source} under `with torch.no_grad():`."
    return Finding(
        rows, size, source, holder and holder.name, message, fix, words.bound(scene, rows, size)
    )
