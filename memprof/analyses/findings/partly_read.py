"""Is only a small part of a tensor ever read?

Logits and upcasts are the kind `upcast`, whose fix is known and is replayed. Any other result, and
any persistent tensor, is `partly_read`.
"""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import chains, phrases, reads
from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import holder_keys, holder_name, main_holder
from memprof.analyses.findings.kind import FindingKind
from memprof.graph.matching import ops_named
from memprof.semantics.operators import (
    ANY_PRODUCT,
    ANY_SOFTMAX,
    CASTS,
    DIAGONALS,
    FACTORIES,
    INDEXED_READS,
    MIXES_POSITIONS,
)
from memprof.trace import NONE, Category, Ints, Mask
from memprof.trace.columns import group_ids, scatter_add, scatter_max
from memprof.trace.shapes import item_size, parse_shape, view_bytes
from memprof.units import format_size

_READ_DIVISOR = 8  # an eighth
_MIN_WIDENING = 4  # output size over input size, below which slicing earlier saves little


class _Results:
    """The operators' results of which little is read, in groups by the line that makes them."""

    def __init__(self, context: FindingContext, unexplained: Mask) -> None:
        rows, run, uses = context.rows, context.run, context.trace.uses
        self._context, self._unexplained = context, unexplained
        by_use = reads.bytes_read(context)
        self.read = scatter_add(uses.allocation, by_use * (uses.writes == 0), len(rows))
        self._readers = scatter_add(uses.allocation, by_use > 0, len(rows))
        is_wasted = unexplained & (self.read > 0) & (self.read * _READ_DIVISOR <= rows.bytes)
        is_wasted &= (rows.maker >= 0) & ~run.is_saved
        is_wasted &= 2 * view_bytes(context.strings, rows.shape, rows.dtype) > rows.bytes
        is_wasted &= context.labelled(Category.ACTIVATION, Category.TEMPORARY, Category.UNKNOWN)
        # The rest of a result that outlives the recording may be read later.
        is_wasted &= ~(run.lifetimes.is_never_freed & context.is_read_in_later_pass)
        self.groups = context.groups(is_wasted, rows.frame, rows.op)

    def nearest_to_peak(self, own: Ints) -> int:
        context = self._context
        distance = np.abs(context.rows.start[own] - context.peak.time_ns)
        return int(own[(distance * ~context.at_peak[own]).argmin()])

    def chain(self, shown: int) -> tuple[list[int], Ints]:
        """Returns the operators that lead to a result and their results, which shrink with it
        because nothing else reads them."""
        context = self._context
        elements, ops = int(context.elements[shown]), [int(context.rows.maker[shown])]
        if not context.reads_weight[ops[0]]:
            is_followed = (context.elements == elements) & (self._readers == 1)
            ops += chains.upstream(context, ops[0], is_followed, context.reads_weight)
        is_made = chains.made_by(context, ops, []) & (context.rows.bytes >= elements)
        return ops, np.flatnonzero(self._unexplained & is_made)


