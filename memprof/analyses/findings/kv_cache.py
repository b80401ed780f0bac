"""A key-value cache. It is not a mistake, but it grows like a leak, and its size can be planned."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from memprof.analyses.findings import phrases, reads
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.holders import holder_name
from memprof.analyses.findings.kind import FindingKind, Replay
from memprof.analyses.findings.script_edits import Action, ScriptEdit
from memprof.analyses.growth import iterations_outlived
from memprof.graph.matching import ops_named
from memprof.inference import alive_at, level_at
from memprof.semantics.operators import ANY_PRODUCT, CONCATENATIONS, FUSED_ATTENTION, MOVES
from memprof.semantics.trace_patterns import KEY_VALUE_CACHE
from memprof.trace import NONE, Ints, Mask, Phase
from memprof.trace.columns import group_ids, mask_of, scatter_add
from memprof.trace.shapes import parse_shape, view_bytes
from memprof.units import format_size

_MIN_DIMENSIONS = 3  # sequences, tokens and features
_TRAINING = Phase.BACKWARD, Phase.OPTIMIZER
_DOUBLED, _READ_DIVISOR = 1.8, 4


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    """In training, backward needs much of the cache anyway, so only the unsaved part counts."""
    run = context.run
    is_cache = (
        _cache_by_data_flow(context)
        if run.has_tensor_ids
        else run.usage.made_under(KEY_VALUE_CACHE)
    )
    is_cache &= unexplained & ~run.lifetimes.is_scratch
    if run.has_tensor_ids:  # a cache that outlives its generation is left to `leak` or `held`
        left = context.rows.replace(start=context.last_needed_at)
        is_cache &= iterations_outlived(left, context.passes.start) < 2
    unsaved = np.flatnonzero(is_cache & ~run.is_saved)
    is_unused = (
        run.has_tensor_ids and not (context.is_read_in_later_pass & ~run.is_saved)[unsaved].any()
    )
    if not len(unsaved) or (is_unused and not context.at_peak[unsaved].any()):
        return
    size, time = context.peak_of(unsaved)
    is_fixed = _is_fixed(context, is_cache)
    growing = _largest_cache(context, is_cache & ~is_fixed, time)
    if not len(growing):
        return
    shown, cache = context.representative(growing), growing
    message = f"A key-value cache of {phrases.describe_group(context, growing, shown)}"
    message += _per_token(context, growing, shown) if run.has_tensor_ids else "."
    fix = "Generate fewer tokens or sequences at once, or quantize the cache."
    if is_fixed.any():
        fixed = _largest_cache(context, is_fixed, time)
        cache = np.append(growing, fixed)
        message += (
            f" Another {format_size(context.size(fixed))} of it does not grow with the tokens: "
            f"{phrases.describe_group(context, fixed, context.representative(fixed))}."
        )
        if context.size(fixed) > context.size(growing):
            fix = "Generate fewer sequences or beams at once."
    is_doubled = not is_unused and len(cache) > 4 and size >= _DOUBLED * context.size(cache)
    read = reads.most_in_an_iteration(
        context, reads.bytes_read(context) * (context.trace.uses.writes == 0)
    )
    if is_doubled:
        message += " The last pass's cache stays alive while the next is built."
        fix = (
            "Replace each layer's entry as soon as it is extended, in the same container that the "
            "caller holds."
        )
    elif run.has_tensor_ids and 0 < _READ_DIVISOR * read[cache].sum() <= context.size(cache):
        message += f" No recorded pass reads more than {format_size(int(read[cache].sum()))} of it."
        fix = "Allocate it only for the batch size and the length that you use."
    if is_unused:
        fix = "No later pass reads it. If you do not generate, turn it off: `use_cache=False`."
    elif context.peak.phase in _TRAINING and not context.at_peak[is_cache].any():
        message += " The peak is in training, when this cache is not allocated."
    if is_doubled:
        size -= context.size(cache)
    elif not is_unused:  # without the copy that one layer makes as it extends or reorders its entry
        size = min(size, context.size(cache))
    source, holder = phrases.source(context, shown), holder_name(context, cache)
    yield Finding(
        unsaved,
        size,
        source,
        holder,
        message,
        fix,
        edits=_edits(context, is_cache) if is_unused else (),
        is_unused_cache=bool(is_unused),
        is_needed=not (is_unused or is_doubled),
    )


def _edits(context: FindingContext, is_cache: Mask) -> tuple[ScriptEdit, ...]:
    """Returns an edit for each of the user's lines that makes a cache."""
    own = context.rows.take(is_cache & (context.rows.frame >= 0))
    return tuple(
        ScriptEdit(Action.DROP_OUTPUT, frame, NONE, "use_cache=False", "past_key_values")
        for frame in own.frame[group_ids(own.caller)[1]].tolist()
    )


