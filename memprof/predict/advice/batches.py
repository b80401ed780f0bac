"""Proposes smaller batches, with gradient accumulation if the run trains."""

from bisect import bisect_left
from fractions import Fraction
from functools import partial

import numpy as np

from memprof.graph.matching import under
from memprof.graph.phases import FORWARD
from memprof.predict.advice.code import Code
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.option import Cost, Option, Proposal
from memprof.predict.axes.mixing import Mixing
from memprof.predict.change import Change
from memprof.predict.changes.accumulate import has_one_optimizer, passes_per_step
from memprof.predict.step import Step
from memprof.predict.training_loop import updates_in_backward, uses_closure
from memprof.semantics import trace_patterns
from memprof.semantics.libraries import LIGHTNING_MANUAL_OPTIMIZATION
from memprof.semantics.operators import ATEN

_MAX_DOUBLINGS = 16
_UNPROVEN = "If it does, training changes with micro-batches of {size}."
_EFFECTS = {
    Mixing.BATCH_NORM: "Batch norm will compute its statistics over {size} samples.",
    Mixing.ALL_PAIRS: "Samples will be compared only within each micro-batch of {size}.",
    Mixing.STATISTIC: "{place} combines the samples of a batch, and will see only {size} of them.",
    Mixing.ROWS: f"{{place}} picks rows of the batch, so it may mix samples. {_UNPROVEN}",
    Mixing.UNKNOWN: f"The recording does not show whether {{place}} mixes samples. {_UNPROVEN}",
}


def propose_batches(evaluator: Evaluator) -> Proposal:
    batch = evaluator.step.facts.batch
    if not batch.power.any() or not batch.samples:
        return Proposal()
    if unsplittable_note(evaluator.step):
        return Proposal()
    batches = _BatchOptions(evaluator.step)
    largest = partial(_largest_that_fits, evaluator, batches)
    return Proposal(batches.smaller(), max_listed=1, for_budget=largest)


def unsplittable_note(step: Step) -> str | None:
    """Returns why the rows of the input cannot be run in smaller batches, or None if they can."""
    found = step.facts.samples.found
    if not found or found.mixing is not Mixing.FIXED_ROWS:
        return None
    return (
        f"No other batch size is suggested: {_place(step, found.op)} links the rows of the input, "
        "as the edges of a graph do. A smaller batch needs its own links, such as a subgraph's."
    )


def _place(step: Step, op: int) -> str:
    table = step.facts.table
    codes = np.array([table.trace.ops.name[op], table.run_index.places.op_source[op]])
    name, source = table.strings.decode(codes)
    return f"`{name.removeprefix(ATEN)}`" + f" at {source}" * bool(source)


def _largest_that_fits(evaluator: Evaluator, batches: "_BatchOptions") -> Option | None:
    """Returns the largest batch that fits with no other change, unless it is the recorded one."""

    def sized(size: int) -> Option:
        return batches.resized(size, f"the largest batch that fits is {size}")

    def is_too_large(size: int) -> bool:
        return not evaluator.fits(sized(size))

    low, high = 1, batches.size
    for _ in range(_MAX_DOUBLINGS):
        if is_too_large(high):
            size = bisect_left(range(high), True, low, key=is_too_large) - 1
            if size in (0, batches.size):
                return None
            if evaluator.is_certain(sized(size)):
                return sized(size)
            return batches.resized(size, f"the largest batch that may fit is {size}")
        low, high = high + 1, 2 * high
    return None


