"""The rules, in order. The first one that applies gives an allocation its category.

Memory is judged by who stated its role and by its lifetime. Only the line between weights, data
and results needs the data-flow graph, so a missing edge cannot spoil the other labels.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from memprof.categories import gradients, inputs, sizes, weights
from memprof.categories.facts import Facts
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER, OTHER
from memprof.graph.places import under
from memprof.trace import NEVER, Category, Evidence, Mask, Origin, Witness, pick
from memprof.trace.names import TIMELINE_FILE_CATEGORIES
from memprof.trace.shapes import LARGEST_NUMBER


class Rule(NamedTuple):
    category: Category
    reason: str
    applies: Callable[[Facts], Mask]


def _stated(category: Category, reason: str, *witnesses: Witness) -> Rule:
    return Rule(category, reason, lambda facts: facts.stated(category, *witnesses))


def _made_in(phase: int) -> Callable[[Facts], Mask]:
    return lambda facts: facts.phase == phase


def _made_by_forward(facts: Facts) -> Mask:
    """With no data flow and no backward pass to end it, a forward phase takes in whatever the
    program does between two calls of its model. Stacks tell that apart."""
    in_forward: Mask = facts.phase == FORWARD
    if facts.has_flow or not len(facts.trace.frames) or not facts.phases.runs_model.any():
        return in_forward
    before_backward = pick(np.append(facts.phases.runs.name[1:], OTHER), facts.run) == BACKWARD
    found: Mask = in_forward & (before_backward | ~facts.is_given)
    return found


def _workspace(facts: Facts) -> Mask:
    return facts.made_under(under(facts.trace, "", "at::cuda::"))


def _wrapped_number(facts: Facts) -> Mask:
    """`x * 2` puts the 2 in a tensor just before the operator starts."""
    blocks = facts.blocks
    following = np.append(facts.ops.start, [NEVER, NEVER])
    second_next = following[np.searchsorted(facts.ops.start, blocks.start) + 1]
    outside = (blocks.op < 0) & ~facts.is_old & (Evidence.OPERATORS in facts.trace.evidence)
    found: Mask = outside & (blocks.end < second_next) & (blocks.bytes <= LARGEST_NUMBER)
    return found


def _between_passes(facts: Facts) -> Mask:
    """Such as the norms that clip gradients. Results of the model are not among them."""
    after_backward = np.append(False, facts.phases.runs.name == BACKWARD)[facts.run.clip(0)]
    following = np.append(facts.phases.runs.start, [NEVER, NEVER])[facts.run + 1]
    found: Mask = (facts.phase == OTHER) & after_backward & (facts.blocks.end < following)
    return found


C = Category
RULES = (
    *(_stated(each, "labelled so in the file", Witness.FILE) for each in TIMELINE_FILE_CATEGORIES),
    Rule(
        C.UNKNOWN, "only an operator's net bytes are known", lambda f: f.blocks.origin == Origin.NET
    ),
    Rule(C.GRADIENT, "the .grad of a tensor", gradients.stated),
    Rule(C.COMMUNICATION, "made by FSDP to gather or reduce", gradients.fsdp_staging),
    Rule(C.COMMUNICATION, "a bucket that backward reduces across ranks", gradients.buckets),
    Rule(C.BUFFER, "a copy of a weight that is updated but never run", weights.averages),
    _stated(C.PARAMETER, "a parameter of a module or an optimizer"),
    _stated(C.BUFFER, "a buffer of a module"),
    _stated(C.OPTIMIZER_STATE, "in an optimizer's state"),
    Rule(C.TEMPORARY, "the workspace of a math library", _workspace),
    Rule(C.GRADIENT, "kept or added to by AccumulateGrad", gradients.accumulated),
    Rule(C.GRADIENT, "filled by backward and read by the optimizer", gradients.stepped),
    Rule(C.GRADIENT, "cleared by zero_grad", gradients.cleared),
    Rule(C.GRADIENT, "made by backward and alive after it", gradients.left_by_backward),
    Rule(C.GRADIENT, "alive as backward ends, and sized like a weight", gradients.ends_backward),
    Rule(C.PARAMETER, "run by forward and updated after backward", weights.updated),
    Rule(C.PARAMETER, "given to a layer as its weight or bias", weights.weight_arguments),
    Rule(C.PARAMETER, "the lasting right side of a matrix product", weights.right_operands),
    Rule(C.PARAMETER, "a lasting tensor that receives a gradient", weights.leaves),
    Rule(C.PARAMETER, "made as a module was built or moved", weights.built_by_module),
    Rule(C.OPTIMIZER_STATE, "made by the optimizer and kept", weights.kept_by_optimizer),
    Rule(C.OPTIMIZER_STATE, "lasting, and used only by the optimizer", weights.only_stepped),
    Rule(C.GRADIENT, "an earlier block, freed, and sized like a gradient", sizes.old_gradients),
    Rule(C.PARAMETER, "an earlier block sized like a gradient", sizes.old_weights),
    Rule(C.OPTIMIZER_STATE, "a further earlier block sized like a gradient", sizes.old_state),
    Rule(C.INPUT, "made by a DataLoader", inputs.loaded),
    Rule(C.BUFFER, "lasting, private to modules, and unlike the batch", inputs.module_state),
    Rule(C.INPUT, "flows into the model and depends on no weight", inputs.fed_to_model),
    Rule(C.INPUT, "made ahead of a forward pass and alive in it", inputs.ready_for_forward),
    Rule(C.TEMPORARY, "freed inside the operator that made it", lambda f: f.is_op_scratch),
    Rule(C.ACTIVATION, "recomputed in backward", lambda f: f.made_by(f.recomputes)),
    Rule(C.ACTIVATION, "saved for backward", lambda f: f.is_saved),
    Rule(C.TEMPORARY, "a number wrapped for one operator", _wrapped_number),
    Rule(C.TEMPORARY, "scratch of the optimizer's step", _made_in(OPTIMIZER)),
    Rule(C.ACTIVATION, "made by a forward pass", _made_by_forward),
    Rule(
        C.ACTIVATION,
        "kept by the graph of a double backward",
        lambda f: f.made_by(f.keeps_graph) & f.outlives_run,
    ),
    Rule(C.AUTOGRAD_DETAIL, "made by backward and not a gradient", _made_in(BACKWARD)),
    Rule(C.TEMPORARY, "scratch between backward and what follows", _between_passes),
    Rule(C.ACTIVATION, "computed from the model's results", lambda f: f.made_by(f.model_ops)),
    _stated(C.ACTIVATION, "the result of an earlier forward pass"),
    Rule(
        C.UNTRACED,
        "from before the recording",
        lambda f: f.is_old & ~f.is_mentioned & (f.blocks.frame < 0),
    ),
    Rule(C.UNKNOWN, "no rule applies", lambda f: np.ones(f.count, bool)),
)
