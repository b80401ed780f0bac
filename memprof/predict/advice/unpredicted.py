"""The note on changes to the operators themselves, such as a lower precision.

A replay cannot predict these, so the note gives only the bytes at the peak that each affects.
"""

from collections.abc import Iterator, Sequence

from memprof.analyses.findings import KINDS
from memprof.analyses.findings.context import Finding
from memprof.inference import alive_at
from memprof.predict.advice.evaluator import Evaluator
from memprof.trace import Category, Mask
from memprof.trace.columns import mask_of
from memprof.units import format_size

_MIN_SHARE_DIVISOR = 10  # a change is listed if it affects a tenth of the peak
_TRANSIENT = (Category.INPUT, Category.ACTIVATION, Category.AUTOGRAD_DETAIL)


def unpredicted_notes(
    evaluator: Evaluator, findings: Sequence[tuple[str, Finding]], predicted: Sequence[str] = ()
) -> list[str]:
    """`predicted` names the kinds of finding whose fix could be predicted after all."""
    findings = [each for each in findings if each[0] not in predicted]
    rows, peak = evaluator.table.rows, evaluator.peak
    at_peak = (rows.device == evaluator.device) & alive_at(rows, peak.time_ns)
    sizes = [
        (int(rows.bytes[own & at_peak].sum()), change, what)
        for change, what, own in _affected_rows(evaluator, findings, at_peak)
    ]
    parts = [
        f"{change} ({format_size(size)} of {what})"
        for size, change, what in sorted(sizes, reverse=True)
        if size * _MIN_SHARE_DIVISOR >= max(peak.bytes, 1)
    ]
    note = (
        f"Other changes, which are not predicted: {'; '.join(parts)}. To measure one, apply it and "
        "run `memprof simulate`."
    )
    return [note] * bool(parts)


def unreplayed_fix_notes(
    evaluator: Evaluator, findings: Sequence[tuple[str, Finding]]
) -> Iterator[str]:
    """Names each large finding whose fix has no row, as when only scans show a leak."""
    rows, peak = evaluator.table.rows, evaluator.peak
    for name, each in findings:
        kind, own = KINDS[name], rows.take(each.rows)
        size = int(own.bytes[alive_at(own, peak.time_ns)].sum())
        is_listed = kind.can_replay(each) or kind.unpredicted or each.is_needed
        if not is_listed and size * _MIN_SHARE_DIVISOR >= max(peak.bytes, 1):
            yield (
                f"The `{name}` finding takes {format_size(size)} of the peak. Its fix cannot be "
                "replayed, so it is not listed here. The summary and `findings()` give it."
            )


def _affected_rows(
    evaluator: Evaluator, findings: Sequence[tuple[str, Finding]], at_peak: Mask
) -> Iterator[tuple[str, str, Mask]]:
    """Yields each change, a name for the memory that it affects, and a mask of those rows."""
    table, rows = evaluator.table, evaluator.table.rows
    transient, weights = table.labelled(*_TRANSIENT), table.labelled(Category.PARAMETER)
    is_wide = table.strings.where(rows.dtype, ("float32", "float64").__contains__)
    is_narrow = table.strings.where(rows.dtype, ("float16", "bfloat16").__contains__)
    trained = mask_of(table.pairs.parameter, len(rows)) & weights
    if not (transient & is_narrow).any():
        yield "autocast to bfloat16", "full-precision activations", transient & is_wide
    yield (
        "bfloat16 or quantized weights",
        "frozen full-precision weights",
        (weights & is_wide & ~trained),
    )
    yield "shorter sequences or smaller images", "activations", transient
    if 2 * rows.bytes[trained & at_peak].sum() > rows.bytes[weights & at_peak].sum():
        updates = table.labelled(Category.OPTIMIZER_STATE) | mask_of(table.pairs.other, len(rows))
        yield "LoRA", "gradients and optimizer state", updates
    for kind, each in findings:
        if unpredicted_fix := KINDS[kind].unpredicted:
            yield *unpredicted_fix, mask_of(each.rows, len(rows))
