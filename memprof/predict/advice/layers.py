"""Which modules to checkpoint, and the code that does it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.matching import calls_running, is_in
from memprof.graph.phases import FORWARD
from memprof.predict.advice.code import Code
from memprof.predict.advice.fixes import NO_CACHE
from memprof.predict.advice.option import Cost, Option
from memprof.predict.advice.trials import Trials
from memprof.predict.change import Change
from memprof.predict.changes.checkpoint import TWICE
from memprof.predict.modules import described
from memprof.semantics import frames, marks
from memprof.trace import NONE, Category, Ints, Mask, pick
from memprof.trace.columns import mask_of, scatter_add
from memprof.trace.nesting import depths, levels, nearest, outermost

_DEPTHS = 4  # of module calls, that are tried where there are no repeated layers to take


class Layers:
    """The set of modules whose checkpointing lowers the peak most, in calling order."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._facts, self._table = trials, trials.step.facts, trials.table
        self._spelling = trials.names
        self.names: list[str] = []
        with suppress(EvidenceError):  # it has no modules, no backward pass, or is compiled
            self.names = self._best()

    def _best(self) -> list[str]:
        """Judged by what is held when backward begins, as the peak may be in the update for now.
        Repeated layers are what people expect, so others must halve what those leave."""
        best: list[str] = []
        lowest = self._held(())
        for names in self._candidates():
            held = self._held(names) if names else lowest
            if lowest - held > (lowest // 2 if best else 0):
                best, lowest = names, held
        return best

    def _held(self, names: Sequence[str]) -> int:
        step = Change(checkpoint=tuple(names)).apply(self._trials.step)
        passing = step.labelled(Category.ACTIVATION, Category.AUTOGRAD_DETAIL)
        return step.highest(passing & (step.tensors.device == self._trials.device))

    def _candidates(self) -> Iterator[list[str]]:
        modules, module = self._facts.modules, self._table.run_index.places.call_module
        decode, depth = self._table.strings.decode, depths(self._table.trace.calls.parent)
        allowed = set(decode(np.unique(module[modules.has_run & self._saves_its_own()])))
        allowed -= {self._spelling.root, *decode(np.unique(module[self._is_unsafe()]))}
        allowed = set(filter(self._spelling.can_reach, allowed))
        switched = set(decode(np.unique(module[self._switched[0]])))
        yield [name for name in modules.names if name in switched] * (switched <= allowed)
        yield [name for name in modules.layers if name in allowed]
        for level in range(_DEPTHS):
            own = set(decode(np.unique(module[modules.has_run & (depth == level)])))
            yield [name for name in modules.names if name in own and name in allowed]

    def _saves_its_own(self) -> Mask:
        """For each call: it saves more of what it makes than the one result that it hands on."""
        table, saves = self._table, self._facts.saves
        saved = np.unique(saves.allocation)
        call = pick(table.trace.ops.call, table.rows.maker[saved])
        return self._with_inner(scatter_add(call, 1, len(table.trace.calls))) > 1

    def _is_unsafe(self) -> Mask:
        """For each call: it changes its state or what it was given, so a second run differs."""
        table, calls, uses = self._table, self._table.trace.calls, self._table.trace.uses
        writes = (uses.writes > 0) & (table.run_index.phases.of_op[uses.op] == FORWARD)
        writes &= table.labelled(Category.ACTIVATION, Category.INPUT)[uses.allocation]
        call = table.trace.ops.call[uses.op[writes]]
        is_stateful = self._facts.changes_state & (table.run_index.phases.of_op == FORWARD)
        found = self._with_inner(scatter_add(table.trace.ops.call, is_stateful, len(calls))) > 0
        made = table.rows.start[uses.allocation[writes]]
        while (is_given := (call >= 0) & (made < pick(calls.start, call))).any():
            found[call[is_given]] = True
            call = np.where(is_given, pick(calls.parent, call), NONE)
        return found

    def _with_inner(self, counts: Ints) -> Ints:
        parent, counts = self._table.trace.calls.parent, counts.copy()
        for level in reversed(levels(parent)[1:]):
            np.add.at(counts, parent[level], counts[level])
        return counts

    def first(self, count: int) -> Option:
        """Early layers hold their activations longest, so they go first."""
        names, trace = self.names[:count], self._table.trace
        chosen = self._facts.modules.calls_of(names)
        inside = pick(nearest(trace.calls.parent, chosen), trace.ops.call) >= 0
        code = self._switch(chosen) or self._wrapper(names)
        if (self._facts.is_cache & pick(inside, self._table.rows.maker, False)).any():
            code += NO_CACHE
        if (self._facts.gathers_statistics & inside).any():
            code += Code.of(TWICE)
        share = f"the first {count} of {len(self.names)} in " * (count < len(self.names))
        title = f"checkpoint {share}{described(self.names)}"
        return Option(title, Cost.TIME, code, Change(checkpoint=tuple(names)))

    def _wrapper(self, names: list[str]) -> Code:
        return Code.of(
            "Once, before the loop. Each runs twice, so it must not change a list it is given.",
            *self._spelling.loop(names),
            "    module.forward = partial(checkpoint, module.forward, use_reentrant=False)",
            imports=(
                "from functools import partial",
                "from torch.utils.checkpoint import checkpoint",
            ),
        )

    def _switch(self, chosen: Mask) -> Code | None:
        """That of transformers, if it would take just these layers. It ignores any in eval mode."""
        calls = self._table.trace.calls
        switched, owners = self._switched
        if len(owners) != 1 or (switched != chosen).any() or (calls.training[chosen] == 0).any():
            return None
        owner = self._spelling.expression(owners[0])
        call = 'gradient_checkpointing_enable({"use_reentrant": False})'
        return Code.of("Once, before the loop. It acts only in training mode.", f"{owner}.{call}")

    @cached_property
    def _switched(self) -> tuple[Mask, list[str]]:
        """The calls of the layers that transformers can checkpoint, and the models they are in."""
        table, trace = self._table, self._table.trace
        in_forward = table.run_index.phases.of_op == FORWARD

        def calls_in(code: frames.Code, choose: Any = nearest, is_around: bool = False) -> Ints:
            frame = pick(choose(trace.frames.parent, is_in(trace, code)), trace.ops.frame)
            return calls_running(trace, np.where(in_forward, frame, NONE), is_around)

        layer = np.maximum(
            calls_in(marks.IN_A_SWITCHED_LAYER),
            calls_in(marks.AROUND_A_SWITCHED_LAYER, is_around=True),
        )
        owner = calls_in(marks.LIBRARY_MODEL, outermost)[layer >= 0]
        module = table.run_index.places.call_module[owner[owner >= 0]]
        names = table.strings.decode(np.unique(module))
        spelling = self._spelling
        is_sure = all(
            spelling.can_reach(name) and marks.HAS_THE_SWITCH.match(spelling.class_of(name))
            for name in names
        )
        switched = mask_of(layer, len(trace.calls))
        # It would checkpoint one inside another, which is not the change that is predicted.
        is_nested = (
            switched & (pick(nearest(trace.calls.parent, switched), trace.calls.parent) >= 0)
        ).any()
        return switched & ~is_nested, names * is_sure