def _is_fixed(context: FindingContext, is_cache: Mask) -> Mask:
    """In a cache that grows by concatenation, marks the entries that no later pass extends, such as
    those of an encoder's output. Beam search may still reorder them."""
    flow, joins = context.run.flow, ops_named(context.trace, CONCATENATIONS)
    is_joined = is_cache & context.run.usage.made_by(joins)
    extends = flow.readers_of(is_cache & context.is_read_in_later_pass) & joins
    is_extension = is_joined & context.run.usage.made_by(extends)
    place = group_ids(context.rows.source, context.rows.module)[0]
    is_fixed: Mask = is_joined & ~np.isin(place, place[is_extension]) & ~flow.inputs_of(extends)
    return is_fixed & is_extension.any()


def _largest_cache(context: FindingContext, is_cache: Mask, time: int) -> Ints:
    """Returns the rows of the largest cache that any forward pass leaves. During a pass, a layer
    holds both its old and its new tensors, which would count twice."""
    rows, passes = context.rows, context.passes
    if not (context.run.has_tensor_ids and len(passes)):
        pass_ends, own = passes.end if len(passes) else np.array([time]), np.flatnonzero(is_cache)
        fullest = int(pass_ends[level_at(rows.take(own), pass_ends).argmax()])
        return own[alive_at(rows.take(own), fullest)]
    # The first pass's entries may be views of a larger tensor, so prefer concatenated ones.
    is_joined = is_cache & context.run.usage.made_by(ops_named(context.trace, CONCATENATIONS))
    own = np.flatnonzero(is_joined if is_joined.any() else is_cache)
    moment = rows.start if is_joined.any() else rows.last_use
    number = passes.start.searchsorted(moment[own], "right")
    largest: Ints = own[number == scatter_add(number, rows.bytes[own], len(passes) + 1).argmax()]
    return largest


def _cache_by_data_flow(context: FindingContext) -> Mask:
    """Marks tensors that attention reads, and that one forward pass carries to the next by
    concatenation or by an in-place write."""
    flow, usage, named = context.run.flow, context.run.usage, partial(ops_named, context.trace)
    is_forward = context.run.phases.forward_or_other()
    attends = named(FUSED_ATTENTION) | (named(ANY_PRODUCT) & ~context.reads_weight)
    moves = named(MOVES) & is_forward
    dimensions = context.strings.map(context.rows.shape, lambda text: len(parse_shape(text)))
    is_read = flow.inputs_of(flow.upstream(attends & is_forward, moves))
    is_read &= (dimensions >= _MIN_DIMENSIONS) & ~context.is_weight
    is_carried = is_read & context.is_read_in_later_pass & ~context.run.is_saved
    grown = flow.results_of(flow.readers_of(is_carried) & named(CONCATENATIONS)) & is_read
    grown &= np.isin(context.site, context.site[grown & is_carried])  # not a fixed prefix
    first = flow.inputs_of(mask_of(context.rows.maker[grown], len(moves))) & is_carried
    is_filled = is_carried & usage.written_by(context.run.phases.runs_model)
    return grown | first | is_filled | (is_read & usage.made_under(KEY_VALUE_CACHE))


def _per_token(context: FindingContext, cache: Ints, shown: int) -> str:
    rows, strings = context.rows.take(cache), context.strings
    shape, axis = parse_shape(strings.texts[context.rows.shape[shown]]), _token_axis(context, shown)
    tokens = strings.map(rows.shape, lambda text: parse_shape(text)[axis - len(shape)]).clip(1)
    step = int((view_bytes(strings, rows.shape, rows.dtype) // tokens).sum())
    sequences = max(shape[0 if axis else 1], 1)
    each = f", or {format_size(step)} for the batch of {sequences}" if sequences > 1 else ""
    return f": {format_size(step // sequences)} for each token{each}."


def _token_axis(context: FindingContext, row: int) -> int:
    """Returns the dimension in which a new entry is shorter than the cache, or else the one in
    which attention expects tokens."""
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


KIND = FindingKind(
    "kv_cache",
    find,
    needs=(),
    replay=Replay.DISABLE_CACHE,
    title="turn the key-value cache off",
    title_has_source=False,
)
