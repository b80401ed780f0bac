"""Following a large tensor through the operators that reshape, scale or cast it."""

import re
from collections.abc import Callable

import numpy as np

from memprof.analyses.findings.context import Scene
from memprof.graph.flow import MADE, READ, WRITTEN, id_of
from memprof.graph.matching import ops_named
from memprof.trace import BEFORE, NEVER, Mask, pick
from memprof.trace.columns import marked
from memprof.trace.shapes import element_counts, is_floating


def around_the_peak(scene: Scene, pattern: re.Pattern[str]) -> list[int]:
    """Such operators in the peak's step, outside backward or recomputed in it."""
    ops, ends = scene.trace.ops, scene.turn_ends
    since = ends[ends < scene.peak.time_ns].max(initial=BEFORE)
    until = ends[ends >= scene.peak.time_ns].min(initial=NEVER)
    found = ops_named(scene.trace, pattern) & (ops.start > since) & (ops.start <= until)
    return np.flatnonzero(found & _is_forward(scene)).tolist()


def earlier(scene: Scene, op: int, carries: Mask, stops: Mask) -> list[int]:
    """The operators that lead to `op` by such allocations, as far as those that stop it."""
    flow = scene.run.flow
    return _walk(scene, op, stops, lambda at: flow.producers_of(at, lambda t: carries[id_of(t)]))


def later(scene: Scene, op: int, carries: Mask, stops: Mask) -> list[int]:
    flow, is_forward = scene.run.flow, _is_forward(scene)

    def readers(at: int) -> list[int]:
        results = [t for kind in (MADE, WRITTEN) for t in flow.after(at, kind) if carries[id_of(t)]]
        return [each for result in results for each in flow.after(result, READ) if is_forward[each]]

    return _walk(scene, op, stops, readers)


def first_input(scene: Scene, op: int) -> int | None:
    uses = scene.trace.uses
    at = int(np.searchsorted(uses.op, op))
    return int(uses.allocation[at]) if at < len(uses) and uses.op[at] == op else None


def made_by(scene: Scene, ops: list[int], undone: list[int]) -> Mask:
    """The results of `ops`, and of the backward nodes of `undone`."""
    count = len(scene.trace.ops)
    forward = pick(marked(np.array(undone, np.int64), count), scene.run.autograd.forward, False)
    makers: Mask = marked(np.array(ops, np.int64), count) | (forward & ~scene.run.nested.recomputes)
    return scene.run.usage.made_by(makers)


def _is_forward(scene: Scene) -> Mask:
    return (scene.run.autograd.node < 0) | scene.run.nested.recomputes


def _walk(scene: Scene, start: int, stops: Mask, step: Callable[[int], list[int]]) -> list[int]:
    found = scene.run.flow.search(start, lambda op: () if op != start and stops[op] else step(op))
    return [op for _, op in found]


def widens(scene: Scene, op: int, elements: int, times: int) -> bool:
    """Whether it is a layer that makes so many elements from that many times fewer."""
    uses = scene.trace.uses
    given = uses.take(np.arange(*np.searchsorted(uses.op, [op, op + 1])))
    data = given.take(~scene.is_weight[given.allocation])
    is_lookup = not scene.strings.where(data.dtype, is_floating).any()
    most = element_counts(scene.strings, data.shape).max(initial=0)
    return bool(scene.reads_weight[op] and not is_lookup and most * times <= elements)
