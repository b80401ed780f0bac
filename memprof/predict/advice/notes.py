"""The notes under the suggestions: what the figures assume, and what they leave out."""

from collections.abc import Iterator, Sequence

from memprof.analyses.counters import counted_peak
from memprof.analyses.whole_run import ongoing_growth
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.option import Cost, Option, combine_options
from memprof.predict.change import ARGUMENTS, Change
from memprof.predict.changes.accumulate import passes_per_step
from memprof.predict.compiled import COMPILED_REASON, is_compiled
from memprof.predict.step import caveats
from memprof.units import format_size

_OUT_OF_MEMORY = (
    "The recording ran out of memory, so these peaks cover only the part that ran, and none is "
    "known to fit. For the whole step, run `memprof simulate`, or record it with a smaller batch."
)
_PEAK_NOT_RECORDED = (
    "The run used more memory outside its recorded steps, and these figures do not cover that."
)
_NO_UPDATE = "No optimizer step was recorded, so these figures may lack the optimizer's state."


def notes(evaluator: Evaluator, shown: Sequence[Option]) -> Iterator[str]:
    yield from _unrecorded_notes(evaluator)
    if evaluator.budget is not None and not evaluator.table.has_failed:
        yield _budget_note(evaluator, evaluator.budget)
        has_paid = any(each.cost > Cost.FREE for each in shown)
        if has_paid and not any(map(evaluator.fits, [combine_options([]), *shown])):
            yield "For several GPUs, `what_if(shard=N)` predicts FSDP."
    if is_compiled(evaluator.table):
        yield f"Checkpointing and other batch sizes were not tried: {COMPILED_REASON}"
    steps = (_part_with_caveats(each.change).apply(evaluator.step) for each in shown)
    yield from caveats(steps, evaluator.device)


def _part_with_caveats(change: Change) -> Change:
    """Drops the arguments whose caveats the suggested code rules out."""
    values = change.arguments()
    for name, argument in ARGUMENTS.items():
        if argument.advice and not argument.advice.has_caveats:
            values.pop(name, None)
    return Change(**values)


def _unrecorded_notes(evaluator: Evaluator) -> Iterator[str]:
    table, device = evaluator.table, evaluator.peak.device
    counted = counted_peak(table, device)
    is_beyond = counted is not None and evaluator.is_significant(
        counted.bytes - evaluator.unchanged.peak
    )
    if table.has_failed:
        yield _OUT_OF_MEMORY
    elif is_beyond or any(
        evaluator.is_significant(g.rate * g.missed) for g in ongoing_growth(table, device)
    ):
        yield _PEAK_NOT_RECORDED
    elif passes_per_step(evaluator.step) and not len(table.run_index.phases.updates):
        yield _NO_UPDATE
    if evaluator.is_significant(evaluator.unchanged.peak - evaluator.peak.bytes):
        yield (
            "The recording is of the first step. These figures are for later steps, which hold the "
            f"optimizer's state throughout, and peak at {format_size(evaluator.unchanged.peak)}."
        )


def _budget_note(evaluator: Evaluator, budget: int) -> str:
    needed = evaluator.unchanged.needed
    context = f" reserved, and {format_size(evaluator.context)} for CUDA's context"
    size = format_size(needed - evaluator.context) + context * bool(evaluator.context)
    verdict = "fits in" if needed <= budget else "is over"
    return f"With no change, the run needs {size}, which {verdict} {format_size(budget)}."