def find_upcasts(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    rows, results = context.rows, _Results(context, unexplained)
    for own in results.groups:
        shown = results.nearest_to_peak(own)
        elements, read = int(context.elements[shown]), int(results.read[shown])
        ops, chain = results.chain(shown)
        heads = [op for op in ops if chains.widens(context, op, elements, _MIN_WIDENING)]
        casts = [op for op in ops if _upcasts(context, op)]
        is_positionwise = ops_named(context.trace, ANY_PRODUCT)[heads].all()
        is_positionwise &= not ops_named(context.trace, MIXES_POSITIONS)[ops].any()
        if not (heads or casts) or not is_positionwise or not _reads_whole_rows(context, shown):
            continue
        line, _ = group_ids(rows.source, rows.op, rows.bytes >= elements)
        cut = np.flatnonzero(np.isin(line, line[chain]))
        kept = np.ceil(rows.bytes[cut] * (read / rows.bytes[shown])).astype(np.int64)
        yield Finding(
            np.union1d(own, chain),
            context.peak_of(chain)[0] - read,
            phrases.source(context, shown),
            holder_name(context, own),
            _result_message(context, shown, read, "upcast" if casts else "computed"),
            _slice_first(context, heads, casts),
            release=Release(cut, rows.start[cut], kept, is_replaced=True),
        )


def _reads_whole_rows(context: FindingContext, row: int) -> bool:
    """Whether every read keeps the last axis. Only then can the slice be taken before a layer."""
    trace, strings = context.trace, context.strings
    uses = trace.uses.take((trace.uses.allocation == row) & context.computes[trace.uses.op])
    is_indexed = ops_named(trace, INDEXED_READS)[uses.op]
    results = context.rows.shape[np.isin(context.rows.maker, uses.op[is_indexed])]
    shapes = strings.decode(np.append(uses.shape[~is_indexed], results[results >= 0]))
    width = parse_shape(strings.texts[context.rows.shape[row]])[-1:]
    return bool(shapes) and all(parse_shape(each or "")[-1:] == width for each in shapes)


def find_others(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    yield from _preallocated(context, unexplained)
    yield from _other_results(context, unexplained)
    yield from _persistent(context, unexplained)


def _preallocated(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """Yields the tensors that are allocated for much more than is ever written into them."""
    rows, uses, run = context.rows, context.trace.uses, context.run
    is_blank = (
        unexplained & context.at_peak & run.usage.made_by(ops_named(context.trace, FACTORIES))
    )
    if not context.is_large(context.size(np.flatnonzero(is_blank))):
        return
    by_use = reads.bytes_read(context)
    written = scatter_add(uses.allocation, by_use * (uses.writes > 0), len(rows))
    widest = scatter_max(uses.allocation, by_use, len(rows), 0)
    is_sparse = (
        is_blank & (written > 0) & (np.maximum(written, widest) * _READ_DIVISOR <= rows.bytes)
    )
    is_sparse &= ~run.lifetimes.is_never_freed | (not context.trains)  # else it may be filling
    for own in context.groups(is_sparse, rows.source):
        used, shown = int(written[own].sum()), context.representative(own)
        if context.is_large(size := context.size(own) - used):
            message = (
                f"Only {format_size(used)} is written into "
                f"{phrases.describe_group(context, own, shown)}."
            )
            fix = "If nothing later needs more, allocate only as much as is used."
            source, holder = phrases.source(context, shown), holder_name(context, own)
            unexplained[own] = False
            yield Finding(own, size, source, holder, message, fix)


def _other_results(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """A layer such as an LSTM needs every position to compute the last, so it is left out."""
    results, trace = _Results(context, unexplained), context.trace
    mixes = ops_named(trace, MIXES_POSITIONS)
    for own in results.groups:
        shown = results.nearest_to_peak(own)
        ops, chain = results.chain(shown)
        read = int(results.read[shown])
        size = context.size(chain[context.at_peak[chain]]) - read
        if not context.is_large(size) or mixes[ops[0]] or context.reads_weight[ops[0]]:
            continue
        fix = "Select from the inputs first, so that only the part that is read is computed."
        takes_diagonal = ops_named(trace, DIAGONALS)[trace.uses.op[trace.uses.allocation == shown]]
        if takes_diagonal.any() and ops_named(trace, ANY_PRODUCT)[ops].any():
            fix = "Only the diagonal is used, and that of `a @ b.T` is `(a * b).sum(-1)`."
        elif ops_named(trace, ANY_SOFTMAX)[ops[0]]:
            fix = (
                "Gather from the logits, and subtract their `logsumexp`, a chunk of rows at a time."
            )
        yield Finding(
            np.union1d(own, chain),
            size,
            phrases.source(context, shown),
            holder_name(context, own),
            _result_message(context, shown, read, "computed"),
            fix,
        )


def _result_message(context: FindingContext, shown: int, read: int, verb: str) -> str:
    origin = phrases.origin(context, shown)
    return f"{origin} is {verb} in full, and only {format_size(read)} of it is read."


def _slice_first(context: FindingContext, heads: list[int], casts: list[int]) -> str:
    frame = int(context.trace.ops.frame[(heads or casts)[-1]])
    step = "the head" if heads else "the cast"
    place = f" at {source}" if (source := phrases.source_at(context, frame)) else ""
    is_library_head = heads and phrases.is_in_library(context, frame)
    hint = " (in transformers, `logits_to_keep=1`)" if is_library_head else ""
    return f"Take the slice before {step}{place}{hint}."


def _upcasts(context: FindingContext, op: int) -> bool:
    given, text = chains.first_input(context, op), context.strings.text
    if given is None or not CASTS.match(text(context.trace.ops.name[op]) or ""):
        return False
    made = context.rows.bytes[context.rows.maker == op].max(initial=0)
    return bool(
        made >= 2 * context.elements[given] * item_size(text(context.rows.dtype[given]) or "")
    )


def _persistent(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """The trace does not say where a slice starts. So a table that is sliced is told from a dataset
    by its label, or by being a boolean mask that is cut along two axes. A dataset matters only on
    an accelerator, from which it can be moved."""
    rows, uses = context.rows, context.trace.uses
    is_wasted = unexplained & context.at_peak & context.run.lifetimes.is_persistent
    is_wasted &= context.labelled(Category.BUFFER, Category.INPUT, Category.UNKNOWN)
    if not context.is_large(context.size(np.flatnonzero(is_wasted))):
        return
    by_use = reads.bytes_read(context)
    read = reads.most_in_an_iteration(context, by_use)
    is_wasted &= (read > 0) & (read * _READ_DIVISOR <= rows.bytes)
    if not is_wasted.any():
        return
    is_read = by_use > 0
    last_read = scatter_max(uses.allocation[is_read], np.flatnonzero(is_read), len(rows))
    is_indexed = context.run.usage.used_by(ops_named(context.trace, INDEXED_READS))
    is_filled = context.run.usage.used_in((uses.writes > 0) & (rows.maker[uses.allocation] == NONE))
    for own in context.groups(is_wasted, holder_keys(context, rows.hold), rows.category):
        shown, size = context.representative(own), context.size(own) - int(read[own].sum())
        use = int(last_read[shown])
        is_mask = context.strings.text(rows.dtype[shown]) == "bool" and _is_corner(
            context, shown, use
        )
        is_table = context.labelled(Category.BUFFER)[shown] or is_mask
        if is_table and not (is_indexed | is_filled)[shown]:
            fix = "If no later input needs more, make it only as large as the part that is used"
            fix += ", or let the layers share one." if len(own) > 1 else "."
        elif context.peak.device != "cpu":
            fix = "Keep it on the CPU, and move only each step's part to the device."
        else:
            continue
        if not context.is_large(size):
            continue
        holder, frame = main_holder(context, own), int(context.run.places.op_frame[uses.op[use]])
        place = f", at {line}" if (line := phrases.line(context, frame)) else ""
        message = (
            f"{holder.subject if holder else 'Something'} holds "
            f"{phrases.describe_group(context, own, shown)}, of which a step reads only "
            f"{format_size(int(read[own].sum()))}{place}."
        )
        source = phrases.source(context, shown) or phrases.source_at(context, frame)
        yield Finding(own, size, source, holder and holder.name, message, fix)


def _is_corner(context: FindingContext, row: int, use: int) -> bool:
    """Whether a use is shorter than the tensor along each of its last two axes."""
    whole, part = (
        parse_shape(context.strings.text(code) or "")[-2:]
        for code in (context.rows.shape[row], context.trace.uses.shape[use])
    )
    return len(whole) == len(part) == 2 and all(1 < a < b for a, b in zip(part, whole, strict=True))


UPCAST = FindingKind("upcast", find_upcasts, title="compute only the slice that is read")
KIND = FindingKind(
    "partly_read", find_others, unpredicted=("smaller tensors", "tensors that are read in part")
)
