"""`Change`: the arguments of `what_if`, checked, and the order in which they are applied."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import prod
from numbers import Integral, Real
from typing import Any

from memprof.errors import InputError
from memprof.predict.changes.accumulate import accumulate
from memprof.predict.changes.batch import scale_batch
from memprof.predict.changes.checkpoint import checkpoint
from memprof.predict.changes.no_grad import drop_graphs
from memprof.predict.changes.optimizer import fuse, swap_optimizer
from memprof.predict.changes.reduction_scratch import rescale_reduction_scratch
from memprof.predict.changes.shard import shard
from memprof.predict.step import Step
from memprof.semantics.updates import OPTIMIZERS

_LARGEST = 10**6


@dataclass(frozen=True)
class Change:
    checkpoint: tuple[str, ...] = ()
    batch_scale: float = 1.0
    fused_optimizer: bool = False
    accumulate: int = 1
    optimizer: str | None = None
    no_grad: bool = False
    shard: int = 1

    def __post_init__(self) -> None:
        if self.fused_optimizer and self.optimizer and not OPTIMIZERS[self.optimizer].can_fuse:
            raise InputError(
                f"torch.optim has no fused {self.optimizer}. Leave fused_optimizer out."
            )

    @classmethod
    def of(
        cls,
        checkpoint: Any = None,
        batch_scale: Any = 1,
        fused_optimizer: Any = False,
        accumulate: Any = 1,
        optimizer: Any = None,
        no_grad: Any = False,
        shard: Any = 1,
    ) -> "Change":
        patterns = checkpoint if isinstance(checkpoint, list | tuple | set) else [checkpoint]
        patterns = [] if checkpoint is None else list(patterns)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise InputError(
                f"checkpoint takes a glob such as 'model.layers.*', or a list of them, "
                f"not {checkpoint!r:.60}."
            )
        if not isinstance(batch_scale, Real) or not 0 < float(batch_scale) <= _LARGEST:
            raise InputError(
                f"batch_scale is the new batch over the recorded one, above 0 and up to "
                f"{_LARGEST:,}, not {batch_scale!r}."
            )
        return cls(
            tuple(patterns),
            float(batch_scale),
            bool(fused_optimizer),
            _count(accumulate, "accumulate is the number of passes in a step"),
            _optimizer(optimizer),
            bool(no_grad),
            _count(shard, "shard is the number of ranks"),
        )

    @classmethod
    def combine(cls, changes: Sequence["Change"]) -> "Change":
        """Patterns add up and scales multiply. Of any other argument, the last one given holds."""
        given = {name: value for each in changes for name, value in each.arguments().items()}
        given["checkpoint"] = tuple(pattern for each in changes for pattern in each.checkpoint)
        given["batch_scale"] = prod((each.batch_scale for each in changes), start=1.0)
        return cls(**given)

    def arguments(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value != each.default}

    def apply(self, step: Step) -> Step:
        """Sizes come first, and the passes are repeated last, with all that was done to them."""
        if self.batch_scale != 1:
            step = scale_batch(step, self.batch_scale)
        if self.no_grad:
            step = drop_graphs(step)
        if self.checkpoint:
            step = checkpoint(step, self.checkpoint)
        if self.batch_scale != 1:
            step = rescale_reduction_scratch(step, self.batch_scale)
        if self.shard > 1:
            step = shard(step, self.shard)
        if self.optimizer:
            step = swap_optimizer(step, self.optimizer, self.fused_optimizer)
        elif self.fused_optimizer:
            step = fuse(step)
        return accumulate(step, self.accumulate) if self.accumulate > 1 else step

    def __str__(self) -> str:
        spelled = {"checkpoint": list(self.checkpoint), "batch_scale": f"{self.batch_scale:g}"}
        parts = (f"{name}={spelled.get(name, repr(v))}" for name, v in self.arguments().items())
        return ", ".join(parts) or "no change"


def _count(value: Any, meaning: str) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or not 1 <= int(value) <= _LARGEST:
        raise InputError(f"{meaning}: a whole number from 1 to {_LARGEST:,}, not {value!r:.60}.")
    return int(value)


def _optimizer(name: Any) -> str | None:
    if name is None:
        return None
    key = {"adamw": "adam"}.get(name.lower(), name.lower()) if isinstance(name, str) else None
    if key not in OPTIMIZERS:
        raise InputError(
            f"optimizer is one of {', '.join(map(repr, OPTIMIZERS))}, not {name!r:.60}. For any "
            "other, change the script and run `memprof simulate`."
        )
    return key
