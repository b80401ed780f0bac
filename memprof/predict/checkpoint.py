"""Replaying non-reentrant activation checkpointing.

Inside a checkpointed call, autograd saves nothing but the call's inputs. The first of its
backward nodes to need a saved tensor runs the call again, up to the last operator that saves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.matching import under
from memprof.graph.phases import FORWARD
from memprof.ledger import Ledger, Rows
from memprof.predict.batch import Batch
from memprof.predict.compiled import require_eager
from memprof.predict.modules import Modules
from memprof.predict.regions import Regions, find_holds
from memprof.predict.unrun import UnrunBranches
from memprof.semantics.marks import KEY_VALUE_CACHE
from memprof.trace import BEFORE, NONE, Category, Ints, Mask, Phase, pick
from memprof.trace.columns import greatest, marked


@dataclass(frozen=True, eq=False)
class Replay:
    rows: Rows  # the run's rows, and then the recomputed ones
    original: Ints  # for each row, the run's row that it is, or repeats
    warp: Callable[[Ints], Ints]  # from recorded times to times with the recomputation put in
    cost_ns: int  # the time of the recomputed operators, for each step
    drops_cache: bool = False


class Checkpointing:
    """Works out once what every replay needs. Its columns are over the ledger's rows."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.modules = ledger, Modules(ledger)
        trace, run, rows = ledger.trace, ledger.structure, ledger.rows
        if not (run.autograd.forward >= 0).any():
            raise EvidenceError(
                "Checkpointing needs a forward pass and its backward pass, and this trace lacks "
                "one. Record a whole training step; if it runs out of memory, record it with a "
                "smaller batch and add batch_scale."
            )
        self._holds = find_holds(ledger)
        self._unrun = UnrunBranches(ledger, self._holds)
        self._is_data = ledger.labelled(Category.ACTIVATION, Category.INPUT)
        self._reads = reads = trace.uses.take((run.phases.of_op == FORWARD)[trace.uses.op])
        last_read = greatest(reads.allocation, trace.ops.end[reads.op], len(rows), BEFORE)
        self._last_forward_use = np.maximum(last_read, pick(trace.ops.end, rows.maker, BEFORE))
        # Autocast keeps its copies of the weights until it is left.
        pass_end = pick(run.phases.stretches.end, pick(run.phases.stretch_of_op, rows.maker))
        self._needed_by_forward = np.where(
            Batch(ledger).weight_copies(), pass_end, self._last_forward_use
        )
        # A call that appends to a key-value cache cannot be run twice, so the cache must go.
        made_at = pick(trace.ops.frame, rows.maker)
        self._is_cache = pick(under(trace, KEY_VALUE_CACHE), made_at, False)

    def replay(self, patterns: Sequence[str]) -> Replay:
        ledger = self._ledger
        regions = Regions(ledger, self._holds, self.modules.calls_of(patterns))
        require_eager(ledger, regions.of_op >= 0)
        made_in = pick(regions.of_op, ledger.rows.maker)
        # These outlive their forward uses for no variable. A node that frees a tensor proves that.
        only_saved = (ledger.rows.freeing_node >= 0) | self._unrun.only_saved(regions, made_in)
        only_saved |= self._is_cache & (made_in >= 0)
        again, second = self._second_run(regions, made_in, only_saved)
        return Replay(
            rows=self._first_run(regions, made_in, only_saved).concat(second),
            original=np.append(np.arange(len(made_in)), again),
            warp=regions.warp,
            cost_ns=self._cost(regions),
            drops_cache=bool((self._is_cache & (made_in >= 0)).any()),
        )

    def _first_run(self, regions: Regions, made_in: Ints, only_saved: Mask) -> Rows:
        """What a region saved now lives only for its forward uses, and for nodes outside any
        region. A region's inputs live until its last node."""
        rows, holds, reads = self._ledger.rows, self._holds, self._reads
        is_inside = regions.of_hold >= 0
        outside = holds.take(~is_inside)
        is_released = only_saved & marked(holds.allocation[is_inside], len(rows))
        is_released |= self._is_cache & (made_in >= 0)
        held_outside = greatest(outside.allocation, outside.until, len(rows), BEFORE)
        released_at = np.maximum(held_outside, self._needed_by_forward + 1).clip(max=rows.end)

        read_in = regions.of_op[reads.op]
        is_input = (read_in >= 0) & (made_in[reads.allocation] != read_in)
        is_input &= self._is_data[reads.allocation]
        until = regions.needed_until[read_in[is_input]]
        held_as_input = greatest(reads.allocation[is_input], until, len(rows), BEFORE)

        end = np.maximum(np.where(is_released, released_at, rows.end), held_as_input)
        is_saved = ((rows.saved > 0) & ~is_released) | (held_as_input > BEFORE)
        is_saved |= held_outside > BEFORE
        read_again = np.where(regions.first_node[read_in[is_input]] >= 0, until, BEFORE)
        last_use = greatest(reads.allocation[is_input], read_again, len(rows), BEFORE)
        return rows.replace(
            start=regions.warp(rows.start),
            end=regions.warp(end),
            saved=is_saved & self._is_data,
            last_use=regions.warp(np.maximum(np.minimum(rows.last_use, end), last_use)),
        )

    def _second_run(self, regions: Regions, made_in: Ints, only_saved: Mask) -> tuple[Ints, Rows]:
        """The rows that recomputation makes again, and their copies. A saved one lives until its
        last node, and the others as long as in the first run, or until recomputation stops."""
        ledger, holds = self._ledger, self._holds
        is_own = (regions.of_hold >= 0) & (made_in[holds.allocation] == regions.of_hold)
        until = greatest(holds.allocation[is_own], holds.until[is_own], len(made_in), BEFORE)
        last_op, maker = regions.last_rerun_op(made_in), ledger.rows.maker
        # The last operator is stopped as soon as it has saved.
        is_made = (maker < last_op) | ((maker == last_op) & (until > BEFORE))
        again = np.flatnonzero(is_made & (last_op >= 0))
        rows, until, shift = ledger.rows.take(again), until[again], regions.shift[made_in[again]]

        first_end = np.where(only_saved[again], self._last_forward_use[again] + 1, rows.end)
        unsaved_end = np.minimum(first_end, ledger.trace.ops.end[last_op[again]] + 1) + shift
        start, saved_end = rows.start + shift, regions.warp(np.minimum(until, rows.end))
        return again, rows.replace(
            id=len(made_in) + np.arange(len(again)),
            start=start,
            end=np.where(saved_end > start, saved_end, unsaved_end),
            last_use=np.where(until > BEFORE, regions.warp(until), unsaved_end),
            saved=until > BEFORE,
            address=NONE,
            tensor=NONE,
            phase=ledger.strings.code(Phase.BACKWARD),
            reason=ledger.strings.code("predicted: recomputed in backward"),
        )

    def _cost(self, regions: Regions) -> int:
        ops = self._ledger.trace.ops
        is_rerun = np.arange(len(ops)) <= regions.last_rerun_op(regions.of_op)
        is_outermost = pick(regions.of_op, ops.parent) == NONE
        steps = np.unique(self._ledger.structure.steps.at(regions.pauses))
        return int((ops.end - ops.start)[is_rerun & is_outermost].sum()) // max(len(steps), 1)
