"""Listing the tensors that are alive, with their roles."""

import gc
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memprof.readers.live import graphs
from memprof.readers.live.objects import (
    Model,
    Place,
    Sighting,
    dense_parts,
    describe,
    place_of,
    sight,
    sighting,
    storage_of,
)
from memprof.trace import Category

Storages = list[tuple[Place, torch.UntypedStorage]]  # whoever gets them must not keep them


class Count(NamedTuple):
    sightings: list[Sighting]
    models: dict[int, Model]
    storages: Storages
    has_graphs: bool


class Population:
    """Spares a second pass over the heap, which is most of what recording costs. Each instance
    refers to its class, so the classes' reference counts tell when one comes or goes."""

    def __init__(self, objects: list[Any]) -> None:
        own = [each for each in objects if issubclass(type(each), nn.Module | Optimizer)]
        self._owners = list(map(weakref.ref, own))
        self._owner_counts = _references(nn.Module, Optimizer)
        self._not_from_tensors = sum(_references(Tensor)) - (len(objects) - len(own))

    def owners(self) -> list[Any]:
        """The modules and optimizers."""
        known = [reference() for reference in self._owners]
        is_same = _references(nn.Module, Optimizer) == self._owner_counts
        if is_same and all(each is not None for each in known):
            return known
        return instances(nn.Module, Optimizer)

    def tensors_unless(self, count: int) -> list[Any]:
        """Every tensor, or none if there are just as many as the caller has found."""
        is_all = sum(_references(Tensor)) - self._not_from_tensors == count
        return [] if is_all else instances(Tensor)


def _references(*kinds: type) -> list[int]:
    return list(map(sys.getrefcount, _subclasses(*kinds)))


def instances(*kinds: type) -> list[Any]:
    """Every live object of these classes. The pass stays in C."""
    objects = gc.get_objects()
    return list(compress(objects, map(_subclasses(*kinds).__contains__, map(type, objects))))


def _subclasses(*kinds: type) -> dict[type, None]:
    found = list(kinds)
    for kind in found:
        found += type.__subclasses__(kind)
    return dict.fromkeys(found)


def plain_bytes() -> int:
    """A quick sum over the ordinary tensors that Python holds, to see if a census is worth it."""
    with torch._C.DisableTorchFunction():
        storages = [each.untyped_storage() for each in instances(Tensor) if is_plain(each)]
    return sum({id(each): each.nbytes() for each in storages}.values())


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and torch._C._has_storage(tensor)


def count(found: list[Any]) -> Count:
    """The storages of the tensors, modules and optimizers in `found`."""
    tensors = [each for each in found if issubclass(type(each), Tensor)]
    modules = [each for each in found if issubclass(type(each), nn.Module)]
    optimizers = [each for each in found if issubclass(type(each), Optimizer)]
    with torch._C.DisableTorchFunction():  # a subclass or a mode must not notice the census
        models, sightings = _models(modules)
        for optimizer in optimizers:
            sightings += _optimizer(optimizer)
        gradients, results, half_built = [], [], suppress(RuntimeError, AttributeError)
        for tensor in tensors or [each for module in modules for each in _weights(module)]:
            with half_built:
                if not tensor.is_leaf:
                    results.append(tensor)
                elif tensor.grad is not None:
                    gradients.append(tensor.grad)
                    sightings += sight(tensor.grad, role=Category.GRADIENT, owner=_place(tensor))
        saved = list(graphs.saved_behind(results))
        known = {each.place for each in sightings}
        everything = [(place_of(each), each) for each in dense_parts([tensors, gradients, saved])]
        unknown = [(place, each) for place, each in everything if place not in known]
        sightings += (
            sighting(each, place, role=Category.PARAMETER)
            for place, each in unknown
            if type(each) is nn.Parameter
        )
        sightings += (
            each for each in sight(results, role=Category.ACTIVATION) if each.place not in known
        )
        sightings += (each for each in sight(saved, role="saved") if each.place not in known)
        sightings += (sighting(each, place) for place, each in unknown)
        storages = [(place, storage_of(each)) for place, each in everything]
        return Count(sightings, models, storages, bool(results))


def _weights(module: nn.Module) -> list[Any]:
    return [each for each in vars(module).get("_parameters", {}).values() if each is not None]


def _place(tensor: Tensor) -> Place | None:
    return next(map(place_of, dense_parts(tensor)), None)


def _models(modules: list[nn.Module]) -> tuple[dict[int, Model], list[Sighting]]:
    modules = [each for each in modules if "_modules" in vars(each)]  # the rest are half built
    held = {id(child) for module in modules for child in module._modules.values()}
    models, sightings = {}, []
    for module in modules:
        if id(module) not in held:
            with suppress(RuntimeError, AttributeError):
                models[id(module)], own = describe(module)
                sightings += own
    return models, sightings


def _optimizer(optimizer: Optimizer) -> Iterator[Sighting]:
    attributes = vars(optimizer)  # a wrapper forwards these to an optimizer that is found too
    for group in attributes.get("param_groups", ()):
        yield from sight(group["params"], role=Category.PARAMETER)
    for weight, state in list(attributes.get("state", {}).items()):
        yield from sight(state, role=Category.OPTIMIZER_STATE, owner=_place(weight))
