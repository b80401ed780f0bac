"""Replaying non-reentrant activation checkpointing.

Inside a checkpointed call, autograd saves nothing but the call's inputs. The first of its
backward nodes to need a saved tensor runs the call again, up to the last operator that saves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np

from memprof.analyses.groups import folded
from memprof.analyses.predict.batch import Batch
from memprof.categories import Ledger, Rows
from memprof.errors import EvidenceError, InputError
from memprof.graph.phases import FORWARD
from memprof.graph.places import under
from memprof.trace import BEFORE, NEVER, NONE, Category, Ints, Mask, Phase, pick
from memprof.trace.columns import greatest, group_ids, least, marked
from memprof.trace.nesting import outermost

Warp = Callable[[Ints], Ints]
_HIDDEN = (
    "torch.compile hides the modules and the data flow inside a compiled region. Record a step "
    "without it, for example under TORCH_COMPILE_DISABLE=1."
)


@dataclass(frozen=True, eq=False)
class Replay:
    rows: Rows  # the run's rows, and then the recomputed ones
    original: Ints  # for each row, the run's row that it is, or repeats
    warp: Warp  # from recorded times to times with the recomputation put in
    cost_ns: int  # the time of the recomputed operators, for each step
    drops_cache: bool = False


def compiled_ops(ledger: Ledger) -> Mask:
    prefixes = ("CompiledFunction", "Torch-Compiled Region")
    return ledger.strings.where(ledger.trace.ops.name, lambda name: name.startswith(prefixes))


def require_eager(ledger: Ledger, ops: Mask | bool = True) -> None:
    if (compiled_ops(ledger) & ops).any():
        raise EvidenceError(f"This cannot be predicted: {_HIDDEN}")


class Checkpointing:
    """Finds once which backward nodes hold which tensors, for any number of replays."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        trace, structure, rows = ledger.trace, ledger.structure, ledger.rows
        uses, autograd, phases = trace.uses, structure.autograd, structure.phases
        if not len(trace.calls):
            require_eager(ledger)
            raise EvidenceError(
                "Checkpointing needs module names, and this trace has none. Record a model made "
                "of nn.Module with memprof.record(), or with with_stack=True."
            )
        if not (autograd.forward >= 0).any():
            raise EvidenceError(
                "Checkpointing needs a forward pass and its backward pass, and this trace lacks "
                "one. Record a whole training step; if it runs out of memory, record it with a "
                "smaller batch and add batch_scale."
            )
        self._is_forward = phases.of_op == FORWARD
        self.is_callable = marked(trace.ops.call[self._is_forward], len(trace.calls))
        for _ in range(len(trace.calls)):  # a module also runs when only its children compute
            above = self.is_callable | marked(
                trace.calls.parent[self.is_callable], len(trace.calls)
            )
            if above.sum() == self.is_callable.sum():
                break
            self.is_callable = above
        from_backward = rows.phase == ledger.strings.find(Phase.BACKWARD)
        reads = (autograd.node >= 0)[uses.op]
        block = np.append(uses.allocation[reads], np.flatnonzero(rows.freeing_node >= 0))
        node = np.append(autograd.node[uses.op[reads]], rows.freeing_node[rows.freeing_node >= 0])
        holds = ~from_backward[block] & ~autograd.accumulates[node]
        self._held, self._holder = block[holds], node[holds]
        in_forward = self._is_forward[uses.op]
        self._given, self._taker = uses.allocation[in_forward], uses.op[in_forward]
        last_read = greatest(self._given, trace.ops.end[self._taker], len(rows), BEFORE)
        self._last_forward_use = np.maximum(last_read, pick(trace.ops.end, rows.maker, BEFORE))
        # A call that appends to a key-value cache cannot be run twice, so the cache must go.
        self._is_cached = pick(
            under(trace, r"transformers/cache_utils\.py$", ""),
            pick(trace.ops.frame, rows.maker),
            False,
        )
        # Autocast keeps its copies of the weights until its block ends.
        run_end = pick(phases.runs.end, pick(phases.run_of_op, rows.maker))
        self._needed_until = np.where(
            Batch(ledger).weight_copies(), run_end, self._last_forward_use
        )

    def names(self) -> list[str]:
        codes = self._ledger.structure.places.call_module[self.is_callable]
        return self._ledger.strings.decode(codes[np.sort(group_ids(codes)[1])])

    def matching(self, patterns: Sequence[str]) -> Mask:
        """The calls of the modules that match."""
        names = self.names()
        chosen: set[str] = set()
        for pattern in patterns:
            matches = {pattern} & set(names) or {n for n in names if n and fnmatchcase(n, pattern)}
            if not matches:
                raise self._no_match(pattern, names)
            chosen |= matches
        module = self._ledger.structure.places.call_module
        return self.is_callable & self._ledger.strings.where(module, chosen.__contains__)

    def replay(self, chosen: Mask) -> Replay:
        ledger = self._ledger
        rows, ops, calls = ledger.rows, ledger.trace.ops, ledger.trace.calls
        count, forward = len(calls), ledger.structure.autograd.forward
        region = np.where(self._is_forward, pick(outermost(calls.parent, chosen), ops.call), NONE)
        require_eager(ledger, region >= 0)
        held, holder = self._held, self._holder
        held_in = pick(region, forward[holder])
        made_in = pick(region, rows.maker)
        trigger = least(held_in, holder, count)  # the node that sets off the recomputation
        done = greatest(held_in, ops.end[holder], count, BEFORE)
        stop = greatest(held_in, forward[holder], count)
        active = np.flatnonzero(trigger >= 0)
        active = active[np.argsort(trigger[active])]
        length = np.where(trigger >= 0, ops.end[stop] - calls.start + 2, 0)
        pauses, delay = ops.start[trigger[active]], np.append(0, np.cumsum(length[active]))

        def warp(time: Ints) -> Ints:
            shifted = time + delay[np.searchsorted(pauses, time)]
            return np.where((time == BEFORE) | (time == NEVER), time, shifted)

        # A tensor now lives for its forward uses, for nodes outside, and as a call's input.
        outside = held_in == NONE
        needed = greatest(held[outside], ops.end[holder[outside]], len(rows), BEFORE)
        needed = np.minimum(np.maximum(needed, self._needed_until + 1), rows.end)
        is_released = (rows.freeing_node >= 0) & marked(held[~outside], len(rows))
        is_cached = self._is_cached & (made_in >= 0)
        is_released |= is_cached
        taken_in = region[self._taker]
        is_input = (taken_in >= 0) & (made_in[self._given] != taken_in)
        as_input = greatest(self._given[is_input], done[taken_in[is_input]], len(rows), BEFORE)
        is_data = np.isin(
            rows.category, ledger.strings.codes((Category.ACTIVATION, Category.INPUT))
        )
        as_input = np.where(is_data, as_input, BEFORE)
        end = np.maximum(np.where(is_released, needed, rows.end), as_input)
        is_saved = (
            ((rows.saved > 0) & ~is_released)
            | (as_input > BEFORE)
            | marked(held[outside], len(rows))
        )
        changed = rows.replace(
            start=warp(rows.start),
            end=warp(end),
            saved=is_saved & is_data,
            last_use=warp(np.maximum(np.minimum(rows.last_use, end), as_input)),
        )

        own = ~outside & (made_in[held] == held_in)
        until = greatest(held[own], ops.end[holder[own]], len(rows), BEFORE)
        last = pick(stop, made_in)
        again = np.flatnonzero(
            (rows.maker < last) & (made_in >= 0) | (rows.maker == last) & (until > BEFORE)
        )
        call, until = made_in[again], until[again]
        shift = warp(ops.start[trigger[call]]) + 1 - calls.start[call]
        repeated = rows.take(again)
        unsaved = np.where(
            (repeated.freeing_node >= 0) | is_cached[again],
            self._last_forward_use[again] + 1,
            repeated.end,
        )
        unsaved = np.minimum(unsaved, ops.end[stop[call]] + 1) + shift
        repeated = repeated.replace(
            id=len(rows) + np.arange(len(again)),
            start=repeated.start + shift,
            end=np.where(until > BEFORE, warp(np.minimum(until, repeated.end)), unsaved),
            last_use=np.where(until > BEFORE, warp(until), unsaved),
            saved=until > BEFORE,
            address=NONE,
            tensor=NONE,
            phase=ledger.strings.code(Phase.BACKWARD),
            reason=ledger.strings.code("predicted: recomputed in backward"),
        )
        repeated = repeated.replace(
            end=np.where(repeated.end > repeated.start, repeated.end, unsaved)
        )
        redone = (np.arange(len(ops)) <= pick(stop, region)) & (pick(region, ops.parent) == NONE)
        steps = len(np.unique(ledger.structure.steps.at(pauses)))
        cost = int((ops.end - ops.start)[redone].sum()) // max(steps, 1)
        return Replay(
            changed.concat(repeated),
            np.append(np.arange(len(rows)), again),
            warp,
            cost,
            bool(is_cached.any()),
        )

    def _no_match(self, pattern: str, names: list[str]) -> Exception:
        if compiled_ops(self._ledger).any():
            return EvidenceError(f"No module that ran matches {pattern!r}: {_HIDDEN}")
        choices = list(dict.fromkeys([*map(folded, names), *names]))
        near = get_close_matches(pattern, [name for name in choices if name], 6, 0)
        hint = ""
        if not (self._ledger.trace.calls.name >= 0).any():
            hint = " For the names of named_modules(), pass model= or use memprof.record()."
        return InputError(
            f"No module that ran matches {pattern!r}. The nearest are: {', '.join(near)}.{hint}"
        )
