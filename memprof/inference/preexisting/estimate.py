"""The one estimate of the weights, gradients and optimizer state that predate the recording.

It is computed once for a run, in three steps:

1. List the weights. Input shapes (`weight_shapes`) and the blocks of gradients (`gradient_blocks`)
   each show some of them, and a weight that both show is listed once.
2. Decide which trained weights had a gradient, and how many state tensors each has
   (`state_tensors`).
3. Match those tensors to the preexisting blocks of their sizes. The blocks left over may show more
   weights: float32 master weights, and frozen layers (`layer_pattern`).

The rules label the matched blocks, `rows` adds rows for the tensors that have no block, and the
notes and the partial categories describe what remains uncertain.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memprof.graph.matching import scopes_named
from memprof.graph.phases import BACKWARD, FORWARD, from_engine
from memprof.graph.run_index import RunIndex
from memprof.inference.input_shapes import TensorShape
from memprof.inference.labels import Labels
from memprof.inference.preexisting.blocks import Blocks, Role
from memprof.inference.preexisting.gradient_blocks import alive_in_first_backward, count_gradients
from memprof.inference.preexisting.layer_pattern import count_frozen_weights
from memprof.inference.preexisting.state_tensors import count_float32_copies, count_state_tensors
from memprof.inference.preexisting.weight_shapes import WeightShapes, find_weight_shapes
from memprof.semantics import optimizers, trace_patterns
from memprof.trace import NEVER, NONE, Category, Evidence, Ints, Mask, pick
from memprof.trace.shapes import could_be_rounded_from


class Weight(NamedTuple):
    bytes: int
    is_trained: bool
    shape: TensorShape | None = None  # None if only a block's size shows the weight
    module: int = NONE
    device: int = NONE  # these two are NONE if only a shape shows the weight
    group: int = NONE  # in `Blocks`. A block may be somewhat larger than `bytes`.
    gradient_end: int | None = None  # if operators show a preexisting gradient: when it is freed


@dataclass(frozen=True, eq=False)
class PreexistingEstimate:
    weights: tuple[Weight, ...]
    state_tensors: int  # for each trained weight
    other_gradients: tuple[Weight, ...]  # leaves that are not listed weights, but have a gradient
    blocks: Mapping[Role, Mask]  # the recorded allocations that were matched
    tied_bytes: int  # of the largest embedding that an output layer is assumed to share
    is_confirmed: bool  # False if nothing but one forward pass without stacks shows the weights

    def bytes_with_shapes(self, only_trained: bool = False) -> int:
        """Returns the total size of the weights that input shapes show."""
        return sum(
            weight.bytes
            for weight in self.weights
            if weight.shape and (weight.is_trained or not only_trained)
        )


def estimate_preexisting(run: RunIndex, labels: Labels) -> PreexistingEstimate:
    """`labels` are those that direct evidence gives: reported roles, the graph and stacks."""
    blocks, shapes = Blocks(run, labels), find_weight_shapes(run)
    gradients = count_gradients(run, blocks)
    weights = _list_weights(blocks, shapes, gradients.trained)
    trained = _count(blocks, (weight for weight in weights if weight.is_trained))

    is_persistent = blocks.is_anonymous & blocks.persists
    blocks.fill(Role.TRAINED_WEIGHT, is_persistent, trained)
    if not run.trace.has(Evidence.OPERATORS):
        candidates = alive_in_first_backward(run)
        blocks.fill(Role.ACCUMULATED_GRADIENT, candidates, gradients.accumulated, True)
    is_freed = blocks.is_anonymous & ~blocks.persists & (run.lifetimes.freeing_node < 0)
    blocks.fill(Role.FREED_GRADIENT, is_freed, trained)
    state_tensors = count_state_tensors(run, blocks, trained)
    blocks.fill(Role.STATE, is_persistent, state_tensors * trained)

    if not run.has_tensor_ids:
        _match_float32_copies(run, blocks, trained)
    if not run.trace.has(Evidence.OPERATORS):
        blocks.match(Role.FROZEN_WEIGHT, *count_frozen_weights(run, blocks))
    # Every other preexisting weight is frozen, or is a master weight, which backward does not see.
    untrained = (blocks.count_preexisting(Category.PARAMETER) - trained).clip(0)
    weights += _of_blocks(blocks, untrained, is_trained=False)
    if not run.trace.has(Evidence.OPERATORS):
        blocks.fill(Role.GRADIENT_BY_STACK, _has_backward_stack(run, blocks), trained + untrained)

    accumulated = _of_blocks(blocks, gradients.accumulated, is_trained=True)
    accumulated += [Weight(each.bytes, True, each) for each in shapes.accumulated.elements()]
    if accumulated:
        weights, accumulated = _with_accumulated_gradients(weights, accumulated)
    elif state_tensors and (end := _late_zero_grad(run, blocks.labels)) is not None:
        weights = [each._replace(gradient_end=end) if each.is_trained else each for each in weights]
    return PreexistingEstimate(
        weights=tuple(weights),
        state_tensors=state_tensors,
        other_gradients=tuple(accumulated),
        blocks=blocks.roles,
        tied_bytes=shapes.tied_bytes,
        is_confirmed=shapes.is_confirmed,
    )


def _list_weights(blocks: Blocks, shapes: WeightShapes, trained: Ints) -> list[Weight]:
    """Returns the weights that shapes show, then the trained weights that only blocks show."""
    weights, seen = list[Weight](), Counter[TensorShape]()
    without_block: defaultdict[int, list[int]] = defaultdict(list)  # by size, indices of `weights`
    for shape, module in shapes.weights:
        seen[shape] += 1
        if is_trained := seen[shape] <= shapes.trained[shape]:
            without_block[shape.bytes].append(len(weights))
        weights.append(Weight(shape.bytes, is_trained, shape, module))
    for block in _of_blocks(blocks, trained, is_trained=True):
        size = max((n for n, own in without_block.items() if own and n <= block.bytes), default=0)
        if size and could_be_rounded_from(np.array([block.bytes]), np.array([size]))[0]:
            at = without_block[size].pop()
            weights[at] = weights[at]._replace(device=block.device, group=block.group)
        else:
            weights.append(block)
    return weights


def _of_blocks(blocks: Blocks, count: Ints, is_trained: bool) -> list[Weight]:
    return [
        Weight(int(blocks.bytes[group]), is_trained, device=int(blocks.device[group]), group=group)
        for group in np.repeat(np.arange(len(count)), count).tolist()
    ]


def _count(blocks: Blocks, weights: Iterable[Weight]) -> Ints:
    groups = np.array([weight.group for weight in weights if weight.group != NONE], np.int64)
    return np.bincount(groups, minlength=len(blocks.bytes))


def _match_float32_copies(run: RunIndex, blocks: Blocks, trained: Ints) -> None:
    candidates = blocks.is_anonymous & blocks.labels.missing & (run.trace.allocations.end == NEVER)
    if len(run.phases.updates) and candidates.any():
        halves, copies = count_float32_copies(blocks, candidates, trained)
        blocks.match(Role.MASTER_WEIGHT, candidates, halves * (copies % 2))
        blocks.match(Role.MASTER_STATE, candidates, halves * 2 * (copies > 1))


def _has_backward_stack(run: RunIndex, blocks: Blocks) -> Mask:
    """Selects the preexisting blocks that backward allocated. Its thread has no Python stack. If
    the weights have stacks, stacks were recorded for all later blocks, so a block without one is
    from backward."""
    frame, lifetimes = run.trace.allocations.frame, run.lifetimes
    is_weight = blocks.labels.of(Category.PARAMETER) & lifetimes.is_preexisting
    found = pick(from_engine(run.trace), frame, False)
    if is_weight.any() and (frame[is_weight] >= 0).all():
        found |= (frame < 0) & lifetimes.is_never_freed
    return found & lifetimes.is_preexisting & ~run.usage.made_under(trace_patterns.MODULE_CODE)


def _with_accumulated_gradients(
    weights: list[Weight], accumulated: list[Weight]
) -> tuple[list[Weight], list[Weight]]:
    """Gives each `accumulated` gradient to a trained weight of its shape, or of its block size.
    Returns the weights, and the gradients that fit no weight."""
    left, result = defaultdict(list), []
    for gradient in accumulated:
        left[gradient.shape or gradient.group].append(gradient)
    for weight in weights:
        own = left[weight.shape or weight.group]
        has_gradient = weight.is_trained and bool(own and own.pop())
        result.append(weight._replace(gradient_end=NEVER) if has_gradient else weight)
    return result, [gradient for own in left.values() for gradient in own]


def _late_zero_grad(run: RunIndex, labels: Labels) -> int | None:
    """If the loop calls zero_grad between forward and backward, returns the time of the first call.
    The gradients of the step before the recording were alive until then. There was no such step if
    the optimizer allocates its state during the recording."""
    clears = scopes_named(run.trace, optimizers.ZERO_GRAD).end
    updates, spans, on_cpu = run.phases.updates, run.phases.spans, run.lifetimes.on_cpu
    forward, backward = (spans.start[spans.name == each] for each in (FORWARD, BACKWARD))
    is_first_step = (labels.of(Category.OPTIMIZER_STATE) & (~on_cpu | on_cpu.all())).any()
    if is_first_step or not (len(clears) and len(updates) and len(forward) and len(backward)):
        return None
    follows_forward = forward[0] < clears.min() < backward[0]
    also_follows_update = clears.max() >= updates.end[-1]
    return int(clears.min()) if follows_forward and not also_follows_update else None
