"""Describes the models of a program, and the variables that refer to them and to single tensors."""

import time
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.loss import _Loss

from memprof.readers.live.compiled import WRAPPED_MODULE, module_as_written

# An expression in parts, such as ("trainer", ".nets", "[0]").
Expression = tuple[str, ...]


class ModuleKey(NamedTuple):
    """Identifies a module for the whole run, although Python reuses the id() of a freed one."""

    id: int
    first_seen: int  # by the wall clock


class Member(NamedTuple):
    name: str  # from `named_modules()`
    class_name: str
    training: bool
    wrapped_class: str | None = None  # if `torch.compile` made this module around another


class RootModule(NamedTuple):
    """A module that is not a child of another module."""

    class_name: str
    weight_bytes: int
    members: dict[ModuleKey, Member]
    layers: frozenset[ModuleKey]  # the members that own a matrix of weights
    weights: dict[int, str]  # each parameter's name, by the address of the tensor itself
    is_loss: bool


class BareTensor(NamedTuple):
    """A tensor that a variable refers to, and that no module lists."""

    impl: int  # the address of the tensor itself
    address: int  # of its storage


@dataclass
class Variables:
    """What a search of the program's variables found."""

    models: dict[ModuleKey, Expression] = field(default_factory=dict)
    # Root modules that only another module refers to, as when it keeps layers in a plain list.
    unregistered: set[ModuleKey] = field(default_factory=set)
    tensors: dict[BareTensor, Expression] = field(default_factory=dict)


class FoundModels(NamedTuple):
    """The root modules that a search reached, and the variables."""

    roots: dict[ModuleKey, RootModule]
    variables: Variables


_keys: dict[int, tuple["weakref.ref[Any]", ModuleKey]] = {}


def key_of(module: nn.Module) -> ModuleKey:
    known = _keys.get(id(module))
    if known is None or known[0]() is not module:
        known = _keys[id(module)] = weakref.ref(module), ModuleKey(id(module), time.time_ns())
    return known[1]


def forget_freed_modules() -> None:
    for address, (reference, _) in list(_keys.items()):
        if reference() is None:
            _keys.pop(address, None)


def root_module(root: nn.Module) -> RootModule:
    """Describes `root` without running an operator, so it may be called while a profiler runs."""
    members, layers, size, weights = {}, set(), 0, {}
    for path, module in nn.Module.named_modules(root):
        name = module_as_written(path)
        key, attributes = key_of(module), vars(module)
        wrapped = _unwrapped(module)
        wrapped_class = None if wrapped is module else type(wrapped).__name__
        is_training = vars(wrapped).get("training") is True
        members[key] = Member(name, type(module).__name__, is_training, wrapped_class)
        if "_packed_params" in attributes:
            layers.add(key)
        for own_name, weight in list(attributes.get("_parameters", {}).items()):
            if weight is None or weight._cdata in weights:
                continue
            weights[weight._cdata] = qualified(name, own_name)
            if nn.parameter.is_lazy(weight) or weight.dim() > 1:
                layers.add(key)
            if not nn.parameter.is_lazy(weight) and not weight.is_meta:
                size += weight.numel() * weight.element_size()
    kind = type(_unwrapped(root))
    is_loss = issubclass(kind, _Loss)
    return RootModule(kind.__name__, size, members, frozenset(layers), weights, is_loss)


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := vars(module).get("_modules", {})) and WRAPPED_MODULE in inner:
        module = inner[WRAPPED_MODULE]
    return module


def qualified(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
