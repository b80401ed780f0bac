"""The tensors that must have been there before the window, going by operators' shapes."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memprof.graph.matching import ops_named, scopes_named
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.inference.preexisting.weight_shapes import trained_shapes, weight_shapes
from memprof.inference.rules.without_ids.shapes import Shaped, arguments, first_arguments
from memprof.inference.table import Rows
from memprof.semantics import operators, optimizers
from memprof.trace import NEVER, NONE, Category, Ints, Mask, Phase, pick
from memprof.trace.nesting import covered
from memprof.trace.shapes import holds_one_of

_Weights = list[tuple[Shaped, int]]  # each with its module


class Guess(NamedTuple):
    category: Category
    tensor: Shaped
    module: int = NONE
    end: int = NEVER


def guesses(run: RunIndex, known: Rows) -> Iterator[Guess]:
    """The surest first, since an accelerator's total may leave no room for the last. Weights and
    state of a size that comes and goes are offloaded, and have rows of their own."""
    passing = known.take((known.made > 0) & (known.end < NEVER))
    offloaded = {
        each: np.unique(passing.bytes[passing.category == run.strings.find(each)])
        for each in (Category.PARAMETER, Category.OPTIMIZER_STATE)
    }
    for guess in _every_guess(run, known):
        sizes = offloaded.get(guess.category, np.zeros(0, np.int64))
        if not (len(sizes) and holds_one_of(sizes, np.array([guess.tensor.bytes])).any()):
            yield guess


def _every_guess(run: RunIndex, known: Rows) -> Iterator[Guess]:
    if (run.trace.ops.dtypes >= 0).any():
        untaken, added_to = trained_shapes(run), _gradients_added_to(run)
        weights = weight_shapes(run, untaken)
    else:
        untaken, added_to = _gradient_blocks(run, known)
        weights = [(tensor, NONE) for tensor in untaken.elements()]
    if not weights:
        return
    weights, unsure = (weights, []) if len(run.trace.calls) else _trained_first(weights, untaken)
    yield from (Guess(Category.PARAMETER, *each) for each in weights)

    yield from (Guess(Category.GRADIENT, tensor) for tensor in added_to.elements())

    state_count = _state_tensors(run)
    is_state_new = (known.category == run.strings.find(Category.OPTIMIZER_STATE)).any()
    has_stepped = state_count > 0 and not is_state_new
    cleared = _late_clearing(run) if has_stepped and not added_to else None
    for tensor, module in weights:
        if untaken[tensor] > 0:  # a frozen weight has neither state nor a gradient
            untaken[tensor] -= 1
            yield from [Guess(Category.OPTIMIZER_STATE, tensor, module)] * state_count
            if cleared is not None:
                yield Guess(Category.GRADIENT, tensor, module, end=cleared)

    yield from (Guess(Category.PARAMETER, *each) for each in unsure)
    yield from (Guess(Category.INPUT, tensor) for tensor in _batch(run))


def _trained_first(weights: _Weights, trained: Counter[Shaped]) -> tuple[_Weights, _Weights]:
    """Without stacks, each use of a frozen layer passes for another layer."""
    parts: tuple[_Weights, _Weights] = [], []
    seen = Counter[Shaped]()
    for tensor, module in weights:
        seen[tensor] += 1
        parts[seen[tensor] > trained[tensor]].append((tensor, module))
    return parts


def _gradient_blocks(run: RunIndex, known: Rows) -> tuple[Counter[Shaped], Counter[Shaped]]:
    """Without shapes: the most gradients of each size that one pass gave to AccumulateGrad, and
    those that the first pass added to older ones. It keeps a block, or frees it as it ends."""
    is_backwards = (known.maker >= 0) & (known.phase == run.strings.find(Phase.BACKWARD))
    is_added = is_backwards & pick(run.autograd.accumulates, known.freeing_node, False)
    is_added &= ~pick(run.autograd.accumulates, known.maker, False)
    is_gradient = is_backwards & (known.category == run.strings.find(Category.GRADIENT))
    is_kept = is_gradient & ~pick(run.autograd.accumulates, known.maker, False)
    span = pick(run.phases.span_of_op, known.maker)

    def sizes(chosen: Mask) -> Counter[Shaped]:
        """Only a block's size is known, so each stands as that many bytes."""
        return Counter(Shaped((size,), "uint8") for size in known.bytes[chosen].tolist())

    passes, most = np.unique(span[is_backwards]).tolist(), Counter[Shaped]()
    for each in passes:
        most = _in_either(most, sizes((is_added | is_kept) & (span == each)))
    in_first = np.isin(span, passes[:1])
    return most, sizes(is_added & in_first) - sizes(is_gradient & ~is_kept & in_first)


