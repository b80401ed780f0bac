"""Turns a finished search into the holders of each storage."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from memprof.readers.live.graphs import grad_fn_of
from memprof.readers.live.objects import Hold, Holder, shape_text
from memprof.readers.live.parts import DensePart, Location, dense_parts, own_part
from memprof.readers.live.tensors import dtype_name
from memprof.recording.holders import user_code
from memprof.recording.holders.naming import Path, PathNamer
from memprof.recording.holders.referrers import RootSets
from memprof.recording.holders.search import Search
from memprof.trace import HoldKind

_MAX_PATHS = 4  # to one storage
# Reading a member from its enum is slow.
_PLAIN, _WITH_GRAPH, _CYCLE = HoldKind.TENSOR, HoldKind.TENSOR_WITH_GRAPH, HoldKind.CYCLE
_alias = torch._C.TensorBase._make_subclass
# A part of a tensor, the tensor, the object that refers to it, and how many paths to name at most.
_Reference = tuple[DensePart, Tensor, Any, int]
ReachedStorages = dict[Location, list[_Reference]]


def plain_parts(tensor: Tensor) -> Iterable[DensePart]:
    """Returns a tensor's dense parts without calling a subclass's code.

    The search finds a subclass's inner tensors among its attributes.
    """
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        part = own_part(tensor)
        return (part,) if part and not tensor.is_quantized else dense_parts(tensor)
    keys = torch._C._dispatch_keys(tensor)
    has_own_dispatch = keys.has(torch._C.DispatchKey.Python)
    return () if has_own_dispatch else dense_parts(_alias(Tensor, tensor))


def reached_storages(search: Search) -> ReachedStorages:
    """Groups the tensors that `search` found by storage."""
    found: ReachedStorages = {}
    # A graph is named as the holder of a weight or its gradient only if nothing else holds that.
    for pairs, max_paths in ((search.found, _MAX_PATHS), (search.weights_in_graphs, 1)):
        for tensor, parent in pairs:
            for part in plain_parts(tensor):
                found.setdefault(part.location, []).append((part, tensor, parent, max_paths))
    return found


def foreign_storages(reached: ReachedStorages) -> dict[Location, list[Any]]:
    """Returns those that torch's allocator did not allocate, whose frees no profiler reports."""
    found: dict[Location, list[Any]] = {}
    for location, references in reached.items():
        for (tensor, _, _, storage), _, _, _ in references:
            if storage is not tensor and not storage.resizable():
                found.setdefault(location, []).append(storage)
    return found


def holds_of(search: Search, reached: ReachedStorages) -> list[Hold]:
    """Returns the holders of the storages that `search` has `reached`."""
    finder, holds = _HolderFinder(search), list[Hold]()
    alike: dict[object, tuple[int, list[Holder]]] = {}  # a list may have millions of equal items
    for location, references in reached.items():
        part, tensor, parent, _ = references[0]
        if len(references) > 1 or type(parent) is not list or not _is_data(part, tensor):
            viewed, holders = finder.holders(references)
        else:
            if (key := (id(parent), tensor.shape, tensor.dtype)) not in alike:
                alike[key] = finder.holders(references)
            viewed, holders = alike[key]
        for holder in holders:
            holds.append((location, viewed, holder))
    return holds


def _is_data(part: DensePart, tensor: Tensor) -> bool:
    """Whether a tensor is its own part, and has a shape and no graph."""
    return part.tensor is tensor and not (tensor.requires_grad or tensor.is_nested)


class _HolderFinder:
    def __init__(self, search: Search) -> None:
        self._search, self._root_sets = search, RootSets(search)
        self._namer = PathNamer(user_code.modules(), search.parents)
        self._holders: dict[tuple[object, ...], Holder] = {}  # a container's items share a few

    def holders(self, references: list[_Reference]) -> tuple[int, list[Holder]]:
        """Returns the bytes that the references to one storage view, and its holders."""
        paths: dict[str, tuple[Path, HoldKind, Tensor]] = {}  # by name
        roots = roots_through_graphs = 0
        for part, tensor, parent, max_paths in references:
            if self._search.is_node(parent):
                roots_through_graphs |= self._root_sets.of(parent)
            else:
                roots |= self._root_sets.of(parent)
            if len(paths) < (1 if type(tensor) is nn.Parameter else max_paths):
                path = self._namer.path(tensor, parent)
                has_graph = path.grip is _PLAIN and grad_fn_of(tensor) is not None
                grip = _WITH_GRAPH if has_graph else path.grip
                paths.setdefault(path.name, (path, grip, part.tensor))
        # Garbage may share a storage with what is alive.
        named = [each for each in paths.values() if each[1] is not _CYCLE] or paths.values()
        holders = [self._holder(*each, roots, roots_through_graphs) for each in named]
        return _viewed_bytes([part.tensor for part, _, _, _ in references]), holders

    def _holder(
        self, path: Path, grip: HoldKind, part: Tensor, roots: int, roots_through_graphs: int
    ) -> Holder:
        shape = None if part.is_nested else part.shape
        key = path, grip, shape, part.dtype, roots, roots_through_graphs
        if (holder := self._holders.get(key)) is None:
            holder = self._holders[key] = Holder(
                grip=grip,
                via=path.via,
                name=path.name,
                expression=path.expression,
                variable=path.variable,
                function=path.function,
                is_users=path.is_users,
                detail=path.detail,
                shape=None if shape is None else shape_text(shape),
                dtype=dtype_name(part.dtype),
                target=path.target,
                container=path.container,
                model=path.model,
                referrers=self._root_sets.text(roots, roots_through_graphs),
            )
        return holder


def _viewed_bytes(parts: list[Tensor]) -> int:
    """Sums the distinct views of one storage."""
    if len(parts) == 1:
        return parts[0].numel() * parts[0].element_size()
    return sum({_view(each): each.numel() * each.element_size() for each in parts}.values())


def _view(part: Tensor) -> object:
    has_strides = not (part.is_nested or part.is_mkldnn)
    return (part.storage_offset(), part.shape, part.stride()) if has_strides else None
