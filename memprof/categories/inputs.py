"""Rules for what the model is given: the batch, and the buffers that no one lists."""

import re

import numpy as np

from memprof.categories.facts import Facts
from memprof.graph.phases import FORWARD, OTHER
from memprof.graph.places import in_scope, under
from memprof.trace import NEVER, Category, Evidence, Mask, pick
from memprof.trace.columns import least, marked
from memprof.trace.shapes import parse_shape

# Operators that select or move data without computing anything from it.
CUTS = re.compile(
    r"aten::(select|slice|narrow|index\w*|gather|stack|cat|to|_to_copy|clone|contiguous|copy_"
    r"|reshape|flatten|view|unsqueeze|squeeze|split\w*|chunk|unbind|pin_memory|detach_?|pad"
    r"|lift_fresh|\w+_like|new_\w+|permute|transpose)$"
)


def loaded(facts: Facts) -> Mask:
    in_loader = in_scope(facts.trace, r"enumerate\(DataLoader\)#", facts.blocks.start)
    return in_loader & ~facts.is_op_scratch


def module_state(facts: Facts) -> Mask:
    """Lasting, known only to modules, and not shaped like the batch."""
    uses, calls = facts.uses, facts.trace.calls
    in_loss = facts.strings.where(calls.label, lambda label: "Loss" in label)
    in_module = pick(~in_loss, facts.ops.call, False)
    building = under(facts.trace, "", "(__init__|_apply)$")
    own = facts.is_lasting & (facts.is_old | facts.made_under(building))
    own &= ~facts.stated(Category.ACTIVATION)
    statistics = facts.used_in(facts.strings.where(uses.argument, lambda a: "running_" in a))
    outside = ~in_module & np.isin(facts.phases.of_op, (FORWARD, OTHER))
    outside &= ~pick(building, facts.ops.frame, False)
    private = facts.used_by(in_module) & ~facts.used_by(outside)
    found: Mask = own & (
        statistics | (private & (facts.written_by(in_module) | ~_like_batch(facts)))
    )
    return found


def fed_to_model(facts: Facts) -> Mask:
    """It flows into the model's operators without depending on any weight."""
    model = facts.model_ops
    feeds = facts.used_by(facts.flow.upstream(model) & (facts.autograd.node < 0))
    computes = ~facts.strings.where(facts.ops.name, CUTS.match) & facts.users_of(facts.is_old)
    made_here = ~facts.made_by(model | computes) & ~facts.is_op_scratch & (facts.blocks.op >= 0)
    is_data = facts.is_given & (facts.is_old | made_here) & ~facts.stated(Category.ACTIVATION)
    found: Mask = is_data & feeds
    return found


def ready_for_forward(facts: Facts) -> Mask:
    """Without data flow: made just ahead of a forward pass, and alive when it starts."""
    runs = facts.phases.runs
    next_forward = np.append(np.where(runs.name == FORWARD, runs.start, NEVER)[1:], NEVER)
    ready = (facts.phase == OTHER) & (facts.blocks.end > pick(next_forward, facts.run, NEVER))
    ready &= ~np.isin(facts.blocks.bytes, facts.blocks.bytes[facts.labelled(Category.PARAMETER)])
    # What is never freed is more likely state, unless the recording is too short to tell.
    is_short = (runs.name == FORWARD).sum() == 1 and Evidence.OPERATORS in facts.trace.evidence
    found: Mask = ready & ((facts.blocks.end < NEVER) | is_short) & (not facts.has_flow)
    return found


def _like_batch(facts: Facts) -> Mask:
    """The batch is what layers are given besides weights and their own results. Masks and
    labels start with the same dimension as it."""
    uses, strings = facts.uses, facts.strings
    weights = facts.labelled(Category.PARAMETER)
    is_layer = facts.users_of(weights) & (facts.phases.of_op == FORWARD)
    is_data = (
        is_layer[uses.op]
        & ~weights[uses.allocation]
        & ~facts.made_by(facts.model_ops)[uses.allocation]
    )
    rows = np.flatnonzero(is_data & (uses.writes == 0))
    rows = least(uses.op[rows], rows, len(facts.ops))
    rows = rows[rows >= 0]
    # Positions that the model counts out for itself say nothing about the batch.
    from_outside = facts.flow.downstream(
        facts.users_of(facts.is_given & ~weights) & ~facts.model_ops, ~facts.model_ops
    )
    rows = rows[(facts.is_given | facts.made_by(from_outside))[uses.allocation[rows]]]
    # A table that is added to a weight is not the batch: a layer names its data, or runs first.
    named = strings.where(uses.argument[rows], lambda name: name in ("input", "indices", "src"))
    run = facts.phases.run_of_op[uses.op[rows]]
    rows = rows[named | (rows == least(run, rows, len(facts.phases.runs))[run])]
    fed = uses.allocation[rows]
    codes = np.unique(np.append(uses.shape[rows], uses.shape[facts.first_use[fed]]))
    batches = {shape[:2] for shape in map(parse_shape, strings.decode(codes[codes >= 0])) if shape}
    sizes = {shape[0] for shape in batches} - {1}

    def fits(text: str) -> bool:
        shape = parse_shape(text)[:2]
        if shape[:1] == (1,):  # tables are often stored with a leading 1
            return not sizes and (len(shape) == 1 or shape in batches)
        return bool(shape) and (shape[0] in sizes or shape[::-1] in batches)

    shape = pick(uses.shape, facts.first_use)
    is_table = strings.where(shape, lambda text: bool(sizes) and parse_shape(text)[:1] == (1,))
    return strings.where(shape, fits) | (marked(fed, facts.count) & ~is_table)
