"""Attention scores that a fused kernel would never hold whole."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings import chains, words
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.graph.matching import ops_named, under
from memprof.semantics.marks import MULTI_HEAD_ATTENTION
from memprof.semantics.operators import ANY_PRODUCT, SOFTMAX
from memprof.trace import Mask, pick


def find(context: FindingContext, free: Mask) -> Iterator[Finding]:
    """Scores are a product of two activations, which goes through a softmax into another."""
    rows, is_score = context.rows, np.zeros(len(context.rows), bool)
    is_product = ops_named(context.trace, ANY_PRODUCT)
    mixes, stops = is_product & ~context.reads_weight, is_product
    chained: dict[int, tuple[list[int], list[int]]] = {}  # by the number of scores
    for softmax in chains.around_the_peak(context, SOFTMAX):
        given = chains.first_input(context, softmax)
        if given is None or not (elements := int(context.elements[given])):
            continue
        carries = context.elements == elements
        before, after = (
            way(context, softmax, carries, stops) for way in (chains.earlier, chains.later)
        )
        if mixes[before].any() and mixes[after].any():
            makers, undone = chained.setdefault(elements, ([], []))
            makers += [softmax, *before, *(op for op in after if not stops[op])]
            undone += [softmax, *after, *(op for op in before if not stops[op])]
    for elements, (makers, undone) in chained.items():
        is_alike = np.where(
            context.elements > 0, context.elements == elements, rows.bytes >= elements
        )
        is_score |= chains.made_by(context, makers, undone) & is_alike
    members = np.flatnonzero(is_score & free & context.at_peak)
    if not len(members):
        return
    size, shown = context.size(members), context.largest(members)
    message = f"Attention keeps its scores: {words.several(context, members, shown)}."
    fix = "Use `torch.nn.functional.scaled_dot_product_attention`"
    if pick(under(context.trace, MULTI_HEAD_ATTENTION), rows.frame, False)[shown]:
        fix = "Pass `need_weights=False`, so that `scaled_dot_product_attention` is used"
    elif words.is_in_library(context, int(rows.frame[shown])):
        fix += ' (in transformers, `attn_implementation="sdpa"`)'
    fix += ", without dropout on a CPU" * (context.peak.device == "cpu")
    effect = words.bound(context, members, size)
    yield Finding(members, size, words.source(context, shown), None, message, f"{fix}.", effect)
