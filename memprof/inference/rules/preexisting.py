"""The passes for preexisting blocks, of which only the size and perhaps the stack are known.

`memprof.inference.preexisting.estimate` has matched these blocks to the weights, gradients and
optimizer state that it expects. A snapshot with no history, or with a truncated one, may also have
the stack that allocated each live block.
"""

from functools import partial

from memprof.graph.phases import from_engine
from memprof.inference.preexisting.blocks import Role
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.semantics import trace_patterns
from memprof.trace import Category, Evidence, Mask, pick


def _matched(role: Role, context: RuleContext) -> Mask:
    assert context.estimate is not None, "this rule belongs in AFTER_ESTIMATE"
    return context.estimate.blocks.get(role, context.nothing())


def _forward_stacks(context: RuleContext) -> Mask:
    run = context.run
    if run.trace.has(Evidence.OPERATORS):
        return context.nothing()
    return run.lifetimes.is_preexisting & run.usage.made_under(trace_patterns.MODULE_CODE)


def _backward_stacks(context: RuleContext) -> Mask:
    run = context.run
    if run.trace.has(Evidence.OPERATORS):
        return context.nothing()
    return run.lifetimes.is_preexisting & pick(
        from_engine(run.trace), run.trace.allocations.frame, False
    )


BLOCK_SIZES = Pass(
    "block sizes",
    Traces.ALL,
    (
        Rule(
            Category.PARAMETER,
            "preexisting, kept between steps, and the size of a gradient",
            partial(_matched, Role.TRAINED_WEIGHT),
        ),
        Rule(
            Category.GRADIENT,
            "preexisting, freed during the recording, and the size of a gradient",
            partial(_matched, Role.FREED_GRADIENT),
        ),
        Rule(
            Category.OPTIMIZER_STATE,
            "preexisting, and a further block with the size of a trained weight",
            partial(_matched, Role.STATE),
        ),
    ),
)

BLOCK_SIZES_WITHOUT_IDS = Pass(
    "block sizes",
    Traces.WITHOUT_IDS,
    (
        Rule(
            Category.GRADIENT,
            "preexisting, and the size of a gradient that backward accumulates",
            partial(_matched, Role.ACCUMULATED_GRADIENT),
        ),
        Rule(
            Category.AUTOGRAD_DETAIL,
            "allocated by backward, and not a parameter's gradient",
            partial(_matched, Role.INCOMING_GRADIENT),
        ),
        Rule(
            Category.GRADIENT,
            "alive at the end of backward, and the size of a weight",
            partial(_matched, Role.SHORT_LIVED_GRADIENT),
        ),
        Rule(
            Category.PARAMETER,
            "preexisting, never freed, and twice the size of a gradient",
            partial(_matched, Role.MASTER_WEIGHT),
        ),
        Rule(
            Category.OPTIMIZER_STATE,
            "preexisting, never freed, and twice the size of a gradient",
            partial(_matched, Role.MASTER_STATE),
        ),
        Rule(
            Category.PARAMETER,
            "never freed, and of a size that repeats with the layers",
            partial(_matched, Role.FROZEN_WEIGHT),
        ),
    ),
)

BLOCK_STACKS = Pass(
    "block stacks",
    Traces.WITHOUT_IDS,
    (
        Rule(Category.ACTIVATION, "allocated by a forward pass", _forward_stacks),
        Rule(
            Category.GRADIENT,
            "allocated by backward, and the size of a weight",
            partial(_matched, Role.GRADIENT_BY_STACK),
        ),
        Rule(
            Category.AUTOGRAD_DETAIL,
            "allocated by backward, and not a parameter's gradient",
            _backward_stacks,
        ),
    ),
)
