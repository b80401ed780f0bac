"""The pass for what the model is given: the batch, and the buffers that no one lists."""

from memprof.graph.matching import in_scope, ops_named, under
from memprof.graph.run_index import RunIndex
from memprof.inference.labels import Labels
from memprof.inference.rules.batch import is_like_batch
from memprof.inference.rules.targets import is_target
from memprof.inference.rules.weights import model_ops
from memprof.semantics import marks, operators
from memprof.trace import Category, Mask, pick
from memprof.trace.columns import mask_of


def find_data(run: RunIndex, labels: Labels) -> Labels:
    """The weights are known, so the model is whatever depends on them. What flows into it from
    outside is either the batch or a module's own state. No trace says which, but a module keeps
    its state to itself, and does not shape it like the batch."""
    model = model_ops(run, labels)
    labels = labels.give(Category.INPUT, "made by a DataLoader", loaded(run))
    is_state = _module_state(run, labels, model)
    labels = labels.give(
        Category.BUFFER, "lasting, private to modules, and unlike the batch", is_state
    )
    is_fed = _fed_to_model(run, labels, model)
    return labels.give(Category.INPUT, "flows into the model and depends on no weight", is_fed)


def loaded(run: RunIndex) -> Mask:
    in_loader = in_scope(run.trace, marks.DATA_LOADER, run.trace.allocations.start)
    return in_loader & ~run.lifetimes.is_scratch


def _module_state(run: RunIndex, labels: Labels, model: Mask) -> Mask:
    trace, lifetimes, usage = run.trace, run.lifetimes, run.usage
    persistent = labels.missing & lifetimes.is_persistent & ~usage.stated(Category.ACTIVATION)
    persistent &= lifetimes.is_preexisting | usage.made_under(marks.BUILDING)
    in_module = trace.ops.call >= 0
    is_building = pick(under(trace, marks.BUILDING), trace.ops.frame, False)
    elsewhere = run.phases.forward_or_other() & ~in_module & ~is_building
    private = persistent & usage.used_by(in_module) & ~usage.used_by(elsewhere)
    is_statistic = usage.used_in(usage.as_argument(operators.STATISTICS_ARGUMENTS))
    is_statistic &= persistent | usage.made_under(marks.MATERIALIZING)
    state = is_statistic | (private & usage.written_by(in_module))
    constants = private & ~state
    weights = labels.of(Category.PARAMETER, Category.COMMUNICATION)  # FSDP runs gathered copies
    for is_data in (is_like_batch, is_target):
        if constants.any():
            constants &= ~is_data(run, weights, model)
    return state | constants


def _fed_to_model(run: RunIndex, labels: Labels, model: Mask) -> Mask:
    """Old data, and what is made for the model or merely cut from that. What is computed from old
    data, or copied from a buffer, is an activation."""
    flow, lifetimes = run.flow, run.lifetimes
    is_outside = run.phases.forward_or_other()
    computes = flow.readers_of(lifetimes.is_preexisting & run.usage.used_by(is_outside & ~model))
    computes &= ~ops_named(run.trace, operators.CUTS)
    computes |= flow.dependents(labels.of(Category.BUFFER), is_outside & ~model)
    is_made = run.usage.made_by(~model & ~computes) & ~lifetimes.is_scratch
    is_data = (
        lifetimes.is_given
        & (lifetimes.is_preexisting | is_made)
        & ~run.usage.stated(Category.ACTIVATION)
    )
    # What backward needs was given to the model too, even if the profiler lost that operator.
    makes_saved = mask_of(run.trace.allocations.op[run.saves.allocation], len(model)) & is_outside
    return is_data & flow.inputs_of(flow.upstream(model | makes_saved, is_outside))
