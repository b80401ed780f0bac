"""The findings as users see them. Each fix is replayed as `suggest()` replays it, so that both give
the same saving."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from memprof.analyses.dataframes import TEXT
from memprof.analyses.findings import KINDS, find_in
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.kind import Replay
from memprof.errors import EvidenceError
from memprof.inference import AllocationTable
from memprof.predict.advice.chunked_loss import chunked_loss
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.expandable_segments import expandable_segments
from memprof.predict.advice.fixes import fix_options
from memprof.predict.advice.optimizers import fused_optimizer
from memprof.predict.advice.option import Option
from memprof.trace import Evidence
from memprof.units import format_size

_DTYPES: dict[str, Any] = {"kind": TEXT, "bytes": "int64"}
_DTYPES |= dict.fromkeys(("source", "holder", "message", "fix"), TEXT)
# `suggest()` proposes these from the recording, with or without a finding.
_PROPOSED_FIXES = {
    Replay.CHUNKED_LOSS: chunked_loss,
    Replay.EXPANDABLE_SEGMENTS: expandable_segments,
    Replay.FUSED_OPTIMIZER: fused_optimizer,
}


class Checked(NamedTuple):
    kind: str
    finding: Finding
    saved: int | None  # how much the fix lowers the peak, or reserved memory; None if unknown

    @property
    def is_replayed_as_no_grad(self) -> bool:
        """Whether `saved` is that of `what_if(no_grad=True)`, which all such findings share."""
        return KINDS[self.kind].replay is Replay.NO_GRAD and not self.finding.release


def findings(table: AllocationTable, device: object = None) -> pd.DataFrame:
    context = FindingContext(table, device)
    return findings_table(context, check(context, find_in(context)))


def check(context: FindingContext, found: Sequence[tuple[str, Finding]]) -> list[Checked]:
    """Returns the findings with their savings, without those that prove not to matter."""
    checked = (
        Checked(*each, saved) for each, saved in zip(found, _savings(context, found), strict=True)
    )
    return [each for each in checked if _is_worth_showing(context, each)]


def _is_worth_showing(context: FindingContext, checked: Checked) -> bool:
    """A large finding stays even if its fix saves nothing alone, since it may with another."""
    kind, finding, saved = checked
    if saved is not None and context.is_significant(saved):
        return True
    is_fault = saved is None or KINDS[kind].keeps_small or context.is_large(finding.bytes)
    return bool(is_fault) and not finding.only_if_it_saves


def _savings(context: FindingContext, found: Sequence[tuple[str, Finding]]) -> Iterator[int | None]:
    """A window, and a trace without data flow, cannot be replayed. There a fix that only frees
    tensors sooner is applied to their lifetimes."""
    table = context.table
    can_replay = table.is_whole and table.trace.has(Evidence.TENSORS)
    if not can_replay or not any(KINDS[kind].can_replay(each) for kind, each in found):
        for _, each in found:
            is_simple = each.release and not each.release.is_replaced
            yield context.peak_reduction(each.release) if each.release and is_simple else None
        return
    evaluator = Evaluator(replace(table, rows=table.recorded), context.peak.device, None)
    for (kind, each), option in zip(found, fix_options(evaluator, found), strict=True):
        try:
            yield None if each.is_described else _replayed(evaluator, KINDS[kind].replay, option)
        except EvidenceError:
            yield None


def _replayed(evaluator: Evaluator, replay: Replay, option: Option | None) -> int | None:
    if propose := _PROPOSED_FIXES.get(replay):
        option = propose(evaluator)
    if option is None:
        return None
    before, after = evaluator.unchanged, evaluator.result(option)
    if replay is Replay.EXPANDABLE_SEGMENTS:
        return (before.reserved or 0) - (after.reserved or 0)
    return before.peak - after.peak


def findings_table(context: FindingContext, checked: Sequence[Checked]) -> pd.DataFrame:
    has_several_no_grad = sum(each.is_replayed_as_no_grad for each in checked) > 1
    rows = []
    for each in checked:
        found = each.finding
        fix = f"{found.fix} {_effect(context, each, has_several_no_grad)}".rstrip()
        rows.append((each.kind, found.bytes, found.source, found.holder, found.message, fix))
    dataframe = pd.DataFrame(rows, columns=list(_DTYPES), dtype=object).astype(_DTYPES)
    dataframe = dataframe.drop_duplicates()  # as when two models run one function
    return dataframe.sort_values("bytes", ascending=False, kind="stable", ignore_index=True)


def _effect(context: FindingContext, checked: Checked, has_several_no_grad: bool) -> str:
    kind, finding, saved = checked
    if saved is None:
        if finding.is_needed or not len(finding.rows):
            return ""
        at_peak = "" if context.at_peak[finding.rows].any() else ", but not at the peak"
        return f"That saves at most {format_size(finding.bytes)}{at_peak}."
    if not context.is_significant(saved):
        return "" if finding.leaked_per_step else "That alone would not lower the peak."
    if KINDS[kind].replay is Replay.EXPANDABLE_SEGMENTS:
        return f"That lowers the reserved memory by {format_size(saved)}."
    is_shared = has_several_no_grad and checked.is_replayed_as_no_grad
    subject = "With the other `no_grad` fixes, that" if is_shared else "That"
    more = " or more" if KINDS[kind].may_save_more else ""
    return f"{subject} lowers the peak by {format_size(saved)}{more}."
