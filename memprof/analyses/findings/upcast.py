"""Logits or an upcast that are computed for every position, of which only a few are read."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import chains, phrases
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import holder_name
from memprof.analyses.findings.kind import FindingKind
from memprof.graph.matching import ops_named
from memprof.semantics.operators import CASTS, INDEXED_READS
from memprof.trace import Category, Ints, Mask
from memprof.trace.columns import mask_of, scatter_add
from memprof.trace.shapes import item_size, view_bytes
from memprof.units import format_size

_READ_DIVISOR = 8  # an eighth
_MIN_WIDENING = 4  # output size over input size, below which slicing earlier saves little


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    rows, run = context.rows, context.run
    read, readers = _bytes_read(context)
    is_wasted = unexplained & (read > 0) & (read * _READ_DIVISOR <= rows.bytes) & (rows.maker >= 0)
    is_wasted &= context.labelled(Category.ACTIVATION) & ~run.is_saved & (context.elements > 0)
    # A persistent lookup table is not waste: later passes read more of it.
    is_wasted &= ~(run.lifetimes.is_never_freed & context.is_read_in_later_pass)
    for own in context.groups(is_wasted, rows.frame, rows.op):
        shown = int(own[np.abs(rows.start[own] - context.peak.time_ns).argmin()])
        elements, ops = int(context.elements[shown]), [int(rows.maker[shown])]
        if not context.reads_weight[ops[0]]:
            # The tensors that lead to it shrink too, if nothing else reads them.
            is_followed = (context.elements == elements) & (readers == 1)
            ops += chains.upstream(context, ops[0], is_followed, context.reads_weight)
        heads = [op for op in ops if chains.widens(context, op, elements, _MIN_WIDENING)]
        casts = [op for op in ops if _upcasts(context, op)]
        if heads or casts:
            chain = np.flatnonzero(
                unexplained & chains.made_by(context, ops, []) & (rows.bytes >= elements)
            )
            size, verb = (
                context.peak_of(chain)[0] - int(read[shown]),
                "upcast" if casts else "computed",
            )
            message = (
                f"{phrases.origin(context, shown)} is {verb} in full, and only "
                f"{format_size(int(read[shown]))} of it is read."
            )
            fix, effect = _fix(context, heads, casts), phrases.saving_bound(context, chain, size)
            source = phrases.source(context, shown)
            alike = np.isin(context.site, context.site[chain]) & (rows.bytes >= elements)
            cut = np.flatnonzero(alike)
            kept = np.ceil(rows.bytes[cut] * (read[shown] / rows.bytes[shown])).astype(np.int64)
            release, holder = Release(cut, rows.start[cut], kept), holder_name(context, own)
            yield Finding(
                np.union1d(own, chain), size, source, holder, message, fix, effect, release
            )


def _fix(context: FindingContext, heads: list[int], casts: list[int]) -> str:
    frame = int(context.trace.ops.frame[(heads or casts)[-1]])
    step = "the head" if heads else "the cast"
    place = f" at {source}" if (source := phrases.source_at(context, frame)) else ""
    hint = (
        " (in transformers, `logits_to_keep=1`)"
        if heads and phrases.is_in_library(context, frame)
        else ""
    )
    return f"Take the slice before {step}{place}{hint}."


def _bytes_read(context: FindingContext) -> tuple[Ints, Ints]:
    """Returns the bytes read from each allocation, and the number of operators that read it. An
    operator that allocates and writes nothing only takes a view, and an indexing operator reads
    only as much as it returns."""
    trace, uses, count = context.trace, context.trace.uses, len(context.rows)
    results = scatter_add(
        trace.allocations.op,
        trace.allocations.bytes * ~context.run.lifetimes.is_scratch,
        len(trace.ops),
    )
    computes = mask_of(np.append(trace.allocations.op, uses.op[uses.writes > 0]), len(trace.ops))
    given = view_bytes(context.strings, uses.shape, uses.dtype)
    given = np.where(
        ops_named(trace, INDEXED_READS)[uses.op], np.minimum(given, results[uses.op]), given
    )
    counts = computes[uses.op] & (uses.writes == 0)
    return scatter_add(uses.allocation, given * counts, count), scatter_add(
        uses.allocation, counts, count
    )


def _upcasts(context: FindingContext, op: int) -> bool:
    given, text = chains.first_input(context, op), context.strings.text
    if given is None or not CASTS.match(text(context.trace.ops.name[op]) or ""):
        return False
    made = context.rows.bytes[context.rows.maker == op].max(initial=0)
    return bool(
        made >= 2 * context.elements[given] * item_size(text(context.rows.dtype[given]) or "")
    )


KIND = FindingKind("upcast", find, title="compute only the slice that is read")
