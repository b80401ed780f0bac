"""Proposes which modules to checkpoint, with the code that does it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from memprof.graph.matching import is_in, module_calls_at, ops_named, under
from memprof.graph.phases import FORWARD
from memprof.predict.advice.code import Code
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.fixes import NO_CACHE
from memprof.predict.advice.option import Cost, Option, Proposal
from memprof.predict.change import Change
from memprof.predict.changes.checkpoint import BATCH_NORM_NOTE
from memprof.predict.modules import folded_names
from memprof.semantics import frames, libraries, operators, trace_patterns
from memprof.trace import NONE, Category, Ints, Mask, pick
from memprof.trace.columns import mask_of, scatter_add
from memprof.trace.nesting import depths, levels, nearest, outermost

_MAX_DEPTH = 4  # of module calls, searched for alternatives to the repeated layers


def propose_checkpointing(evaluator: Evaluator) -> Proposal:
    """Raises `EvidenceError` if the trace has no modules or no backward pass, or is compiled."""
    layers = _CheckpointOptions(evaluator)
    # DataParallel's replicas would share the wrapper of `forward`, which is bound to the original.
    is_replicated = ops_named(evaluator.table.trace, operators.BROADCAST).any()
    if not layers.names or is_replicated:
        return Proposal()
    return Proposal([layers.first(len(layers.names))], weaken=layers.fewest)


class _CheckpointOptions:
    """`names` are the modules whose checkpointing saves the most, in calling order."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._facts, self._table = evaluator, evaluator.step.facts, evaluator.table
        self._code_names = evaluator.names
        self.names = self._best()

    def _best(self) -> list[str]:
        """Returns the candidate with the lowest peak of activations. The overall peak would
        mislead, as it may be in the optimizer step until that is fixed.

        Users expect the repeated layers, which come first, so a later candidate wins only if it
        halves the activations that the best one so far leaves.
        """
        best: list[str] = []
        lowest = self._activation_peak(())
        for names in self._candidates():
            held = self._activation_peak(names) if names else lowest
            if lowest - held > (lowest // 2 if best else 0):
                best, lowest = names, held
        return best

    def _activation_peak(self, names: Sequence[str]) -> int:
        step = Change(checkpoint=tuple(names)).apply(self._evaluator.step)
        is_activation = step.labelled(Category.ACTIVATION, Category.AUTOGRAD_DETAIL)
        return step.peak_bytes(is_activation & (step.tensors.device == self._evaluator.device))

    def _candidates(self) -> Iterator[list[str]]:
        modules, module = self._facts.modules, self._table.run_index.places.call_module
        decode, depth = self._table.strings.decode, depths(self._table.trace.calls.parent)
        allowed = set(decode(np.unique(module[modules.has_run & self._saves_intermediates()])))
        is_excluded = self._is_unsafe() | self._cannot_be_wrapped()
        allowed -= {self._code_names.root, *decode(np.unique(module[is_excluded]))}
        allowed = set(filter(self._code_names.can_reach, allowed))
        supported = set(decode(np.unique(module[self._transformers_layers[0]])))
        yield [name for name in modules.names if name in supported] * (supported <= allowed)
        yield [name for name in modules.layers if name in allowed]
        for level in range(_MAX_DEPTH):
            own = set(decode(np.unique(module[modules.has_run & (depth == level)])))
            yield [name for name in modules.names if name in own and name in allowed]

    def _saves_intermediates(self) -> Mask:
        """Returns a mask of the calls that save more than one of the tensors that they create. A
        call that saves only its output gains nothing from checkpointing."""
        table, saves = self._table, self._facts.saves
        saved = np.unique(saves.allocation)
        call = pick(table.trace.ops.call, table.rows.maker[saved])
        return self._including_children(scatter_add(call, 1, len(table.trace.calls))) > 1

    def _is_unsafe(self) -> Mask:
        """Returns a mask of the calls that modify their module's state or their arguments in place,
        so that recomputation would give a different result."""
        table, calls, uses = self._table, self._table.trace.calls, self._table.trace.uses
        writes = (uses.writes > 0) & (table.run_index.phases.of_op[uses.op] == FORWARD)
        writes &= table.labelled(Category.ACTIVATION, Category.INPUT)[uses.allocation]
        call = table.trace.ops.call[uses.op[writes]]
        is_stateful = self._facts.changes_state & (table.run_index.phases.of_op == FORWARD)
        found = (
            self._including_children(scatter_add(table.trace.ops.call, is_stateful, len(calls))) > 0
        )
        made = table.rows.start[uses.allocation[writes]]
        while (is_given := (call >= 0) & (made < pick(calls.start, call))).any():
            found[call[is_given]] = True
            call = np.where(is_given, pick(calls.parent, call), NONE)
        return found

    def _cannot_be_wrapped(self) -> Mask:
        """Returns a mask of the calls that a new checkpoint would not affect as predicted: those
        that have one already, run under `torch.func`, or are differentiated twice."""
        trace, run = self._table.trace, self._table.run_index
        is_functional = under(trace, trace_patterns.FUNC_TRANSFORM)
        is_functional |= under(trace, libraries.FUNCTIONAL_CALL)
        found = pick(is_functional, trace.ops.frame, False)
        found |= mask_of(run.autograd.forward[run.nested.creates_graph], len(found))
        counts = self._including_children(scatter_add(trace.ops.call, found, len(trace.calls)))
        checkpoints = self._facts.checkpoints
        return (counts > 0) | checkpoints.is_covered | checkpoints.has_selective

    def _including_children(self, counts: Ints) -> Ints:
        parent, counts = self._table.trace.calls.parent, counts.copy()
        for level in reversed(levels(parent)[1:]):
            np.add.at(counts, parent[level], counts[level])
        return counts

    def first(self, count: int) -> Option:
        """Returns the option that checkpoints the first `count` layers. Early layers keep their
        activations longest, so they save the most."""
        names, trace = self.names[:count], self._table.trace
        chosen = self._facts.modules.calls_of(names)
        inside = pick(nearest(trace.calls.parent, chosen), trace.ops.call) >= 0
        code = self._transformers_code(chosen) or self._wrapper_code(names)
        if (self._facts.is_cache & pick(inside, self._table.rows.maker, False)).any():
            code += NO_CACHE
        if (self._facts.updates_batch_norm_stats & inside).any():
            code += Code.of(BATCH_NORM_NOTE)
        share = f"the first {count} of {len(self.names)} in " * (count < len(self.names))
        title = f"checkpoint {share}{folded_names(self.names)}"
        return Option(title, Cost.TIME, code, Change(checkpoint=tuple(names)))

    def fewest(self, fits: Callable[[Option], bool]) -> Option:
        """Returns the option with the fewest layers that fits, given that all of them do. Even if
        the peak is not monotonic, bisection returns only a count that was seen to fit."""
        counts = range(len(self.names))
        return self.first(bisect_left(counts, True, 1, key=lambda count: fits(self.first(count))))

    def _wrapper_code(self, names: list[str]) -> Code:
        return Code.of(
            "Run once, before the loop. Each forward runs twice, so it must not mutate its inputs.",
            *self._code_names.loop(names),
            "    module.forward = partial(checkpoint, module.forward, use_reentrant=False)",
            imports=(
                "from functools import partial",
                "from torch.utils.checkpoint import checkpoint",
            ),
        )

    def _transformers_code(self, chosen: Mask) -> Code | None:
        """Returns the call of `gradient_checkpointing_enable`, if that would checkpoint exactly the
        chosen calls. It ignores layers in eval mode."""
        calls = self._table.trace.calls
        supported, owners = self._transformers_layers
        if len(owners) != 1 or (supported != chosen).any() or (calls.training[chosen] == 0).any():
            return None
        owner = self._code_names.expression(owners[0])
        call = 'gradient_checkpointing_enable({"use_reentrant": False})'
        return Code.of(
            "Run once, before the loop. It takes effect only in training mode.", f"{owner}.{call}"
        )

    @cached_property
    def _transformers_layers(self) -> tuple[Mask, list[str]]:
        """A mask of the calls that `gradient_checkpointing_enable` would checkpoint, and the names
        of the models that contain them."""
        table, trace = self._table, self._table.trace
        in_forward = table.run_index.phases.of_op == FORWARD

        def calls_in(
            code: frames.FramePattern, choose: Any = nearest, is_around: bool = False
        ) -> Ints:
            frame = pick(choose(trace.frames.parent, is_in(trace, code)), trace.ops.frame)
            return module_calls_at(trace, np.where(in_forward, frame, NONE), is_around)

        layer = np.maximum(
            calls_in(trace_patterns.CHECKPOINTING_LAYER_FORWARD),
            calls_in(trace_patterns.CHECKPOINTING_LAYER_CALL, is_around=True),
        )
        owner = calls_in(trace_patterns.LIBRARY_MODEL, outermost)[layer >= 0]
        module = table.run_index.places.call_module[owner[owner >= 0]]
        names = table.strings.decode(np.unique(module))
        code_names = self._code_names
        is_sure = all(
            code_names.can_reach(name)
            and trace_patterns.SUPPORTS_GRADIENT_CHECKPOINTING.match(code_names.class_of(name))
            for name in names
        )
        supported = mask_of(layer, len(trace.calls))
        # transformers would nest one checkpoint in another, which is not what is predicted.
        is_nested = (
            supported & (pick(nearest(trace.calls.parent, supported), trace.calls.parent) >= 0)
        ).any()
        return supported & ~is_nested, names * is_sure
