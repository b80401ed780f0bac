"""A key-value cache. It is no mistake, but it looks like a leak, and its cost can be planned."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from memprof.analyses.findings import words
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.holding import name_of
from memprof.analyses.leaks import turns_outlived
from memprof.graph.matching import ops_named
from memprof.inference import alive_at, level_at
from memprof.semantics.marks import KEY_VALUE_CACHE
from memprof.semantics.operators import ANY_PRODUCT, FUSED_ATTENTION, JOINS, MOVES
from memprof.trace import Ints, Mask
from memprof.trace.columns import mask_of, scatter_add
from memprof.trace.shapes import parse_shape, view_bytes
from memprof.units import format_size

_FEWEST_DIMENSIONS = 3  # sequences, tokens and features


def find(context: FindingContext, free: Mask) -> Iterator[Finding]:
    """In training, backward needs much of it anyway, and only the rest is at stake."""
    run = context.run
    is_cache = _by_flow(context) if run.has_flow else run.usage.made_under(KEY_VALUE_CACHE)
    is_cache &= free & ~run.lifetimes.is_scratch
    if run.has_flow:  # one that is kept after its generation is a holder's fault
        left = context.rows.replace(start=context.done_at)
        is_cache &= turns_outlived(left, context.passes.start) < 2
    spare = np.flatnonzero(is_cache & ~run.is_saved)
    is_needless = run.has_flow and not (context.is_reused & ~run.is_saved)[spare].any()
    if not len(spare) or (is_needless and not context.at_peak[spare].any()):
        return
    size, time = context.highest(spare)
    whole = _one_cache(context, is_cache, time)
    if not len(whole):
        return
    shown = context.largest(whole)
    message = f"A key-value cache of {words.several(context, whole, shown)}"
    message += _per_token(context, whole, shown) if run.has_flow else "."
    fix = "Generate fewer tokens or sequences at once, or quantize the cache."
    if is_needless:
        fix = "No later pass reads it. If you do not generate, turn it off: `use_cache=False`."
    source, holder = words.source(context, shown), name_of(context, whole)
    yield Finding(spare, size, source, holder, message, fix, is_needless_cache=bool(is_needless))


def _one_cache(context: FindingContext, is_cache: Mask, time: int) -> Ints:
    """The largest that any pass leaves. In the middle of one, a layer has its old and its new."""
    rows, passes = context.rows, context.passes
    if not (context.run.has_flow and len(passes)):
        rests, own = passes.end if len(passes) else np.array([time]), np.flatnonzero(is_cache)
        rest = int(rests[level_at(rows.take(own), rests).argmax()])
        return own[alive_at(rows.take(own), rest)]
    # What the first pass hands on may be views of something larger.
    is_joined = is_cache & context.run.usage.made_by(ops_named(context.trace, JOINS))
    own = np.flatnonzero(is_joined if is_joined.any() else is_cache)
    moment = rows.start if is_joined.any() else rows.last_use
    number = passes.start.searchsorted(moment[own], "right")
    largest: Ints = own[number == scatter_add(number, rows.bytes[own], len(passes) + 1).argmax()]
    return largest


def _by_flow(context: FindingContext) -> Mask:
    """What attention reads, and one pass hands to the next by joining or by writing into it."""
    flow, usage, named = context.run.flow, context.run.usage, partial(ops_named, context.trace)
    is_forward = context.run.phases.forward_or_other()
    attends = named(FUSED_ATTENTION) | (named(ANY_PRODUCT) & ~context.reads_weight)
    moves = named(MOVES) & is_forward
    dimensions = context.strings.map(context.rows.shape, lambda text: len(parse_shape(text)))
    is_read = flow.inputs_of(flow.upstream(attends & is_forward, moves))
    is_read &= (dimensions >= _FEWEST_DIMENSIONS) & ~context.is_weight
    is_carried = is_read & context.is_reused & ~context.run.is_saved
    grown = flow.results_of(flow.readers_of(is_carried) & named(JOINS)) & is_read
    grown &= np.isin(context.site, context.site[grown & is_carried])  # unlike a prefix, joined anew
    first = flow.inputs_of(mask_of(context.rows.maker[grown], len(moves))) & is_carried
    is_filled = is_carried & usage.written_by(context.run.phases.runs_model)
    return grown | first | is_filled | (is_read & usage.made_under(KEY_VALUE_CACHE))


def _per_token(context: FindingContext, whole: Ints, shown: int) -> str:
    rows, strings = context.rows.take(whole), context.strings
    shape, axis = parse_shape(strings.texts[context.rows.shape[shown]]), _token_axis(context, shown)
    tokens = strings.map(rows.shape, lambda text: parse_shape(text)[axis - len(shape)]).clip(1)
    step = int((view_bytes(strings, rows.shape, rows.dtype) // tokens).sum())
    sequences = max(shape[0 if axis else 1], 1)
    each = f", or {format_size(step)} for the batch of {sequences}" if sequences > 1 else ""
    return f": {format_size(step // sequences)} for each token{each}."


def _token_axis(context: FindingContext, row: int) -> int:
    """Where a new piece is shorter than the cache, or else where attention expects tokens."""
    uses, strings = context.trace.uses, context.strings
    shape = parse_shape(strings.texts[context.rows.shape[row]])
    writers = uses.op[(uses.allocation == row) & (uses.writes > 0)]
    pieces = uses.shape[np.isin(uses.op, np.append(writers, context.rows.maker[row]))]
    for piece in map(parse_shape, strings.decode(np.unique(pieces[pieces >= 0]))):
        differs = [
            at for at, pair in enumerate(zip(piece, shape, strict=False)) if pair[0] != pair[1]
        ]
        if len(piece) == len(shape) and len(differs) == 1:
            return differs[0]
    return len(shape) - 2
