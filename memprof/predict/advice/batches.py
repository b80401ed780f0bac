"""Options for the batch."""

from contextlib import suppress
from fractions import Fraction

from memprof.errors import EvidenceError
from memprof.graph.matching import under
from memprof.predict.advice.code import Code
from memprof.predict.advice.option import Cost, Option
from memprof.predict.change import Change
from memprof.predict.changes.accumulate import passes_per_step
from memprof.predict.step import Step
from memprof.semantics import marks


class BatchOptions:
    def __init__(self, step: Step) -> None:
        self._facts, self._trace = step.facts, step.facts.table.trace
        self.size = 0  # unless it can be followed
        with suppress(EvidenceError):
            self.size = step.facts.batch.samples if step.facts.batch.power.any() else 0
        self._passes = passes_per_step(step)

    def smaller(self) -> list[Option]:
        """From the largest batch down. Training splits it evenly, so that a step sees as much."""
        if self._passes:
            return [self._split(n) for n in range(2, self.size + 1) if self.size % n == 0]
        halves = (self.size >> times for times in range(1, self.size.bit_length()))
        return [self.resized(size, f"run batches of {size}") for size in halves]

    def resized(self, size: int, title: str) -> Option:
        code = Code.of(self._where(size), f"batch_size = {size}  # was {self.size}")
        if self._passes and under(self._trace, marks.TRAINER).any():
            code = Code.of(
                "Give this to TrainingArguments.",
                f"per_device_train_batch_size = {size}  # was {self.size}",
            )
        cost = Cost.TRAINING if self._passes else Cost.TIME
        return Option(title, cost, code, Change(batch_scale=size / self.size))

    def _where(self, size: int) -> str:
        """With the ratio, which holds even if the script counts its batch in another way."""
        batch = self._facts.batch
        return (
            f"Where the batch is made: {Fraction(size, self.size)} times yours, which is in axis "
            f"{batch.axis} of {list(batch.shape)}."
        )

    def _split(self, parts: int) -> Option:
        size, passes = self.size // parts, self._passes * parts
        title, code = f"accumulate {passes} batches of {size}", self._loop(size, passes)
        # Then the samples of a batch act on each other.
        if self._facts.updates_batch_norm_stats.any():
            code += Code.of(f"Batch norm will take its statistics from {size} samples at a time.")
        elif (self._facts.batch.power > 1).any():
            code += Code.of(f"Each sample will be compared with those in its batch of {size} only.")
        cost = Cost.TRAINING if len(code.blocks) > 1 else Cost.TIME
        return Option(title, cost, code, Change(batch_scale=size / self.size, accumulate=passes))

    def _loop(self, size: int, passes: int) -> Code:
        was = f"  # was {self.size}"
        were = f"  # was {self._passes}" * (self._passes > 1)
        if under(self._trace, marks.TRAINER).any():
            return Code.of(
                "Give these to TrainingArguments.",
                f"per_device_train_batch_size = {size}{was}",
                f"gradient_accumulation_steps = {passes}{were}",
            )
        if under(self._trace, marks.LIGHTNING).any():
            return Code.of(
                "Give the first to the DataLoader, and the second to the Trainer.",
                f"batch_size = {size}{was}",
                f"accumulate_grad_batches = {passes}{were}",
            )
        return Code.of(
            self._where(size),
            f"batch_size = {size}{was}",
            "",
            f"def train_step(batches, loss_of):  # the loop's body, on {passes} at a time",
            "    for batch in batches:",
            "        (loss_of(batch) / len(batches)).backward()",
            "    optimizer.step()  # with any clipping, scheduler or GradScaler, as in your loop",
            "    optimizer.zero_grad()",
        )
