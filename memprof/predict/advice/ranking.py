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
from memprof.predict.advice import updates
from memprof.predict.advice.batches import Batches
from memprof.predict.advice.fixes import fixes
from memprof.predict.advice.layers import Layers
from memprof.predict.advice.notes import notes
from memprof.predict.advice.option import Option, together
from memprof.predict.advice.plan import largest_batch, plan
from memprof.predict.advice.trials import Trials
from memprof.predict.advice.unguessed import unguessed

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
    trials, findings = Trials(table, device, budget), find_all(table, device)
    free = list(
        _predictable(trials, [*fixes(trials.step, trials.names, findings), updates.fused(table)])
    )
    swap = next(_predictable(trials, [updates.smaller_state(table)]), None)
    layers, batches = Layers(trials), Batches(trials.step)

    singles = [*free, *batches.smaller()[:1], *filter(None, [swap])]
    singles += [layers.first(len(layers.names))] if layers.names else []
    shown = sorted(filter(trials.helps, singles), key=lambda o: (o.cost, trials.result(o).peak))
    if budget is not None and not table.has_failed:
        largest = largest_batch(trials, batches)
        shown += [largest] if largest and largest.change.batch_scale != 1 else []
        if not trials.fits(together([])):
            best = plan(trials, free, layers, batches, swap)
            shown = [best] * bool(best.code.blocks) + shown
    distinct = {each.effect: each for each in reversed(shown)}
    dataframe = _table(trials, [each for each in shown if distinct[each.effect] is each])
    dataframe.attrs["notes"] = [*notes(trials, shown), *unguessed(trials, findings)]
    return dataframe


def _predictable(trials: Trials, options: list[Option | None]) -> Iterator[Option]:
    for each in filter(None, options):
        with suppress(EvidenceError):  # each is offered only where the trace supports it
            trials.result(each)
            yield each


def _table(trials: Trials, options: list[Option]) -> pd.DataFrame:
    rows = [_row(trials, each) for each in options]
    dataframe = pd.DataFrame(
        {
            name: pd.Series([row[name] for row in rows], dtype=kind)
            for name, kind in _COLUMNS.items()
        }
    )
    if trials.budget is None:
        dataframe = dataframe.drop(columns="fits")
    elif trials.table.has_failed:
        dataframe["fits"] = dataframe["fits"].astype("boolean").mask(dataframe["fits"])
    return dataframe.assign(cost_ns=None) if trials.table.is_simulated else dataframe


def _row(trials: Trials, option: Option) -> dict[str, Any]:
    result = trials.result(option)
    return {
        **vars(option.change),
        "checkpoint": list(option.change.checkpoint) or None,
        "change": option.title,
        "peak_bytes": result.peak,
        "saved_bytes": trials.unchanged.peak - result.peak,
        "reserved_bytes": result.reserved,
        "cost": option.cost.name.lower(),
        "cost_ns": result.recomputed_ns,
        "fits": trials.fits(option),
        "code": str(trials.names.introducing(option.code)),
    }
