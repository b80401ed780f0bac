"""The table of suggestions: any plan, then what is free, what costs time, what changes training."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd

from memprof.analyses.dataframes import TEXT
from memprof.analyses.evidence import require_flow
from memprof.analyses.findings import find_all
from memprof.errors import EvidenceError
from memprof.inference import AllocationTable
from memprof.predict.advice import optimizers
from memprof.predict.advice.batches import BatchOptions
from memprof.predict.advice.checkpointing import CheckpointOptions
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.fixes import fixes
from memprof.predict.advice.notes import notes
from memprof.predict.advice.option import Option, combine_options
from memprof.predict.advice.plan import largest_batch, plan
from memprof.predict.advice.unpredicted import unpredicted_notes

_COLUMNS: dict[str, Any] = {
    "change": TEXT,
    "peak_bytes": "int64",
    "saved_bytes": "int64",
    "cost_ns": "int64",
    "fits": "bool",
    "code": TEXT,
    "checkpoint": "object",
    "batch_scale": "float64",
    "fused_optimizer": "bool",
    "accumulate": "int64",
    "optimizer": "object",
    "no_grad": "bool",
    "cost": TEXT,
    "reserved_bytes": "Int64",
}


def suggest(table: AllocationTable, budget: int | None, device: object = None) -> pd.DataFrame:
    """What no row says is in its `attrs["notes"]`."""
    require_flow(table, "A suggestion")
    simulation = table.trace.simulation
    if budget is None and simulation and not simulation.fits and str(device) != "cpu":
        budget = simulation.memory
    evaluator, findings = Evaluator(table, device, budget), find_all(table, device)
    free = list(
        _predictable(
            evaluator, [*fixes(evaluator.step, evaluator.names, findings), optimizers.fused(table)]
        )
    )
    swap = next(_predictable(evaluator, [optimizers.smaller_state(table)]), None)
    layers, batches = CheckpointOptions(evaluator), BatchOptions(evaluator.step)

    singles = [*free, *batches.smaller()[:1], *filter(None, [swap])]
    singles += [layers.first(len(layers.names))] if layers.names else []
    shown = sorted(
        filter(evaluator.helps, singles), key=lambda o: (o.cost, evaluator.result(o).peak)
    )
    if budget is not None and not table.has_failed:
        largest = largest_batch(evaluator, batches)
        shown += [largest] if largest and largest.change.batch_scale != 1 else []
        if not evaluator.fits(combine_options([])):
            best = plan(evaluator, free, layers, batches, swap)
            shown = [best] * bool(best.code.blocks) + shown
    distinct = {each.effect: each for each in reversed(shown)}
    dataframe = _table(evaluator, [each for each in shown if distinct[each.effect] is each])
    dataframe.attrs["notes"] = [*notes(evaluator, shown), *unpredicted_notes(evaluator, findings)]
    return dataframe


def _predictable(evaluator: Evaluator, options: list[Option | None]) -> Iterator[Option]:
    for each in filter(None, options):
        with suppress(EvidenceError):  # each is offered only where the trace supports it
            evaluator.result(each)
            yield each


def _table(evaluator: Evaluator, options: list[Option]) -> pd.DataFrame:
    rows = [_row(evaluator, each) for each in options]
    dataframe = pd.DataFrame(
        {
            name: pd.Series([row[name] for row in rows], dtype=kind)
            for name, kind in _COLUMNS.items()
        }
    )
    if evaluator.budget is None:
        dataframe = dataframe.drop(columns="fits")
    elif evaluator.table.has_failed:
        dataframe["fits"] = dataframe["fits"].astype("boolean").mask(dataframe["fits"])
    return dataframe.assign(cost_ns=None) if evaluator.table.is_simulated else dataframe


def _row(evaluator: Evaluator, option: Option) -> dict[str, Any]:
    result = evaluator.result(option)
    return {
        **vars(option.change),
        "checkpoint": list(option.change.checkpoint) or None,
        "change": option.title,
        "peak_bytes": result.peak,
        "saved_bytes": evaluator.unchanged.peak - result.peak,
        "reserved_bytes": result.reserved,
        "cost": option.cost.name.lower(),
        "cost_ns": result.recomputed_ns,
        "fits": evaluator.fits(option),
        "code": str(evaluator.names.with_model_comment(option.code)),
    }
