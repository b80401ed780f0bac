"""Describes an activity: a script's outermost model call, backward pass or optimizer step."""

import os
import weakref
from collections.abc import Iterable
from enum import Enum
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memprof.readers.live.packed import packed_weights_of
from memprof.recording.safety import TORCH_FOLDER

_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_MAX_ARGUMENTS, _MAX_DEPTH = 64, 2


class WorkType(Enum):
    CALL = "call"  # of a model, a compiled function or a transform of torch.func
    BACKWARD = "backward"
    UPDATE = "update"  # an optimizer's step


class ActivityKind(NamedTuple):
    """Activities of the same kind are assumed to need the same memory for the same input size."""

    work: WorkType
    subject: int  # the id() of the model, function or optimizer
    trains: bool = True
    has_gradients: bool = True
    site: tuple[str, int] = ("", 0)


class Activity(NamedTuple):
    kind: ActivityKind
    elements: int = 0  # of its inputs
    optimizer: weakref.ref[Any] | None = None
    axes: tuple[int, ...] = ()  # the shapes of its inputs, one after another


def describe(work: WorkType, subject: Any, arguments: list[Any], frame: FrameType) -> Activity:
    if work is WorkType.UPDATE:
        return Activity(ActivityKind(work, id(subject)), optimizer=weakref.ref(subject))
    while frame.f_back and frame.f_code.co_filename.startswith((TORCH_FOLDER, _OWN_FOLDER)):
        frame = frame.f_back
    site = frame.f_code.co_filename, frame.f_lineno
    if work is WorkType.BACKWARD:
        return Activity(ActivityKind(work, 0, site=site))
    trains = bool(getattr(subject, "training", True))
    kind = ActivityKind(work, id(subject), trains, torch.is_grad_enabled(), site)
    with torch._C.DisableTorchFunction():
        inputs = _tensors_in(arguments)
        axes = tuple(size for each in inputs if not each.is_nested for size in each.shape)
        return Activity(kind, sum(each.numel() for each in inputs), axes=axes)


def _tensors_in(arguments: list[Any]) -> list[Tensor]:
    """Returns the tensors in `arguments`, in containers, or in objects such as a
    `BatchEncoding`."""
    given = level = arguments
    for _ in range(_MAX_DEPTH):
        level = [inner for each in level for inner in _contents(each)][:_MAX_ARGUMENTS]
        given = given + level
    return [each for each in given if issubclass(type(each), Tensor)]


def _contents(value: Any) -> Iterable[Any]:
    """Returns an object's items or attributes, without running any of the script's code."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        return islice((list if issubclass(kind, list) else tuple).__iter__(value), _MAX_ARGUMENTS)
    if not issubclass(kind, dict):
        if not kind.__dictoffset__ or issubclass(kind, Tensor | nn.Module | type):
            return ()
        value = object.__getattribute__(value, "__dict__")
    return islice(dict.values(value), _MAX_ARGUMENTS)


def is_model(module: nn.Module) -> bool:
    """Whether a module has weights. Losses, metrics and data transforms are modules without any."""
    pending = [module]
    for each in pending:
        own = vars(each)
        if (
            isinstance(each, torch.jit.ScriptModule)
            or own.get("_parameters")
            or packed_weights_of(each)
        ):
            return True
        pending += [c for c in own.get("_modules", {}).values() if c is not None and c is not each]
    return False
