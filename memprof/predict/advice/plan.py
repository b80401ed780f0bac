"""The cheapest combination that fits a budget."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from memprof.predict.advice.batches import Batches
from memprof.predict.advice.layers import Layers
from memprof.predict.advice.option import Option, together
from memprof.predict.advice.trials import Trials

_MOST_DOUBLINGS = 16


def plan(
    trials: Trials, free: Sequence[Option], layers: Layers, batches: Batches, swap: Option | None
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
                if trials.fits(together(tried[-1])):
                    rest = [*smaller, *dearest]
                    fewest = [_fewest(trials, layers, [*cheap, *rest])] if recomputed else []
                    found = _pruned(trials, [*cheap, *fewest, *rest])
                    return replace(found, title=f"the cheapest plan that fits: {found.title}")
    least = min(trials.result(together(each)).needed for each in tried)
    closest = next(
        each for each in tried if not trials.matters(trials.result(together(each)).needed - least)
    )
    found = _pruned(trials, closest)
    return replace(found, title=f"nothing fits; the closest is: {found.title}")


def _fewest(trials: Trials, layers: Layers, others: list[Option]) -> Option:
    """By bisection, which only ever settles on a number that was seen to fit."""

    def fits(count: int) -> bool:
        return trials.fits(together([*others, layers.first(count)]))

    return layers.first(bisect_left(range(len(layers.names)), True, 1, key=fits))


def _pruned(trials: Trials, options: list[Option]) -> Option:
    """Without any part that it fits as well without, or that brings it no closer."""
    fits, needed = trials.fits(together(options)), trials.result(together(options)).needed
    for each in reversed(options):
        rest = [other for other in options if other is not each]
        worse_by = trials.result(together(rest)).needed - needed
        if trials.fits(together(rest)) if fits else not trials.matters(worse_by):
            options = rest
    return together(options)


def largest_batch(trials: Trials, batches: Batches) -> Option | None:
    """With nothing else changed."""

    def sized(size: int) -> Option:
        return batches.resized(size, f"the largest batch that fits is {size}")

    low, high = 1, batches.size
    for _ in range(_MOST_DOUBLINGS):
        if not batches.size or not trials.fits(sized(high)):
            size = bisect_left(range(high), True, low, key=lambda n: not trials.fits(sized(n))) - 1
            return sized(size) if size > 0 and batches.size else None
        low, high = high + 1, 2 * high
    return None
