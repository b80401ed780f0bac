"""Options for the optimizer."""

from memprof.graph.matching import ops_named, under
from memprof.graph.phases import OPTIMIZER
from memprof.inference import AllocationTable
from memprof.predict.advice.code import Code
from memprof.predict.advice.option import Cost, Option
from memprof.predict.change import Change
from memprof.predict.changes.optimizer import recorded_optimizers
from memprof.semantics import marks, optimizers
from memprof.trace import Category


def fused(table: AllocationTable) -> Option | None:
    """The optimizer is switched in place, so whatever refers to it goes on working."""
    trace, names = table.trace, recorded_optimizers(table)
    in_update = table.run_index.phases.of_op == OPTIMIZER
    is_sparse = (ops_named(trace, optimizers.ON_SPARSE_GRADIENTS) & in_update).any()
    is_torchs = under(trace, optimizers.FUSABLE_CODE).any()
    if not names or set(names) - set(optimizers.FUSABLE) or not is_torchs:
        return None
    if is_sparse or _has_complex_weights(table):
        return None
    code = Code.of(
        "Once, after each optimizer is made." + _with_trainer(table, "adamw_torch_fused"),
        "for group in optimizer.param_groups:",
        "    group.update(fused=True, foreach=False)",
        "optimizer.load_state_dict(optimizer.state_dict())  # moves any step counts to the device",
    )
    return Option("use the fused optimizer", Cost.FREE, code, Change(fused_optimizer=True))


def smaller_state(table: AllocationTable) -> Option | None:
    names = recorded_optimizers(table)
    has_state = table.labelled(Category.OPTIMIZER_STATE).any()
    if _has_complex_weights(table) or not names or not has_state:
        return None
    if {"Adafactor", optimizers.SHARDING} & set(names):
        return None
    code = Code.of(
        "Right after each optimizer is made, before any scheduler. Adafactor has no momentum to "
        "cycle, and its steps are relative to the weights, so tune `lr` again."
        + _with_trainer(table, "adafactor"),
        "optimizer = torch.optim.Adafactor(",
        '    {key: value for key, value in group.items() if key not in ("eps", "foreach")}',
        "    for group in optimizer.param_groups",
        ")",
        imports=("import torch",),
    )
    return Option(
        f"use Adafactor for {names[0]}", Cost.TRAINING, code, Change(optimizer="adafactor")
    )


def _has_complex_weights(table: AllocationTable) -> bool:
    dtypes = table.rows.dtype[table.labelled(Category.PARAMETER)]
    return bool(table.strings.where(dtypes, lambda name: "complex" in name).any())


def _with_trainer(table: AllocationTable, name: str) -> str:
    is_used = bool(under(table.trace, marks.TRAINER).any())
    return f' If Trainer makes it, give TrainingArguments optim="{name}" instead.' * is_used
