"""The remedy for a leak, by what holds it."""

import numpy as np

from memprof.analyses.findings import create_graph, phrases
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.analyses.findings.holders import ANY_ATTRIBUTE, HolderPath, folded
from memprof.analyses.findings.script_edits import call_on_added
from memprof.semantics.trace_patterns import ACCELERATOR_MODELS
from memprof.trace import NONE, Evidence, HeldThrough, HoldKind, Ints
from memprof.trace.names import ANY_ITEM, CYCLED_ITEMS

_MAX_NAMES = 3


def for_tensors(context: FindingContext, found: Finding, holder: HolderPath | None) -> Finding:
    """Code after the recorded steps may read a container, so emptying one is never prescribed."""
    where = _container(holder)
    elsewhere = "on disk" if context.peak.device == "cpu" else "on the CPU"
    fix = (
        f"Put into {where} only what you need later: a number or a summary in place of each "
        f"tensor, fewer of them, or a copy {elsewhere}."
    )
    if holder and not holder.is_cache and is_model_state(context, found):
        models = holder.expression.partition(ANY_ITEM)[0]
        is_accelerator = models.endswith(ACCELERATOR_MODELS)
        fix = (
            f"Each earlier model stays in `{models}`. When you are done with one, "
            + ("call the `Accelerator`'s `clear()`." if is_accelerator else "remove it from there.")
            + " Its optimizer keeps its weights too, and its own state."
        )
    elif holder and holder.is_in_traceback:
        fix = f"Keep `str(error)` in `{holder.variable}`, and not the exception with its frames."
    elif holder and holder.is_cache:
        fix = (
            "The cache keeps the arguments and the result of each call. Give it a small `maxsize`, "
            f"or remove it. If no later call needs them, `{holder.detail}` frees them."
        )
    elif holder and holder.detail == CYCLED_ITEMS:
        fix = (
            "`itertools.cycle` keeps every batch, to repeat it. Iterate over the loader again "
            "instead: `(batch for _ in itertools.count() for batch in loader)`. A loader that "
            "shuffles then does so in each pass."
        )
        return found._replace(fix=fix, if_read_later=fix)
    elif holder and holder.via == HeldThrough.HOOK:
        fix = (
            "Register the hook once, and `remove()` its handle when you are done. If it must "
            f"stay, empty {where} after each use."
        )
    keep_less = (
        f"To keep less, limit their number, store a smaller dtype, or keep them {elsewhere}."
    )
    return found._replace(fix=fix, if_read_later=keep_less)


def is_model_state(context: FindingContext, found: Finding) -> bool:
    """Whether a leak is of weights, or of the gradients that they hold."""
    if not len(found.rows):
        return False
    row = context.representative(found.rows)
    return bool(context.is_weight[row]) or (found.holder or "").endswith(".grad")


def for_bounded(
    context: FindingContext, found: Finding, holder: HolderPath | None, since: int
) -> Finding:
    """For a holder that was still filling while it was recorded, and stopped at the script's step
    `since`. One that is read, as a replay buffer is, is not a leak."""
    is_read = context.is_read_in_later_iteration[found.rows].any()
    is_used = bool(is_read or (holder and holder.is_cache))
    return found._replace(
        message=f"{found.message} Memory stops growing at the script's step {since}.",
        fix=f"If {_container(holder)} need not keep that many, lower its limit.",
        release=None,
        leaked_per_step=0 if is_used else found.leaked_per_step,
        is_needed=True,
        only_if_it_saves=is_used,
    )


