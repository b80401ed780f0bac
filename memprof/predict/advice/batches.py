"""Proposes smaller batches, with gradient accumulation if the run trains."""

from bisect import bisect_left
from fractions import Fraction
from functools import partial

from memprof.graph.matching import under
from memprof.predict.advice.code import Code
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.option import Cost, Option, Proposal
from memprof.predict.change import Change
from memprof.predict.changes.accumulate import passes_per_step
from memprof.predict.step import Step
from memprof.semantics import trace_patterns

_MAX_DOUBLINGS = 16


def propose_batches(evaluator: Evaluator) -> Proposal:
    batch = evaluator.step.facts.batch
    if not batch.power.any() or not batch.samples:
        return Proposal()
    batches = _BatchOptions(evaluator.step)
    largest = partial(_largest_that_fits, evaluator, batches)
    return Proposal(batches.smaller(), max_listed=1, for_budget=largest)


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
            return sized(size) if size not in (0, batches.size) else None
        low, high = high + 1, 2 * high
    return None


class _BatchOptions:
    def __init__(self, step: Step) -> None:
        self._facts, self._trace = step.facts, step.facts.table.trace
        self.size = step.facts.batch.samples
        self._passes = passes_per_step(step)

    def smaller(self) -> list[Option]:
        """Returns options from the largest batch down. A training batch is split into equal
        micro-batches, so that each optimizer step sees as many samples as before."""
        if self._passes:
            return [self._split(n) for n in range(2, self.size + 1) if self.size % n == 0]
        halves = (self.size >> times for times in range(1, self.size.bit_length()))
        return [self.resized(size, f"run batches of {size}") for size in halves]

    def resized(self, size: int, title: str) -> Option:
        code = Code.of(self._comment(size), f"batch_size = {size}  # was {self.size}")
        if self._passes and under(self._trace, trace_patterns.TRAINER).any():
            code = Code.of(
                "Pass this to TrainingArguments.",
                f"per_device_train_batch_size = {size}  # was {self.size}",
            )
        cost = Cost.TRAINING if self._passes else Cost.TIME
        return Option(title, cost, code, Change(batch_scale=size / self.size))

    def _comment(self, size: int) -> str:
        """States the ratio too, which is right even if the script counts its batch differently."""
        batch = self._facts.batch
        return (
            f"Set this where batches are created. It is {Fraction(size, self.size)} times the "
            f"recorded batch size, which is dimension {batch.axis} of {list(batch.shape)}."
        )

    def _split(self, parts: int) -> Option:
        size, passes = self.size // parts, self._passes * parts
        title, code = f"accumulate {passes} batches of {size}", self._loop_code(size, passes)
        # If the samples of a batch affect each other, splitting it changes the gradients.
        if self._facts.updates_batch_norm_stats.any():
            code += Code.of(f"Batch norm will compute its statistics over {size} samples.")
        elif (self._facts.batch.power > 1).any():
            code += Code.of(f"Samples will be compared only within each micro-batch of {size}.")
        cost = Cost.TRAINING if len(code.blocks) > 1 else Cost.TIME
        return Option(title, cost, code, Change(batch_scale=size / self.size, accumulate=passes))

    def _loop_code(self, size: int, passes: int) -> Code:
        old_size = f"  # was {self.size}"
        old_passes = f"  # was {self._passes}" * (self._passes > 1)
        if under(self._trace, trace_patterns.TRAINER).any():
            return Code.of(
                "Pass these to TrainingArguments.",
                f"per_device_train_batch_size = {size}{old_size}",
                f"gradient_accumulation_steps = {passes}{old_passes}",
            )
        if under(self._trace, trace_patterns.LIGHTNING).any():
            return Code.of(
                "Pass the first to the DataLoader, and the second to the Trainer.",
                f"batch_size = {size}{old_size}",
                f"accumulate_grad_batches = {passes}{old_passes}",
            )
        return Code.of(
            self._comment(size),
            f"batch_size = {size}{old_size}",
            "",
            f"def train_step(batches, loss_of):  # call it with {passes} micro-batches at a time",
            "    for batch in batches:",
            "        (loss_of(batch) / len(batches)).backward()",
            "    optimizer.step()  # with any clipping, scheduler or GradScaler, as in your loop",
            "    optimizer.zero_grad()",
        )
