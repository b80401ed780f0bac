"""Which tensors of a branch that backward never visits are held by nothing but its graph.

No node frees them, so nothing proves it. It is taken to hold for a region's inner tensors, unless
there is a sign of a variable.
"""

from memprof.analyses.groups import folded
from memprof.graph.matching import ops_named
from memprof.ledger import Ledger
from memprof.predict.regions import Holds, Regions
from memprof.semantics.autograd import SAVES_RESULT
from memprof.trace import BEFORE, Ints, Mask, pick
from memprof.trace.columns import greatest, group_ids, marked, rank_in_group


class UnrunBranches:
    def __init__(self, ledger: Ledger, holds: Holds) -> None:
        self._ledger, count = ledger, len(ledger.rows)
        is_unrun = marked(holds.allocation[holds.node < 0], count)
        is_visited = marked(holds.allocation[holds.node >= 0], count) & ~is_unrun
        self._candidates = is_unrun & ~_unread_results(ledger) & ~_like_held(ledger, is_visited)

    def only_saved(self, regions: Regions, made_in: Ints) -> Mask:
        rows, starts = self._ledger.rows, self._ledger.trace.ops.start
        last_maker = pick(greatest(made_in, rows.maker, len(regions.shift)), made_in)
        is_returned = (rows.maker == last_maker) & (rows.last_user >= 0)
        branch_end = pick(regions.branch_end, made_in)
        outlives_branch = starts.searchsorted(rows.end) > starts.searchsorted(branch_end)
        found: Mask = self._candidates & (made_in >= 0) & ~is_returned & ~outlives_branch
        return found


def _unread_results(ledger: Ledger) -> Mask:
    """A result that no operator reads was made for a variable. Of all that its operator makes, it
    is the last to go."""
    rows, count = ledger.rows, len(ledger.trace.ops)
    passes_on = marked(rows.maker[rows.last_user >= 0], count)
    goes_last = rows.end == pick(greatest(rows.maker, rows.end, count, BEFORE), rows.maker)
    is_unread = pick(ops_named(ledger.trace, SAVES_RESULT) & ~passes_on, rows.maker, False)
    found: Mask = goes_last & is_unread
    return found


def _like_held(ledger: Ledger, is_visited: Mask) -> Mask:
    """A variable holds what outlives its backward node, and so the same tensor of other layers."""
    rows, strings = ledger.rows, ledger.strings
    layer = strings.map(rows.module, lambda name: strings.code(folded(name)))
    in_call, _ = group_ids(pick(ledger.trace.ops.call, rows.maker), rows.op, rows.bytes)
    kind, kinds = group_ids(layer, rows.source, rows.op, rows.bytes, rank_in_group(in_call))
    return marked(kind[is_visited & (rows.freeing_node < 0)], len(kinds))[kind]
