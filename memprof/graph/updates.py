"""Follows the optimizer step through the graph, one weight at a time.

An update is elementwise, so the tensors of one operator belong to one weight. A `_foreach_` or
fused operator updates many weights at once, and keeps each weight's tensors at the same index of
all its lists.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from memprof.graph.flow import MADE, READ, Tensor, id_of
from memprof.graph.phases import OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.trace import NONE, Mask
from memprof.trace.shapes import BLOCK_UNIT, parse_shape, view_bytes


class UpdateGroup(NamedTuple):
    """The tensors of one operator that belong to the same weight."""

    allocations: list[int]
    bytes: int  # of the operator's view of the queried allocation


class Updates:
    """Works on allocations, since every version of a tensor belongs to the same weight."""

    def __init__(self, run: RunIndex) -> None:
        self._run, self._flow, uses = run, run.flow, run.trace.uses
        is_update = run.phases.of_op == OPTIMIZER
        self._is_update = is_update.tolist()
        self._view_bytes = view_bytes(run.strings, uses.shape, uses.dtype)
        self._groups: dict[int, dict[int, list[UpdateGroup]]] = {}
        whole = run.trace.allocations.bytes[uses.allocation]
        is_part = (2 * self._view_bytes <= whole) & (whole > BLOCK_UNIT)
        # For example a flat gradient, whose slices belong to different weights.
        self.is_sliced = run.usage.used_in(is_update[uses.op] & is_part)

    def search(self, start: int, stops: Mask) -> Iterator[int]:
        """Yields the allocations that share a group with `start`, directly or through other
        allocations. The search does not continue from `stops`."""

        def partners(tensor: Tensor) -> Iterator[Tensor]:
            groups = () if stops[id_of(tensor)] else self.groups(id_of(tensor))
            met = dict.fromkeys(each for group in groups for each in group.allocations)
            return (self._flow.versions(each)[0] for each in met)

        edges = self._flow.search(self._flow.versions(start)[0], partners)
        return (id_of(far) for _, far in edges)

    def groups(self, allocation: int) -> Iterator[UpdateGroup]:
        for tensor in self._flow.versions(allocation):
            for op in (*self._flow.before(tensor, MADE), *self._flow.after(tensor, READ)):
                if self._is_update[op]:
                    if op not in self._groups:
                        self._groups[op] = self._groups_in(op)
                    yield from self._groups[op].get(allocation, ())

    def _groups_in(self, op: int) -> dict[int, list[UpdateGroup]]:
        # A scalar, such as a learning rate or a step count, may be shared by all weights. In lists,
        # only equal shapes are grouped. Elsewhere shapes may differ, as factored moments' do.
        slots = self._slots(op)
        has_lists = any(index for _, index in slots)
        uses, text = self._run.trace.uses, self._run.strings.text
        lanes: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        found = defaultdict(list)
        for use, index in slots:
            allocation, shape = int(uses.allocation[use]), int(uses.shape[use])
            lane = lanes[index, shape if has_lists else not parse_shape(text(shape) or "[]")]
            lane.append(allocation)
            found[allocation].append(UpdateGroup(lane, int(self._view_bytes[use])))
        return found

    def _slots(self, op: int) -> list[tuple[int, int]]:
        """Returns a use of each of an operator's tensors, with that tensor's index in its list."""
        uses, listed, slots = self._run.trace.uses, Counter[int](), []
        read = set(map(id_of, self._flow.before(op, READ)))
        for use in range(*uses.op.searchsorted((op, op + 1))):
            position = uses.position[use]
            if uses.allocation[use] in read:
                slots.append((use, listed[position]))
            listed[position] += 1
        # Results are allocated in the order of the lists. Temporaries have no use to list.
        first_uses = (self._run.usage.first_use[id_of(each)] for each in self._flow.after(op, MADE))
        results = [int(use) for use in first_uses if use != NONE]
        length = max(listed.values(), default=0)
        if length in (1, len(results)):
            slots += [(use, index % length) for index, use in enumerate(results)]
        return slots
