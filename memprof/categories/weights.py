"""Rules for the model's and the optimizer's lasting state, where no one has stated it."""

import re

import numpy as np

from memprof.categories.facts import Facts
from memprof.categories.pairs import leaf_owners
from memprof.graph.phases import BACKWARD, OPTIMIZER, OPTIMIZER_STEP
from memprof.graph.places import in_scope, under
from memprof.trace import NEVER, Category, Evidence, Mask, pick
from memprof.trace.columns import marked
from memprof.trace.shapes import is_floating

_WEIGHT_ARGUMENT = re.compile(r"^(?!attn_)(\w+_)?(weight|bias|params)(_?\d)?$|^[wb]_(ih|hh)$")
_NOT_A_LAYER = re.compile(r"loss|entropy|lerp|bincount|histogram")
_PRODUCTS = ("aten::matmul", "aten::mm", "aten::addmm")


def averages(facts: Facts) -> Mask:
    """A copy of a weight that is updated, but is never run and updates nothing in turn."""
    phases, uses = facts.phases, facts.uses
    in_pass = phases.runs_model | (phases.of_op == BACKWARD)
    in_step = in_scope(facts.trace, OPTIMIZER_STEP, facts.ops.start)
    weights = facts.is_lasting & facts.used_by(in_pass)
    copies = facts.is_lasting & ~facts.used_by(in_pass | in_step)
    copies &= facts.written_by(np.cumsum(in_pass) > 0)
    copies &= np.isin(facts.blocks.bytes, facts.blocks.bytes[weights])
    if not copies.any():
        return copies
    updates = marked(uses.op[weights[uses.allocation] & (uses.writes > 0)], len(facts.ops))
    feeds = facts.used_by(facts.flow.upstream(updates & ~in_pass, ~in_pass))
    return copies & ~feeds & facts.written_by(facts.flow.downstream(facts.users_of(weights)))


def updated(facts: Facts) -> Mask:
    return facts.is_lasting & facts.is_run & facts.written_by(facts.phases.of_op == OPTIMIZER)


def weight_arguments(facts: Facts) -> Mask:
    """Finds the weights of a module that is never called, and those of fused or compiled code."""
    where, uses = facts.strings.where, facts.uses
    named = where(uses.argument, _WEIGHT_ARGUMENT.search)
    named &= ~where(facts.ops.name, _NOT_A_LAYER.search)[uses.op]
    return facts.is_given & facts.used_in(named) & (facts.is_lasting | facts.is_run)


def right_operands(facts: Facts) -> Mask:
    """`h @ w`. Where modules list their weights, what is left over is more likely data."""
    uses, ops = facts.uses, facts.ops
    if (facts.stated(Category.PARAMETER) & facts.is_run).any():
        return np.zeros(facts.count, bool)
    in_product = np.isin(ops.name, [facts.strings.find(name) for name in _PRODUCTS])[uses.op]
    in_addmm = (ops.name == facts.strings.find("aten::addmm"))[uses.op]
    is_weight = np.where(in_addmm, np.isin(uses.position, (0, 2)), uses.position == 1)
    in_forward = (facts.phases.of_op != BACKWARD) & (facts.phases.of_op != OPTIMIZER)
    found = (
        in_product & is_weight & in_forward[uses.op] & facts.strings.where(uses.dtype, is_floating)
    )
    is_left = facts.used_in(in_product & ~is_weight & in_forward[uses.op])
    chosen: Mask = facts.is_old & facts.used_in(found) & ~is_left
    return chosen


def leaves(facts: Facts) -> Mask:
    """With no module or optimizer to say otherwise, what receives a gradient is a weight."""
    if facts.stated(Category.PARAMETER).any():
        return np.zeros(facts.count, bool)
    owners, _ = leaf_owners(facts, facts.is_lasting & facts.is_run)
    first_operand = facts.used_in((facts.uses.position == 0) & _has_parameter(facts)[facts.uses.op])
    return marked(owners, facts.count) & ~first_operand


def built_by_module(facts: Facts) -> Mask:
    """Without data flow, a module's buffers cannot be told from its weights."""
    building = under(facts.trace, r"torch/nn/modules/", r"(__init__|_apply)$")
    building |= under(facts.trace, "", "(from_pretrained|load_state_dict)$")
    found: Mask = facts.made_under(building) & (facts.blocks.end == NEVER) & (not facts.has_flow)
    return found


def kept_by_optimizer(facts: Facts) -> Mask:
    updates = facts.phases.updates
    update = np.searchsorted(updates.start, facts.blocks.start, "right") - 1
    survives = facts.blocks.end > pick(updates.end, update, NEVER)
    if Evidence.OPERATORS not in facts.trace.evidence:
        survives &= facts.outlives_run
    # A hand-written step has no scope, so its last locals outlive its last operator.
    is_scoped = in_scope(facts.trace, OPTIMIZER_STEP, facts.blocks.start)
    later = pick(facts.phases.run_of_op, facts.last_user) > facts.run
    survives &= is_scoped | later | (facts.blocks.end == NEVER) | (not facts.has_flow)
    made_earlier = facts.is_old & facts.made_under(
        under(facts.trace, r"torch/optim/optimizer\.py$", "wrapper$")
    )
    found: Mask = ((facts.phase == OPTIMIZER) & survives) | made_earlier
    return found


def only_stepped(facts: Facts) -> Mask:
    return facts.is_lasting & facts.is_stepped & ~facts.is_run


def _has_parameter(facts: Facts) -> Mask:
    return facts.users_of(facts.labelled(Category.PARAMETER))
