"""The remedy for a peak outside the steps. A known pattern only makes it more specific."""

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.analyses.findings.filling import filling_line
from memprof.analyses.findings.holders import HolderPath
from memprof.graph.places import stack_of
from memprof.inference import alive_at
from memprof.semantics.trace_patterns import LOADING_FILES
from memprof.trace import NEVER, Category, Ints
from memprof.trace.columns import scatter_add
from memprof.trace.names import ANY_ITEM
from memprof.trace.shapes import view_bytes

GENERAL = "Do that work in pieces, and free each large tensor before the next is made."

_MIN_REPEATS = 3


def remedy(
    context: FindingContext, rows: Ints, holder: HolderPath | None, frame: int, needed_at: int
) -> str:
    """`rows` are the holder's tensors, `frame` is the peak's stack, and `needed_at` is the time of
    the steps' own peak."""
    is_on_cpu, is_weight = context.peak.device == "cpu", context.labelled(Category.PARAMETER)
    in_steps = np.flatnonzero(alive_at(context.rows, needed_at) & is_weight)
    are_weights = 2 * context.size(rows[is_weight[rows]]) > context.size(rows)
    if are_weights and (dtype := _narrower_dtype(context, rows, in_steps)):
        if is_on_cpu:
            return (
                f"Build the model in {dtype}, with `dtype=` or `torch.set_default_dtype`, or on "
                "the meta device before its weights are loaded with `assign=True`."
            )
        return (
            f"Cast the weights before moving them: `.to(torch.{dtype}).to(device)`, or "
            f"`.to(device, torch.{dtype})` in one call."
        )
    is_loaded = is_loading(context, frame) or is_loading(
        context, int(context.rows.frame[context.representative(rows)])
    )
    is_collected = (
        holder and holder.is_users and ANY_ITEM in holder.name and len(rows) >= _MIN_REPEATS
    )
    if holder and is_collected and is_loaded and _holds_several_files(context, holder):
        return (
            "Read one file at a time: add each to a running result, and drop it before the next "
            f"is loaded, so that `{holder.variable}` does not keep them all."
        )
    if is_loaded and not is_on_cpu:
        return (
            'Load the checkpoint with `map_location="cpu"` (`device="cpu"` for safetensors). '
            "`load_state_dict` then copies one tensor at a time to the device."
        )
    if is_loaded:
        return (
            "Load with `mmap=True`, and drop what was loaded once it is used. For a model, build "
            'it under `torch.device("meta")` and call `load_state_dict(..., assign=True)`, before '
            "the optimizer is made, so that the weights exist once."
        )
    if are_weights and context.peak.time_ns > context.passes.start.min(initial=NEVER):
        place = "on disk" if is_on_cpu else "on the CPU or on disk"
        return (
            f"These are a second set of weights. Keep a copy {place}, as a `state_dict`, and load "
            "it into the existing model. Or free the first model, with its optimizer, before this."
        )
    if are_weights and len(in_steps):
        return (
            "These weights are not those that the steps use. Free them before the next are made, "
            'or build that model under `torch.device("meta")` if its values are never read.'
        )
    elsewhere = "" if is_on_cpu else " What can wait, or is only saved, can go to the CPU."
    if holder and is_collected:
        return (
            f"Use and drop each tensor before the next is made, so that {holder.container} does "
            f"not keep them all, or write them into one preallocated result.{elsewhere}"
        )
    return GENERAL + elsewhere


def _narrower_dtype(context: FindingContext, rows: Ints, in_steps: Ints) -> str | None:
    """Returns the dtype of the steps' weights, if it is narrower than that of `rows`."""
    dtype, size = context.rows.dtype, context.rows.bytes
    if not len(in_steps) or (dtype[np.append(rows, in_steps)] < 0).any():
        return None
    texts = len(context.strings.texts)
    main = np.array([scatter_add(dtype[e], size[e], texts).argmax() for e in (rows, in_steps)])
    shape = context.rows.shape[context.representative(rows)]
    before, after = view_bytes(context.strings, np.full(2, shape), main)
    name = context.strings.text(main[1]) or ""
    return name if after < before and "float" in name else None


def is_loading(context: FindingContext, frame: int) -> bool:
    frames, strings = context.trace.frames, context.strings
    loads = strings.where(frames.file, LOADING_FILES.fullmatch)
    loads &= strings.where(frames.function, lambda name: "load" in name)
    return bool(loads[stack_of(context.trace, frame)].any())


def _holds_several_files(context: FindingContext, holder: HolderPath) -> bool:
    """A state dict is one container of tensors, and several of them are containers in another."""
    return f"{ANY_ITEM}[" in holder.name or filling_line(context, holder) is not None