class _BatchOptions:
    def __init__(self, step: Step) -> None:
        self._step, self._facts, self._trace = step, step.facts, step.facts.table.trace
        self.size = step.facts.batch.samples
        self._passes = passes_per_step(step)

    def smaller(self) -> list[Option]:
        """Returns options from the largest batch down. A training batch is split into equal
        micro-batches where it can be, so that each optimizer step sees as many samples as before.
        """
        if self._passes and not updates_in_backward(self._facts.table):
            return [self._split(n) for n in range(2, self.size + 1) if self.size % n == 0]
        halves = (self.size >> times for times in range(1, self.size.bit_length()))
        return [self.resized(size, f"run batches of {size}") for size in halves]

    def resized(self, size: int, title: str) -> Option:
        code = Code.of(self._comment(size), f"batch_size = {size}  # was {self.size}")
        if self._passes and under(self._trace, trace_patterns.TRAINER).any():
            code = Code.of("Pass this to TrainingArguments.", *self._trainer_sizes(size))
        cost = Cost.TRAINING if self._passes else Cost.TIME
        return Option(title, cost, code, Change(batch_scale=size / self.size))

    def _trainer_sizes(self, size: int) -> list[str]:
        kinds = ["train", *["eval"] * self._facts.scales_evaluation]
        return [f"per_device_{each}_batch_size = {size}  # was {self.size}" for each in kinds]

    def _comment(self, size: int) -> str:
        """States the ratio too, which is right even if the script counts its batch differently."""
        batch, also = self._facts.batch, ", for evaluation too" * self._facts.scales_evaluation
        return (
            f"Set this where batches are created{also}. It is {Fraction(size, self.size)} times "
            f"the recorded batch size, which is dimension {batch.axis} of {list(batch.shape)}."
        )

    def _split(self, parts: int) -> Option:
        size, passes = self.size // parts, self._passes * parts
        title, code = f"accumulate {passes} batches of {size}", self._loop_code(size, passes)
        cost = Cost.TIME
        if effect := self._effect_on_training(size):
            code, cost = code + Code.of(effect), Cost.TRAINING
        return Option(title, cost, code, Change(batch_scale=size / self.size, accumulate=passes))

    def _effect_on_training(self, size: int) -> str | None:
        """Returns how micro-batches change what is learned, or None if they are shown not to."""
        facts, run = self._facts, self._facts.table.run_index
        if found := facts.samples.found:
            return _EFFECTS[found.mixing].format(size=size, place=_place(self._step, found.op))
        is_stateful = facts.changes_state & (run.phases.of_op == FORWARD) & ~facts.outside_training
        if is_stateful.any():
            place = _place(self._step, int(is_stateful.argmax()))
            return f"{place} updates the model's state, and will do so for each micro-batch."
        return None

    def _loop_code(self, size: int, passes: int) -> Code:
        old_size = f"  # was {self.size}"
        old_passes = f"  # was {self._passes}" * (self._passes > 1)
        if under(self._trace, trace_patterns.TRAINER).any():
            return Code.of(
                "Pass these to TrainingArguments.",
                *self._trainer_sizes(size),
                f"gradient_accumulation_steps = {passes}{old_passes}",
            )
        table, samples = self._facts.table, self._facts.samples
        is_manual = under(self._trace, LIGHTNING_MANUAL_OPTIMIZATION).any()
        if under(self._trace, trace_patterns.LIGHTNING).any() and not is_manual:
            return Code.of(
                "Pass the first to the DataLoader, and the second to the Trainer.",
                f"batch_size = {size}{old_size}",
                f"accumulate_grad_batches = {passes}{old_passes}",
            )
        weighting = " If the loss is a sum over the samples, do not divide it."
        if samples.is_sum:
            weighting = " The loss is a sum over the samples, so it is not divided."
        elif samples.divides_by_count:
            weighting = " The loss divides by a count: if that varies, weight each loss by it."
        batch_size = f"batch_size = {size}{old_size}"
        if is_manual or uses_closure(table) or not has_one_optimizer(self._step):
            where = "In training_step" if is_manual else "In your script"
            division = "" if samples.is_sum else f"divide each loss by {passes}, and "
            return Code.of(self._comment(size), batch_size) + Code.of(
                f"{where}: {division}run {passes} forward and backward passes for each update of "
                f"the weights. Zero the gradients only once for those passes, and keep no tensor "
                f"from one to the next.{weighting}"
            )
        loss = "loss_of(batch)" if samples.is_sum else "(loss_of(batch) / len(batches))"
        update = [
            "    optimizer.step()  # with any clipping, scheduler or GradScaler, as in your loop",
            "    optimizer.zero_grad()",
        ]
        if not len(table.run_index.phases.updates):
            update = [
                "    # If your loop updates the weights and zeroes the gradients, do that here."
            ]
        return Code.of(
            self._comment(size) + weighting,
            batch_size,
            "",
            f"def train_step(batches, loss_of):  # call it with {passes} micro-batches at a time",
            "    for batch in batches:",
            f"        {loss}.backward()",
            *update,
        )