def _in_either(one: Counter[Shaped], other: Counter[Shaped]) -> Counter[Shaped]:
    """A weight's gradient may get a larger block in one pass than in another. Take the less."""
    only_one, only_other = (sorted(each.elements()) for each in (one - other, other - one))
    twice = Counter[Shaped]()
    while only_one and only_other:
        smaller, larger = sorted((only_one, only_other), key=lambda blocks: blocks[-1])
        block = larger.pop()
        if holds_one_of(np.array([block.bytes]), np.array([smaller[-1].bytes]))[0]:
            twice[block] += 1
            smaller.pop()
    return (one | other) - twice


def _gradients_added_to(run: RunIndex) -> Counter[Shaped]:
    """In the first backward pass, AccumulateGrad can add only to a gradient from before."""
    phases = run.phases
    first_pass = np.flatnonzero(phases.spans.name == BACKWARD)[:1]
    adds = run.autograd.accumulates & ops_named(run.trace, operators.ADD_IN_PLACE)
    return first_arguments(run, np.flatnonzero(adds & np.isin(phases.span_of_op, first_pass)))


def _late_clearing(run: RunIndex) -> int | None:
    """When zero_grad first ran, if the loop clears only after forward. Then the gradients of the
    step before the window were alive until that time."""
    clears = scopes_named(run.trace, optimizers.ZERO_GRAD).end
    updates, spans = run.phases.updates, run.phases.spans
    forward, backward = (spans.start[spans.name == each] for each in (FORWARD, BACKWARD))
    if not (len(clears) and len(updates) and len(forward) and len(backward)):
        return None
    follows_forward = forward[0] < clears.min() < backward[0]
    also_follows_update = clears.max() >= updates.end[-1]
    return int(clears.min()) if follows_forward and not also_follows_update else None


def _state_tensors(run: RunIndex) -> int:
    """For each trained weight. With several optimizers, the fewest that any keeps."""
    trace = run.trace
    scopes, in_update = scopes_named(trace, optimizers.STEP), run.phases.of_op == OPTIMIZER
    names = set()
    for code in np.unique(scopes.name).tolist():
        name, own = optimizers.name_in(trace.strings.texts[code]), scopes.take(scopes.name == code)
        if not optimizers.is_known(name):
            ops = trace.ops.take(in_update & covered(own.start, own.end, trace.ops.start))
            files = _texts(run, pick(trace.frames.file, ops.frame))
            name = optimizers.by_its_work(files, _texts(run, ops.name)) or name
        names.add(name)
    if optimizers.SHARDING in names:
        return 0
    work = _texts(run, trace.ops.name[in_update])
    return min((optimizers.state_tensors(name, work) for name in names), default=0)


def _texts(run: RunIndex, codes: Ints) -> list[str]:
    return run.strings.decode(np.unique(codes[codes >= 0]))


def _batch(run: RunIndex) -> Iterator[Shaped]:
    """The data of the first layer, and the target of the first loss."""
    trace, ops, allocations = run.trace, run.trace.ops, run.trace.allocations
    in_forward = (run.phases.of_op == FORWARD) & (ops.dtypes >= 0)
    is_layer = trace.strings.where(ops.name, operators.weight_positions)
    for layer in np.flatnonzero(in_forward & is_layer)[:1].tolist():
        weights = operators.weight_positions(trace.strings.text(ops.name[layer]))
        data = [tensor for at, tensor in arguments(run, layer).items() if at not in weights][:1]
        # What the pass made just ahead of its first layer is in the trace already.
        is_made = (run.lifetimes.phase == FORWARD) & (allocations.start < ops.start[layer])
        is_made &= run.usage.made_by(ops_named(trace, operators.ANY))
        yield from (tensor for tensor in data if tensor.bytes not in allocations.bytes[is_made])
    is_loss = ops_named(trace, operators.LOSSES) & (ops.call < 0)
    for loss in np.flatnonzero(in_forward & is_loss)[:1].tolist():
        if target := arguments(run, loss).get(1):
            yield target
