"""Proposes fusing the optimizer, or replacing it with one that keeps less state."""

from memprof.graph.matching import ops_named, under
from memprof.graph.phases import OPTIMIZER
from memprof.inference import AllocationTable
from memprof.predict.advice.code import Code
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.option import Cost, Option, Proposal
from memprof.predict.change import Change
from memprof.predict.changes.optimizer import recorded_optimizers
from memprof.semantics import frames, optimizers, trace_patterns
from memprof.trace import Category


def propose_fusing(evaluator: Evaluator) -> Proposal:
    """The code switches the optimizer in place, so schedulers that refer to it keep working."""
    table, trace = evaluator.table, evaluator.table.trace
    recorded = recorded_optimizers(table)
    fusable = [each for each in recorded.values() if each and each.can_fuse]
    if not recorded or len(fusable) < len(recorded) or _has_complex_weights(table):
        return Proposal()
    in_update = table.run_index.phases.of_op == OPTIMIZER
    is_sparse = (ops_named(trace, optimizers.SPARSE_GRADIENT_OPS) & in_update).any()
    # Other libraries have classes with the same names, which do not take `fused`.
    files = "|".join(each.file for each in optimizers.OPTIMIZERS if each.can_fuse and each.file)
    if is_sparse or not under(trace, frames.FramePattern(files, "")).any():
        return Proposal()
    code = Code.of(
        "Run once, after creating each optimizer."
        + _trainer_hint(table, fusable[0].trainer_fused_name),
        "for group in optimizer.param_groups:",
        "    group.update(fused=True, foreach=False)",
        "optimizer.load_state_dict(optimizer.state_dict())  # moves any step counts to the device",
    )
    change = Change(fused_optimizer=True)
    return Proposal([Option("use the fused optimizer", Cost.FREE, code, change)])


def propose_replacements(evaluator: Evaluator) -> Proposal:
    """Proposes each optimizer whose record has a `replacement`, unless the run already uses it."""
    table, recorded = evaluator.table, recorded_optimizers(evaluator.table)
    has_state = table.labelled(Category.OPTIMIZER_STATE).any()
    is_wrapped = any(each and each.is_wrapper for each in recorded.values())
    if not recorded or not has_state or is_wrapped or _has_complex_weights(table):
        return Proposal()
    options = []
    for name, new in optimizers.predictable_optimizers().items():
        if new.replacement and new not in recorded.values():
            code = Code.of(
                "Run right after creating each optimizer, and before creating any scheduler. "
                + new.replacement.effect
                + _trainer_hint(table, new.replacement.trainer_name),
                *new.replacement.code,
                imports=("import torch",),
            )
            title = f"use {new.name} instead of {next(iter(recorded))}"
            options.append(Option(title, Cost.TRAINING, code, Change(optimizer=name)))
    return Proposal(options)


def _has_complex_weights(table: AllocationTable) -> bool:
    dtypes = table.rows.dtype[table.labelled(Category.PARAMETER)]
    return bool(table.strings.where(dtypes, lambda name: "complex" in name).any())


def _trainer_hint(table: AllocationTable, name: str | None) -> str:
    if name is None or not under(table.trace, trace_patterns.TRAINER).any():
        return ""
    return f' If Trainer creates the optimizer, pass optim="{name}" to TrainingArguments instead.'
