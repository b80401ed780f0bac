"""The live-tensor scan, which lists the tensors that are alive and their roles."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memprof.readers.live import graphs
from memprof.readers.live.models import ModuleKey, RootModule, forget_freed_modules, key_of
from memprof.readers.live.objects import StorageRecord, describe, storage_record, storage_records
from memprof.readers.live.parts import Location, dense_parts
from memprof.recording.heap import instances, only
from memprof.semantics.optimizers import shared_state_length
from memprof.trace import Category

Storages = list[tuple[Location, torch.UntypedStorage]]  # callers must not keep these alive


class ScanResult(NamedTuple):
    records: list[StorageRecord]
    models: dict[ModuleKey, RootModule]
    storages: Storages
    has_graphs: bool


def plain_tensor_bytes() -> int:
    """Returns the bytes of Python's plain tensors, a quick test of whether a scan is worthwhile."""
    with torch._C.DisableTorchFunction():
        storages = [each.untyped_storage() for each in instances(Tensor) if is_plain_tensor(each)]
    return sum({id(each): each.nbytes() for each in storages}.values())


def is_plain_tensor(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and torch._C._has_storage(tensor)


def scan(found: list[Any]) -> ScanResult:
    """Describes the storages of the tensors, modules and optimizers in `found`."""
    tensors, modules, optimizers = (only(found, kind) for kind in (Tensor, nn.Module, Optimizer))
    with torch._C.DisableTorchFunction():  # a subclass or a mode must not notice the scan
        models, records = _root_modules(modules)
        for optimizer in optimizers:
            records += _optimizer_records(optimizer)
        gradients, results = [], []
        for tensor in tensors or [each for module in modules for each in _weights(module)]:
            try:
                if not tensor.is_leaf:
                    results.append(tensor)
                elif tensor.grad is not None:
                    gradients.append(tensor.grad)
                    records += storage_records(
                        tensor.grad, role=Category.GRADIENT, owner=_first_location(tensor)
                    )
            except (RuntimeError, AttributeError):  # it is not initialized
                continue
        saved = list(graphs.saved_in_graphs(results))
        known = {each.location for each in records}
        everything = list(dense_parts([tensors, gradients, saved]))
        unknown = [each for each in everything if each.location not in known]
        records += (
            storage_record(each, Category.PARAMETER)
            for each in unknown
            if type(each.tensor) is nn.Parameter
        )
        records += (
            each
            for each in storage_records(results, role=Category.ACTIVATION)
            if each.location not in known
        )
        records += (
            each for each in storage_records(saved, role="saved") if each.location not in known
        )
        records += map(storage_record, unknown)
        storages = [(each.location, each.storage) for each in everything]
        return ScanResult(records, models, storages, bool(results))


def _weights(module: nn.Module) -> list[Any]:
    return [each for each in vars(module).get("_parameters", {}).values() if each is not None]


def _first_location(tensor: Tensor) -> Location | None:
    return next((each.location for each in dense_parts(tensor)), None)


def _root_modules(
    modules: list[nn.Module],
) -> tuple[dict[ModuleKey, RootModule], list[StorageRecord]]:
    forget_freed_modules()
    modules = [each for each in modules if "_modules" in vars(each)]  # the rest are not initialized
    children = {id(child) for module in modules for child in module._modules.values()}
    models, records = {}, []
    for module in modules:
        if id(module) not in children:
            with suppress(RuntimeError, AttributeError):
                models[key_of(module)], own = describe(module)
                records += own
    return models, records


def _optimizer_records(optimizer: Optimizer) -> Iterator[StorageRecord]:
    attributes = vars(optimizer)  # a wrapper forwards to an optimizer that is scanned too
    groups = attributes.get("param_groups", ())
    weights = [part for group in groups for part in dense_parts(group["params"])]
    yield from (storage_record(each, Category.PARAMETER) for each in weights)
    shared = shared_state_length([each.tensor.numel() for each in weights])
    for weight, state in list(attributes.get("state", {}).items()):
        owner = _first_location(weight)
        for part in dense_parts(state):
            is_shared = part.tensor.numel() == shared
            yield storage_record(part, Category.OPTIMIZER_STATE, owner=None if is_shared else owner)
