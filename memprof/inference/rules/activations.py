"""The passes for what the model computes.

Weights, data and temporaries are labelled by now. So everything else that backward needs is an
activation, and so is everything that a forward pass computes from them.
"""

from memprof.graph.phases import BACKWARD, FORWARD
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.fallback import between_passes
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.inference.rules.weights import model_ops
from memprof.trace import Category, Mask, Origin


def _recomputed(context: RuleContext) -> Mask:
    return context.run.flow.results_of(context.run.nested.recomputes)


def _saved(context: RuleContext) -> Mask:
    return context.run.is_saved


def _computed_from_inputs(context: RuleContext) -> Mask:
    run, labels = context.run, context.labels
    model = model_ops(run, labels)
    in_forward = model & (run.phases.of_op == FORWARD)
    return run.flow.results_of(_from_data(run, labels, model) | in_forward)


def _other_forward_results(context: RuleContext) -> Mask:
    """An attention mask may be computed from no input, and compiled kernels record no inputs. So
    this rule asks only when a tensor was allocated."""
    run, allocations = context.run, context.run.trace.allocations
    has_no_maker: Mask = (allocations.op < 0) | (allocations.origin != Origin.REPORTED)
    has_no_maker &= run.lifetimes.phase == FORWARD
    return run.flow.results_of(run.phases.of_op == FORWARD) | has_no_maker


def _double_backward_graph(context: RuleContext) -> Mask:
    run = context.run
    return run.flow.results_of(run.nested.creates_graph) & run.lifetimes.outlives_span


def _computed_from_outputs(context: RuleContext) -> Mask:
    run = context.run
    after_forward = model_ops(run, context.labels) & (run.phases.of_op != FORWARD)
    return run.flow.results_of(after_forward) & ~between_passes(context)


def _from_data(run: RunIndex, labels: Labels, model: Mask) -> Mask:
    """Selects the operators outside the model that depend on the data or on a buffer. One that runs
    outside a forward phase must also feed the model."""
    prepares = run.phases.forward_or_other() & ~model
    sources = labels.of(Category.INPUT, Category.BUFFER)
    descends: Mask = run.flow.dependents(sources, prepares)
    is_outside_forward = descends & (run.phases.of_op != FORWARD)
    if is_outside_forward.any():
        descends = descends & (~is_outside_forward | run.flow.upstream(model, descends))
    return descends


def _recomputed_without_ids(context: RuleContext) -> Mask:
    return context.run.usage.made_by(context.run.nested.recomputes)


def _forward_without_ids(context: RuleContext) -> Mask:
    """If no backward pass ends it, a forward phase includes whatever the program does between two
    calls of its model. Stacks distinguish that work from the model's."""
    run = context.run
    in_forward: Mask = run.lifetimes.phase == FORWARD
    if not len(run.trace.frames) or not run.phases.runs_model.any():
        return in_forward
    next_phase = run.phases.following(run.lifetimes.span)
    found: Mask = in_forward & ((next_phase == BACKWARD) | ~run.lifetimes.is_external)
    return found


def _double_backward_without_ids(context: RuleContext) -> Mask:
    run = context.run
    return run.usage.made_by(run.nested.creates_graph) & run.lifetimes.outlives_span


ACTIVATIONS = Pass(
    "activations",
    Traces.WITH_IDS,
    (
        Rule(Category.ACTIVATION, "recomputed in backward", _recomputed),
        Rule(Category.ACTIVATION, "saved for backward", _saved),
        Rule(
            Category.ACTIVATION,
            "computed from the data, a buffer or a weight",
            _computed_from_inputs,
        ),
        Rule(Category.ACTIVATION, "allocated by a forward pass", _other_forward_results),
        Rule(Category.ACTIVATION, "kept by the graph of a double backward", _double_backward_graph),
        Rule(Category.ACTIVATION, "computed from the model's outputs", _computed_from_outputs),
    ),
)

ACTIVATIONS_WITHOUT_IDS = Pass(
    "activations",
    Traces.WITHOUT_IDS,
    (
        Rule(Category.ACTIVATION, "recomputed in backward", _recomputed_without_ids),
        Rule(Category.ACTIVATION, "saved for backward", _saved),
        Rule(Category.ACTIVATION, "allocated by a forward pass", _forward_without_ids),
        Rule(
            Category.ACTIVATION,
            "kept by the graph of a double backward",
            _double_backward_without_ids,
        ),
    ),
)
