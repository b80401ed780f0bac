"""Builds the table of suggestions: the plan for a budget, and then single options by cost."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from memprof.analyses.dataframes import TEXT
from memprof.analyses.evidence import require_flow
from memprof.analyses.findings import KINDS, find_all
from memprof.analyses.findings.kind import Replay
from memprof.analyses.notes import rank_notes
from memprof.errors import EvidenceError
from memprof.inference import AllocationTable
from memprof.predict.advice.chunked_loss import chunked_loss
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.expandable_segments import expandable_segments
from memprof.predict.advice.fixes import fix_options
from memprof.predict.advice.notes import notes
from memprof.predict.advice.option import NO_CHANGE, Option, Proposal
from memprof.predict.advice.plan import plan
from memprof.predict.advice.unpredicted import unpredicted_notes, unreplayed_fix_notes
from memprof.predict.change import ARGUMENTS, Advice
from memprof.predict.left_out_workspaces import workspace_notes
from memprof.trace import Note


def suggest(table: AllocationTable, budget: int | None, device: object = None) -> pd.DataFrame:
    """Returns a row for each suggestion. Notes on the whole table are in `attrs["notes"]`."""
    require_flow(table, "A suggestion")
    simulation = table.trace.simulation
    if budget is None and simulation and not simulation.fits and str(device) != "cpu":
        budget = simulation.memory
    evaluator, findings = Evaluator(table, device, budget), find_all(table, device)
    fixes = {each.effect: each for each in fix_options(evaluator, findings) if each}
    free = [each for each in fixes.values() if _can_predict(evaluator, [each])]
    setting, chunking = expandable_segments(evaluator), chunked_loss(evaluator)
    # It takes the most editing, so it gets a row of its own only where the logits are a finding.
    logits = [kind for kind, _ in findings if KINDS[kind].replay is Replay.CHUNKED_LOSS]
    proposals = [Proposal([chunking] if chunking else [], len(logits)), *_proposals(evaluator)]

    def rank(option: Option) -> tuple[int, int, int]:
        result = evaluator.result(option)
        return option.cost, result.peak, result.recomputed_ns

    singles = [*free, *(option for each in proposals for option in each.listed)]
    singles += [setting] if setting else []
    shown = sorted(filter(evaluator.helps, singles), key=rank)
    has_plan = False
    if budget is not None and not table.has_failed:
        shown += filter(None, (each.for_budget() for each in proposals if each.for_budget))
        if not evaluator.fits(NO_CHANGE):
            best = plan(evaluator, free, proposals, setting)
            has_plan = bool(best.code.blocks)
            shown = [best] * has_plan + shown
    distinct = {each.effect: each for each in reversed(shown)}
    dataframe = _table(evaluator, [each for each in shown if distinct[each.effect] is each])
    unpredicted = unpredicted_notes(evaluator, findings, predicted=logits if chunking else [])
    bounds = [each for each in workspace_notes(table) if each.device == evaluator.peak.device]
    first = [*map(Note, unreplayed_fix_notes(evaluator, findings)), *bounds]
    ranked = rank_notes([*first, *notes(evaluator, shown, unpredicted)], evaluator.peak.device)
    dataframe.attrs.update(ranked.items())
    dataframe.attrs["reserved_bytes"] = evaluator.unchanged.reserved
    dataframe.attrs["has_plan"] = has_plan  # as its first row
    dataframe.attrs["peaks_are_lower_bounds"] = bool(bounds)
    return dataframe


def _advice() -> dict[str, Advice]:
    return {name: each.advice for name, each in ARGUMENTS.items() if each.advice}


def _proposals(evaluator: Evaluator) -> Iterator[Proposal]:
    """Yields the proposals that this trace has the evidence for, in `plan_order`."""
    for advice in sorted(_advice().values(), key=lambda each: each.plan_order):
        with suppress(EvidenceError):
            proposal = advice.propose(evaluator) if advice.propose else Proposal()
            if _can_predict(evaluator, proposal.listed):
                yield proposal


def _can_predict(evaluator: Evaluator, options: Sequence[Option]) -> bool:
    try:
        for each in options:
            evaluator.result(each)
    except EvidenceError:
        return False
    return True


def _table(evaluator: Evaluator, options: list[Option]) -> pd.DataFrame:
    dtypes: dict[str, Any] = {
        "change": TEXT,
        "peak_bytes": "int64",
        "saved_bytes": "int64",
        "cost_ns": "int64",
        "fits": "bool",
        "code": TEXT,
        **{name: advice.dtype for name, advice in _advice().items()},
        "cost": TEXT,
        "reserved_bytes": "Int64",
    }
    rows = [_row(evaluator, each) for each in options]
    dataframe = pd.DataFrame(
        {name: pd.Series([row[name] for row in rows], dtype=kind) for name, kind in dtypes.items()}
    )
    if evaluator.budget is None:
        dataframe = dataframe.drop(columns="fits")
    elif any(unknown := [not evaluator.is_certain(each) for each in options]):
        dataframe["fits"] = dataframe["fits"].astype("boolean").mask(pd.Series(unknown))
    return dataframe.assign(cost_ns=None) if evaluator.table.is_simulated else dataframe


def _row(evaluator: Evaluator, option: Option) -> dict[str, Any]:
    result = evaluator.result(option)
    return {
        **{name: advice.to_cell(option.change[name]) for name, advice in _advice().items()},
        "change": option.title,
        "peak_bytes": result.peak,
        "saved_bytes": evaluator.unchanged.peak - result.peak,
        "reserved_bytes": result.reserved,
        "cost": option.cost.name.lower(),
        "cost_ns": result.recomputed_ns,
        "fits": evaluator.fits(option),
        "code": str(evaluator.names.with_model_comment(option.code)),
    }
