"""What the suggestions rest on, and what they leave out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from memprof.analyses.counted import counted_peak
from memprof.analyses.whole_run import growths
from memprof.predict.advice.option import Cost, Option, together
from memprof.predict.advice.trials import Trials
from memprof.predict.changes.accumulate import passes_in_a_step
from memprof.predict.compiled import HIDDEN, is_compiled
from memprof.predict.step import caveats
from memprof.units import format_size

_CUT_SHORT = (
    "The recording ran out of memory, so these peaks are of the part that ran, and none is known "
    "to fit. For the whole step, run `memprof simulate`, or record it with a smaller batch."
)
_BEYOND = "The run needed more outside its recorded steps, and these figures do not cover that."
_NO_UPDATE = "No update of the weights was recorded, so an optimizer's state may be missing here."


def notes(trials: Trials, shown: Sequence[Option]) -> Iterator[str]:
    yield from _unrecorded(trials)
    if trials.budget is not None and not trials.table.has_failed:
        yield _verdict(trials, trials.budget)
        has_paid = any(each.cost > Cost.FREE for each in shown)
        if has_paid and not any(map(trials.fits, [together([]), *shown])):
            yield "For several GPUs, `what_if(shard=N)` predicts FSDP."
    if is_compiled(trials.table):
        yield f"Checkpointing and the batch were not tried: {HIDDEN}"
    # The code for accumulating runs each pass in a function, which settles that change's doubt.
    steps = (replace(each.change, accumulate=1).apply(trials.step) for each in shown)
    yield from caveats(steps, trials.device)


def _unrecorded(trials: Trials) -> Iterator[str]:
    table, device = trials.table, trials.peak.device
    counted = counted_peak(table, device)
    is_beyond = counted is not None and trials.matters(counted.bytes - trials.unchanged.peak)
    if table.has_failed:
        yield _CUT_SHORT
    elif is_beyond or any(trials.matters(g.rate * g.missed) for g in growths(table, device)):
        yield _BEYOND
    elif passes_in_a_step(trials.step) and not len(table.run_index.phases.updates):
        yield _NO_UPDATE
    if trials.matters(trials.unchanged.peak - trials.peak.bytes):
        yield (
            "This is a first step. These figures are for the later ones, which have the "
            f"optimizer's state throughout, and a peak of {format_size(trials.unchanged.peak)}."
        )


def _verdict(trials: Trials, budget: int) -> str:
    needed = trials.unchanged.needed
    context = f" reserved, and {format_size(trials.context)} for CUDA's context"
    return (
        f"Unchanged it needs {format_size(needed - trials.context)}{context * bool(trials.context)}"
        f", which {'fits in' if needed <= budget else 'is over'} {format_size(budget)}."
    )
