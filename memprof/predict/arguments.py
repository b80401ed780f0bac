"""The arguments of `what_if`: one record for each, in the order of its signature."""

import operator
from functools import partial
from numbers import Integral, Real
from typing import Any

from memprof.errors import InputError
from memprof.predict.advice.batches import propose_batches
from memprof.predict.advice.checkpointing import propose_checkpointing
from memprof.predict.advice.optimizers import propose_fusing, propose_replacements
from memprof.predict.change import Advice, Argument, Stage, register
from memprof.predict.changes.accumulate import accumulate
from memprof.predict.changes.batch import scale_batch
from memprof.predict.changes.checkpoint import checkpoint
from memprof.predict.changes.no_grad import drop_graphs
from memprof.predict.changes.optimizer import fuse, swap_optimizer
from memprof.predict.changes.reduction_scratch import rescale_reduction_scratch
from memprof.predict.changes.shard import shard
from memprof.semantics.optimizers import predictable_optimizers

_MAX_VALUE = 10**6


def _parse_patterns(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    patterns = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InputError(
            f"checkpoint takes a glob such as 'model.layers.*', or a list of them, "
            f"not {value!r:.60}."
        )
    return patterns


def _parse_scale(value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) <= _MAX_VALUE:
        raise InputError(
            f"batch_scale is the new batch size divided by the recorded one, above 0 and up to "
            f"{_MAX_VALUE:,}, not {value!r}."
        )
    return float(value)


def _parse_count(meaning: str, value: Any) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or not 1 <= int(value) <= _MAX_VALUE:
        raise InputError(f"{meaning}: a whole number from 1 to {_MAX_VALUE:,}, not {value!r:.60}.")
    return int(value)


def _parse_optimizer(name: Any) -> str | None:
    if name is None:
        return None
    known = predictable_optimizers()
    if not isinstance(name, str) or name.lower() not in known:
        raise InputError(
            f"optimizer is one of {', '.join(map(repr, known))}, not {name!r:.60}. For any "
            "other, change the script and run `memprof simulate`."
        )
    return name.lower()


def _fusing_conflict(name: str, is_fused: bool) -> str | None:
    if is_fused and not predictable_optimizers()[name].can_fuse:
        return f"torch.optim has no fused {name}. Leave fused_optimizer out."
    return None


register(
    Argument(
        "checkpoint",
        default=(),
        parse=_parse_patterns,
        apply={Stage.LIFETIMES: checkpoint},
        combine=operator.add,
        format=lambda patterns: str(list(patterns)),
        advice=Advice(
            "object", propose_checkpointing, plan_order=1, to_cell=lambda names: list(names) or None
        ),
    ),
    Argument(
        "batch_scale",
        default=1.0,
        parse=_parse_scale,
        apply={Stage.SIZES: scale_batch, Stage.KERNEL_SCRATCH: rescale_reduction_scratch},
        combine=operator.mul,
        format="{:g}".format,
        advice=Advice("float64", propose_batches, plan_order=2),
    ),
    Argument(
        "fused_optimizer",
        default=False,
        parse=bool,
        # With another optimizer, `swap_optimizer` does the fusing.
        apply={Stage.OPTIMIZER: lambda step, _, optimizer: step if optimizer else fuse(step)},
        also_reads=("optimizer",),
        advice=Advice("bool", propose_fusing),
    ),
    Argument(
        "accumulate",
        default=1,
        parse=partial(_parse_count, "accumulate is the number of micro-batches in a step"),
        apply={Stage.PASSES: accumulate},
        # `propose_batches` sets it. That code runs each pass in a function, so no variable holds a
        # tensor into the next pass.
        advice=Advice("int64", has_caveats=False),
    ),
    Argument(
        "optimizer",
        default=None,
        parse=_parse_optimizer,
        apply={Stage.OPTIMIZER: swap_optimizer},
        also_reads=("fused_optimizer",),
        conflict=_fusing_conflict,
        advice=Advice("object", propose_replacements, plan_order=3),
    ),
    Argument(
        "no_grad",
        default=False,
        parse=bool,
        apply={Stage.GRAPHS: lambda step, _: drop_graphs(step)},
        advice=Advice("bool"),  # the fix for a `no_grad` finding sets it
    ),
    Argument(
        "shard",
        default=1,
        parse=partial(_parse_count, "shard is the number of ranks"),
        apply={Stage.SHARDING: shard},
    ),
)
