"""The previous step's gradients, alive through a forward pass that does not need them."""

from collections.abc import Iterator

import numpy as np

from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.kind import FindingKind
from memprof.analyses.findings.script_edits import Action, ScriptEdit
from memprof.graph.matching import ops_named, scopes_named, under
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER, OTHER
from memprof.semantics.operators import ZEROES
from memprof.semantics.optimizers import STEP
from memprof.semantics.trace_patterns import LIGHTNING
from memprof.trace import BEFORE, NEVER, Category, Evidence, Ints, Mask, pick
from memprof.trace.columns import scatter_add
from memprof.trace.nesting import latest

_MESSAGE = "The last step's gradients stay alive through the forward pass"
_ZERO_GRAD = (
    "Right after optimizer.step(). Keep your current zero_grad call too.",
    "optimizer.zero_grad(set_to_none=True)",
)


def find(context: FindingContext, unexplained: Mask) -> Iterator[Finding]:
    rows, run = context.rows, context.run
    is_gradient = unexplained & context.labelled(Category.GRADIENT)
    is_gradient &= (rows.hold < 0) | context.strings.where(
        rows.holder, lambda name: ".grad" in name
    )
    zeroes = ops_named(context.trace, ZEROES) & (run.autograd.node < 0)
    is_zeroed = run.usage.written_by(zeroes)
    code = _ZERO_GRAD if len(scopes_named(context.trace, STEP)) else ()
    yield from _freed_late(context, is_gradient & ~is_zeroed, code)
    own = np.flatnonzero(is_gradient & is_zeroed)
    if len(own) and not _accumulates(context):
        size, _ = context.peak_of(own)
        fix = "Call `optimizer.zero_grad(set_to_none=True)`."
        line = context.strings.text(run.places.op_source[zeroes][-1])
        yield Finding(
            own,
            size,
            line,
            None,
            f"{_MESSAGE}, filled with zeros.",
            fix,
            release=_release_when_zeroed(context, own, zeroes),
            code=code,
        )


def _release_when_zeroed(context: FindingContext, own: Ints, zeroes: Mask) -> Release:
    """With `set_to_none=True`, each gradient is freed when it is first zeroed, and the tensor that
    backward would have added to it becomes the new gradient."""
    uses, ops = context.trace.uses, context.trace.ops
    uses = uses.take(zeroes[uses.op] & (uses.writes > 0))
    stored = context.run.accumulations
    added, gradient, node = stored.incoming, stored.gradient, stored.node
    is_added = np.isin(gradient, own) & (added != gradient)
    asked = np.append(own, gradient[is_added])
    since = np.append(np.zeros_like(own), node[is_added])
    zeroing = pick(uses.op, latest(uses.allocation, -uses.op, asked, -since))
    return Release(
        np.append(own, added[is_added]), pick(ops.start, zeroing, NEVER), is_replaced=True
    )


def _freed_late(
    context: FindingContext, is_gradient: Mask, code: tuple[str, ...]
) -> Iterator[Finding]:
    """Finds gradients that outlive a forward pass and are freed before any backward pass or update.
    Accumulated gradients, by contrast, reach one of those."""
    run = context.run
    rows, lifetimes, spans = context.rows, run.lifetimes, run.phases.spans
    forward = spans.take(spans.name == FORWARD)
    consumers = spans.take(np.isin(spans.name, (BACKWARD, OPTIMIZER)))
    last_forward, last_consumer = (
        each.start.searchsorted(rows.end) - 1 for each in (forward, consumers)
    )
    since, until = pick(forward.start, last_forward, BEFORE), pick(forward.end, last_forward)
    is_stale = is_gradient & (pick(consumers.start, last_consumer, BEFORE) < since)
    is_stale &= context.last_needed_at < since
    # A never-freed gradient counts if its update ran and its pass's other gradients are alive too.
    had_update = (pick(consumers.name, last_consumer) == OPTIMIZER) & (lifetimes.phase == BACKWARD)
    had_update &= ~np.isin(lifetimes.span, lifetimes.span[is_gradient & ~context.at_peak])
    is_at_peak = context.at_peak & (since <= context.peak.time_ns)
    is_kept = np.where(
        lifetimes.is_never_freed, had_update & is_at_peak, is_at_peak | (rows.end >= until)
    )
    own = np.flatnonzero(is_stale & is_kept)
    if len(own):
        size = int(scatter_add(last_forward[own], rows.bytes[own], len(forward)).max())
        release = Release(own, since[own])
        source = _forward_source(context, int(until[own].max()))
        fix = "Move `optimizer.zero_grad()` ahead of the forward pass."
        if pick(under(context.trace, LIGHTNING), rows.frame[own], False).any():
            fix = "Override `optimizer_step`, and call `optimizer.zero_grad()` after the step."
        elif not code and context.trace.has(Evidence.OPERATORS):
            fix = "Free them after their last use, with `model.zero_grad()` or `del`."
        # Code that reads them after the update, as for logging, needs them until then.
        is_read_later = pick(run.phases.of_op, rows.last_user[own]) == OTHER
        code = () if is_read_later.any() else code
        ops = context.trace.ops
        frames = np.unique(pick(ops.frame, ops.start.searchsorted(since[own]))).tolist()
        edits = tuple(ScriptEdit(Action.ZERO_GRAD_SOONER, each) for each in frames if code)
        message = f"{_MESSAGE}."
        yield Finding(
            own, size, source, None, message, fix, release=release, code=code, edits=edits
        )


def _accumulates(context: FindingContext) -> bool:
    """Whether steps have several backward passes, so that gradients are alive during the later
    forward passes in any case."""
    phases = context.run.phases
    return bool((phases.spans.name == BACKWARD).sum() >= 2 * max(len(phases.updates), 1))


def _forward_source(context: FindingContext, time: int) -> str | None:
    """Returns the line of the forward pass that ends at `time`. No operator shows where `zero_grad`
    is called."""
    ops, places = context.trace.ops, context.run.places
    frame = pick(ops.frame, np.searchsorted(ops.start, [time], "right") - 1)
    caller, source = pick(places.frame_caller, frame)[0], pick(places.frame_source, frame)[0]
    return context.strings.text(caller if caller >= 0 else source)


KIND = FindingKind(
    "old_gradients",
    find,
    needs=(),
    title="free the gradients before the next forward pass",
    title_has_source=False,
)
