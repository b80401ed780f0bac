"""Finds the raw result in a profiler object, or explains why there is none."""

from typing import Any

import torch

from memprof.errors import EvidenceError, InputError

_FLAGS = ("record_shapes", "profile_memory", "with_stack")
_NEVER_ACTIVE = (
    "The profiler recorded nothing: it was never started, or the loop ended outside an active "
    "step of its schedule. Call prof.step() after each step and run at least wait + warmup + "
    "active steps; with a repeating schedule, pass repeat=1 or categorize in on_trace_ready."
)


def require_flags(given: dict[str, bool], strict: bool) -> None:
    needed = _FLAGS if strict else ("profile_memory",)
    if missing := [f"{flag}=True" for flag in needed if not given[flag]]:
        raise InputError(f"{', '.join(missing)} required for memory profiling.")


def flags_of(profiler: Any) -> dict[str, bool] | None:
    """Returns the profiler's options, or None for a raw result, which does not keep them."""
    if not hasattr(profiler, "profile_memory"):
        return None
    return {flag: bool(getattr(profiler, flag, False)) for flag in _FLAGS}


def still_running() -> InputError:
    return InputError(
        "The profiler is still running. Call memprof.categorize after its `with` block, "
        "after prof.stop(), or inside on_trace_ready."
    )


def raw_result(profiler: Any) -> Any:
    if hasattr(profiler, "experimental_event_tree"):
        return profiler
    inner = getattr(profiler, "profiler", profiler)
    result = getattr(inner, "kineto_results", None)
    if result is None and torch._C._autograd._profiler_enabled() and inner is not None:
        raise still_running()
    if result is None:
        raise EvidenceError(_NEVER_ACTIVE)
    return result


def no_memory_error(profiler: Any, has_operators: bool) -> Exception:
    is_scheduled = getattr(profiler, "_is_scheduled", getattr(profiler, "record_steps", False))
    if not has_operators and is_scheduled:
        return EvidenceError(_NEVER_ACTIVE)
    return EvidenceError(
        "The profiler recorded no memory events. Check that profile_memory=True is set, that "
        "activities includes ProfilerActivity.CPU, and that tensors were made on the profiling "
        "thread. profile_all_threads=True makes PyTorch drop every memory event: leave it off."
    )