def for_graphs(
    context: FindingContext, found: Finding, holder: HolderPath | None, roots: Ints
) -> Finding:
    """`roots` are the held tensors that keep the graphs. A variable on which backward runs cannot
    be detached, and only leads to what keeps the earlier steps."""
    if holder and (holder.is_cache or holder.is_in_traceback):
        return for_tensors(context, found, holder)
    where, rows = _container(holder), context.rows
    truncate = (
        f"If gradients need not flow back to earlier steps, call `.detach()` on {where} between "
        "steps. That changes the gradients of any later loss that is computed from it."
    )
    others = _other_carriers(context, holder)
    truncate += others
    if (frame := create_graph.accumulating_frame(context)) is not None:
        fix = (
            f"`backward(create_graph=True)` at {phrases.line(context, frame)} ties each graph to a "
            "`.grad`. Get those gradients from `torch.autograd.grad`."
        )
        return found._replace(fix=fix, source=phrases.source_at(context, frame), release=None)
    if holder is None and context.trace.has(Evidence.HOLDERS):
        fix = (
            "No variable leads to them, so the graphs may be keeping themselves. Look for a pack "
            "hook, a backward hook or a `ctx` that keeps an output of its own graph. A pack hook "
            "must return `tensor.detach()`, and not the tensor."
        )
        return found._replace(fix=fix, release=None)
    is_container = holder is None or ANY_ITEM in holder.name or ANY_ATTRIBUTE in holder.name
    if holder and not is_container and _is_differentiated(context, holder):
        if not len(roots) and not context.is_read_in_later_iteration[_own(context, holder)].any():
            # The variable itself carries nothing into the next step.
            truncate = truncate.replace(where, "what one step passes to the next")
        fix = f"Each step's graph leads back to the last. {truncate}"
        return found._replace(fix=fix, release=None)
    root = context.representative(roots) if len(roots) else NONE
    made_at = context.strings.text(rows.caller[root]) if len(roots) else None
    place = f", made at {made_at}" if made_at else ""
    call = "Call" if context.trains else "If backward does not run on them later, call"
    fix = f"{call} `.detach()` or `.item()` on each value before it is added to {where}{place}."
    if len(roots) and context.elements[root] > 1:  # such as an average of the weights
        fix = (
            f"{call} `.detach()` on each value before it is added to {where}{place}. If backward "
            "never runs on them, compute them under `torch.no_grad()`."
        )
    edits = (call_on_added(holder.expression, holder.function, "detach()"),) if holder else ()
    if _feeds_next_backward(context, roots):
        fix = (
            f"Each step's values in {where} are computed from the last's. If gradients need not "
            "flow back through earlier steps, store `value.detach().requires_grad_()`."
        )
        truncate, edits = fix, ()
    return found._replace(fix=fix + others, if_read_later=truncate, edits=() if others else edits)


def _feeds_next_backward(context: FindingContext, roots: Ints) -> bool:
    """Whether a later step takes gradients for these tensors, as for weights that are updated out
    of place. They must then still require grad."""
    uses, rows = context.trace.uses, context.rows
    is_alike = np.isin(context.site, context.site[roots]) & (rows.maker >= 0)
    is_carried = is_alike & context.is_read_in_later_iteration
    return bool(np.isin(uses.op[is_carried[uses.allocation]], context.run.autograd.forward).any())


def _other_carriers(context: FindingContext, holder: HolderPath | None) -> str:
    """Returns a sentence on the other tensors that carry a graph from one step into the next."""
    holds, uses = context.trace.holds, context.trace.uses
    is_carried = context.used_in_later_iteration & context.run.autograd.makes_node[uses.op]
    is_carrier = (holds.grip == HoldKind.TENSOR_WITH_GRAPH) & (holds.is_users > 0)
    is_carrier &= context.run.usage.used_in(is_carried)[holds.allocation]
    # A local variable, or a tensor that backward runs through, must keep its graph for now.
    makers = context.rows.maker[holds.allocation]
    is_carrier &= (makers == NONE) | ~np.isin(makers, context.run.autograd.forward)
    is_written = context.run.usage.used_in(is_carried & (uses.writes > 0))
    is_attribute = context.strings.where(holds.expression, lambda text: "." in text)
    is_carrier &= is_attribute | (holds.function == NONE) | is_written[holds.allocation]
    if holder is None:
        return ""
    is_carrier &= ~np.isin(holds.allocation, _own(context, holder))
    names = {folded(each) for each in context.strings.decode(np.unique(holds.name[is_carrier]))}
    others = sorted(names - {holder.name_without_graph})[:_MAX_NAMES]
    return f" Do the same for {', '.join(f'`{each}`' for each in others)}." if others else ""


def _is_differentiated(context: FindingContext, holder: HolderPath) -> bool:
    """Whether backward ran through a tensor that the holder itself held."""
    makers = context.rows.maker[_own(context, holder)]
    return bool(np.isin(makers[makers >= 0], context.run.autograd.forward).any())


def _own(context: FindingContext, holder: HolderPath) -> Ints:
    """Returns the tensors with a graph that the holder itself held."""
    holds = context.trace.holds
    is_own = holds.expression == context.strings.find(holder.expression)
    found: Ints = holds.allocation[is_own & (holds.grip == HoldKind.TENSOR_WITH_GRAPH)]
    return found


def _container(holder: HolderPath | None) -> str:
    return (
        holder.container
        if holder and " " not in holder.variable
        else "the list or the variable that keeps them"
    )
