"""What the rules may ask about each allocation. Every answer is a column."""

from functools import cached_property

import numpy as np

from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER, phases_of_blocks
from memprof.graph.structure import Structure
from memprof.trace import (
    BEFORE,
    NEVER,
    NONE,
    Category,
    Evidence,
    Ints,
    Mask,
    RecordScope,
    Witness,
    pick,
)
from memprof.trace.columns import greatest, least, marked, total

ZERO_GRAD = r"Optimizer\.zero_grad#"


class Facts:
    def __init__(self, structure: Structure) -> None:
        self.structure, self.strings = structure, structure.strings
        self.trace = trace = structure.trace
        self.blocks, self.ops, self.uses = trace.allocations, trace.ops, trace.uses
        self.autograd, self.phases, self.flow = structure.autograd, structure.phases, structure.flow
        self.has_flow = Evidence.TENSORS in trace.evidence
        self.count = len(self.blocks)
        # The recorder saw neither the making of an old block, nor the end of an open one.
        self.is_old = trace.gaps.hides_start(self.blocks.start)
        self.is_open = trace.gaps.hides_end(self.blocks.end)
        self.on_cpu = self.blocks.device == self.strings.find("cpu")
        phase, run = phases_of_blocks(trace, self.phases)
        self.phase = np.where(self.is_old, NONE, phase)
        self.run = np.where(self.is_old, NONE, run)
        self.category = np.full(self.count, NONE)  # filled in as the rules run

    def labelled(self, *categories: Category) -> Mask:
        return np.isin(self.category, self.strings.codes(categories))

    def stated(self, role: str, *witnesses: Witness) -> Mask:
        roles = self.trace.roles
        said = roles.role == self.strings.find(role)
        if witnesses:
            said &= np.isin(roles.witness, witnesses)
        return marked(roles.allocation[said], self.count)

    def used_by(self, ops: Mask) -> Mask:
        return self.used_in(ops[self.uses.op])

    def written_by(self, ops: Mask) -> Mask:
        return self.used_in(ops[self.uses.op] & (self.uses.writes > 0))

    def used_in(self, uses: Mask) -> Mask:
        return marked(self.uses.allocation[uses], self.count)

    def users_of(self, blocks: Mask) -> Mask:
        return marked(self.uses.op[blocks[self.uses.allocation]], len(self.ops))

    def made_by(self, ops: Mask) -> Mask:
        return pick(ops, self.blocks.op, False)

    def made_under(self, frames: Mask) -> Mask:
        return pick(frames, self.blocks.frame, False)

    @cached_property
    def first_use(self) -> Ints:
        return least(self.uses.allocation, np.arange(len(self.uses)), self.count)

    @cached_property
    def last_user(self) -> Ints:
        return greatest(self.uses.allocation, self.uses.op, self.count)

    @cached_property
    def last_use_time(self) -> Ints:
        """When the last operator to make or read it ended."""
        read = greatest(self.uses.allocation, self.ops.end[self.uses.op], self.count, BEFORE)
        return np.maximum(read, pick(self.ops.end, self.blocks.op, BEFORE))

    @cached_property
    def is_mentioned(self) -> Mask:
        return (self.first_use >= 0) | marked(self.trace.roles.allocation, self.count)

    @cached_property
    def is_run(self) -> Mask:
        """Given to an operator of a forward pass."""
        return self.used_by(self.phases.of_op == FORWARD)

    @cached_property
    def is_stepped(self) -> Mask:
        """Given to an operator of an optimizer's step."""
        return self.used_by(self.phases.of_op == OPTIMIZER)

    @cached_property
    def is_given(self) -> Mask:
        """Not computed by the model: from before the window, or made outside any pass."""
        in_pass = np.isin(self.phase, (BACKWARD, OPTIMIZER)) | self.made_by(self.phases.runs_model)
        found: Mask = ~in_pass & (self.blocks.call == NONE)
        return found

    @cached_property
    def is_lasting(self) -> Mask:
        found: Mask = self.is_given & (self.is_old | (self.blocks.end == NEVER))
        return found

    @cached_property
    def model_ops(self) -> Mask:
        """Operators that depend on a weight. Only rules after those for weights may ask."""
        return self.flow.downstream(self.users_of(self.labelled(Category.PARAMETER)))

    @cached_property
    def is_op_scratch(self) -> Mask:
        if Evidence.OPERATORS not in self.trace.evidence:
            return np.zeros(self.count, bool)
        return self.blocks.end <= pick(self.ops.end, self.blocks.op, BEFORE)

    @cached_property
    def outlives_run(self) -> Mask:
        """Alive after the stretch of its phase that made it."""
        runs = self.phases.runs
        # A snapshot shows only requests, so a phase is sure to be over when the next one starts.
        known = Evidence.OPERATORS in self.trace.evidence
        over = runs.end if known else np.append(runs.start[1:], NEVER - 1)[: len(runs)]
        return self.blocks.end > pick(over, self.run, NEVER)

    @cached_property
    def freeing_node(self) -> Ints:
        return pick(self.autograd.node, self.blocks.free_op)

    @cached_property
    def is_inside_node(self) -> Mask:
        """Operators that a backward node runs, as opposed to the node itself."""
        node, scope = self.autograd.node, self.ops.record_scope
        found: Mask = (
            (node >= 0) & (node != np.arange(len(node))) & (scope != RecordScope.BACKWARD_FUNCTION)
        )
        return found

    @cached_property
    def keeps_graph(self) -> Mask:
        """Operators of a backward pass that is itself recorded, as `create_graph=True` asks.

        There most nodes end with gradients still enabled. Recomputation enables them too, but
        only until the node's real work starts.
        """
        ops, node, run = self.ops, self.autograd.node, self.phases.run_of_op
        inner = np.flatnonzero(self.is_inside_node)
        last = greatest(node[inner], inner, len(ops))
        last, count = last[last >= 0], len(self.phases.runs)
        votes = total(run[last], np.where(ops.sequence[last] >= 0, 1, -1), count)
        return (votes[run] > 0) & (node >= 0)

    @cached_property
    def recomputes(self) -> Mask:
        """Forward operators that checkpointing runs again inside a backward node."""
        ops, node = self.ops, self.autograd.node
        in_module = pick(self.trace.calls.start, ops.call, BEFORE) >= pick(ops.start, node)
        return self.is_inside_node & (in_module | ((ops.sequence >= 0) & ~self.keeps_graph))

    @cached_property
    def is_saved(self) -> Mask:
        """Read or released by a backward pass that did not make it, or recomputed for one."""
        phases, run = self.phases, self.run
        if Evidence.OPERATORS not in self.trace.evidence:
            freed_in = np.searchsorted(phases.runs.start, self.blocks.end, "right") - 1
            in_backward = self.blocks.end <= pick(phases.runs.end, freed_in)
            in_backward &= pick(phases.runs.name, freed_in) == BACKWARD
            found: Mask = in_backward & (self.phase == FORWARD)
            return found
        is_work = (self.autograd.node >= 0) & ~self.autograd.accumulates
        releases = pick(is_work, self.blocks.free_op, False)
        holder = np.where(releases, self.blocks.free_op, NONE)
        reads = is_work[self.uses.op]
        holder = np.maximum(
            holder, greatest(self.uses.allocation[reads], self.uses.op[reads], self.count)
        )
        again = self.made_by(self.recomputes) & ~pick(self.recomputes, holder, True)
        later = (pick(phases.run_of_op, holder) > run) & (holder >= 0)
        return (later | again | self.stated("saved")) & ~self.is_op_scratch
