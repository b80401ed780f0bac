"""`torch.no_grad()` around the forward passes that backward never runs through."""

from memprof.graph.matching import ops_named, under
from memprof.predict.compiled import require_eager
from memprof.predict.step import Step
from memprof.predict.step.unexecuted import passed_to_hooks
from memprof.semantics.operators import RECURRENT
from memprof.semantics.trace_patterns import HAS_FAST_PATH
from memprof.trace import NONE, Category, pick
from memprof.trace.columns import mask_of
from memprof.units import format_size

_NO_EFFECT_NOTE = (
    "no_grad changes nothing: no forward pass builds a graph that backward does not use."
)
_KERNELS_CAVEAT = (
    "Under no_grad, PyTorch may select other kernels for recurrent and built-in attention layers, "
    "which allocate up to {size} here."
)
_HOOKS_CAVEAT = (
    "Modules with hooks return up to {size}. Assumes that forward hooks keep these outputs."
)
_COLLECTED_NOTE = (
    "A list may collect up to {} of outputs if an option such as output_hidden_states is on. The "
    "recording does not show that, so this assumes that it is off."
)
_NO_SOURCE_NOTE = (
    "This recording does not show what variables hold, so without a graph the peak may be higher. "
    "Record it again, from a script whose source can be read."
)


def drop_graphs(step: Step) -> Step:
    table, run = step.facts.table, step.facts.table.run_index
    unused, ops, uses = step.facts.unused, table.trace.ops, table.trace.uses
    reads_weight = mask_of(uses.op[table.labelled(Category.PARAMETER)[uses.allocation]], len(ops))
    is_outside_modules = unused.ops & (ops.call == NONE)
    inside = unused.call >= 0
    wrapped = run.flow.downstream(
        inside | (is_outside_modules & reads_weight), inside | is_outside_modules
    )
    if not wrapped.any():
        return step.with_note(_NO_EFFECT_NOTE)
    require_eager(table, wrapped)
    may_differ = ops_named(table.trace, RECURRENT)
    may_differ |= pick(under(table.trace, HAS_FAST_PATH), ops.frame, False)
    step = step.with_caveat(pick(wrapped & may_differ, table.rows.maker, False), _KERNELS_CAVEAT)
    is_saved = pick(wrapped, step.holds.forward, False)
    saved = mask_of(step.copy_of[step.holds.tensor[is_saved]], len(table.rows))
    step = step.with_caveat(saved & passed_to_hooks(table), _HOOKS_CAVEAT)
    if size := step.peak_bytes(step.from_recorded(saved & step.facts.maybe_collected)):
        step = step.with_note(_COLLECTED_NOTE.format(format_size(size)))
    if not step.facts.has_outlines:
        step = step.with_note(_NO_SOURCE_NOTE)
    return step.without_holds(is_saved)
