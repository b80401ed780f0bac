"""The cheapest combination that fits a budget."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from memprof.predict.advice.batches import BatchOptions
from memprof.predict.advice.checkpointing import CheckpointOptions
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.option import Option, combine_options

_MOST_DOUBLINGS = 16


def plan(
    evaluator: Evaluator,
    free: Sequence[Option],
    layers: CheckpointOptions,
    batches: BatchOptions,
    swap: Option | None,
) -> Option:
    """Each dearer means is taken only as far as all the cheaper ones leave it needed: another
    optimizer, then a smaller batch, then checkpointing. If nothing fits, it gives the closest."""
    every_layer = [layers.first(len(layers.names))] if layers.names else []
    tried = []
    for dearest in [[], [swap]] if swap else [[]]:
        cheap = [each for each in free if not (dearest and each.change.fused_optimizer)]
        for smaller in [[], *([each] for each in batches.smaller())]:
            for recomputed in ([], every_layer):
                tried.append([*cheap, *recomputed, *smaller, *dearest])
                if evaluator.fits(combine_options(tried[-1])):
                    rest = [*smaller, *dearest]
                    fewest = [_fewest(evaluator, layers, [*cheap, *rest])] if recomputed else []
                    found = _pruned(evaluator, [*cheap, *fewest, *rest])
                    return replace(found, title=f"the cheapest plan that fits: {found.title}")
    least = min(evaluator.result(combine_options(each)).needed for each in tried)
    closest = next(
        each
        for each in tried
        if not evaluator.matters(evaluator.result(combine_options(each)).needed - least)
    )
    found = _pruned(evaluator, closest)
    return replace(found, title=f"nothing fits; the closest is: {found.title}")


def _fewest(evaluator: Evaluator, layers: CheckpointOptions, others: list[Option]) -> Option:
    """By bisection, which only ever settles on a number that was seen to fit."""

    def fits(count: int) -> bool:
        return evaluator.fits(combine_options([*others, layers.first(count)]))

    return layers.first(bisect_left(range(len(layers.names)), True, 1, key=fits))


def _pruned(evaluator: Evaluator, options: list[Option]) -> Option:
    """Without any part that it fits as well without, or that brings it no closer."""
    fits, needed = (
        evaluator.fits(combine_options(options)),
        evaluator.result(combine_options(options)).needed,
    )
    for each in reversed(options):
        rest = [other for other in options if other is not each]
        worse_by = evaluator.result(combine_options(rest)).needed - needed
        if evaluator.fits(combine_options(rest)) if fits else not evaluator.matters(worse_by):
            options = rest
    return combine_options(options)


def largest_batch(evaluator: Evaluator, batches: BatchOptions) -> Option | None:
    """With nothing else changed."""

    def sized(size: int) -> Option:
        return batches.resized(size, f"the largest batch that fits is {size}")

    low, high = 1, batches.size
    for _ in range(_MOST_DOUBLINGS):
        if not batches.size or not evaluator.fits(sized(high)):
            size = (
                bisect_left(range(high), True, low, key=lambda n: not evaluator.fits(sized(n))) - 1
            )
            return sized(size) if size > 0 and batches.size else None
        low, high = high + 1, 2 * high
    return None
