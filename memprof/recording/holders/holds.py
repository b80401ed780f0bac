"""What a finished search says about each storage."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from memprof.readers.live.graphs import node_behind
from memprof.readers.live.objects import Hold, Place, dense_parts, inner_tensors, place_of
from memprof.readers.live.tensors import dtype_name
from memprof.recording.holders.naming import Namer, Path
from memprof.recording.holders.search import Search
from memprof.trace import Grip

_MOST_PATHS = 4  # to one storage
_alias = torch._C.TensorBase._make_subclass


def plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Without asking a subclass, whose inner tensors the search finds among its attributes."""
    if type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        is_whole = inner_tensors(tensor) is None and not tensor.is_quantized
        return iter((tensor,)) if is_whole else dense_parts(tensor)
    keys = torch._C._dispatch_keys(tensor)
    has_own_dispatch = keys.has(torch._C.DispatchKey.Python)
    return iter(()) if has_own_dispatch else dense_parts(_alias(Tensor, tensor))


def holds_of(search: Search, namer: Namer, storages: dict[Place, list[Any]]) -> list[Hold]:
    """`storages` gets those that torch's allocator has not made, and so will not report."""
    paths: defaultdict[Place, dict[str, tuple[Path, Grip, Tensor]]] = defaultdict(dict)
    views: defaultdict[Place, dict[object, int]] = defaultdict(dict)
    for tensor, parent in search.found:
        for part in plain_parts(tensor):
            place = place_of(part)
            if not part.is_mkldnn and not (storage := part.untyped_storage()).resizable():
                storages.setdefault(place, []).append(storage)
            has_strides = not (part.is_nested or part.is_mkldnn)
            view = (part.storage_offset(), part.shape, part.stride()) if has_strides else None
            views[place][view] = part.numel() * part.element_size()
            if len(paths[place]) < (1 if type(tensor) is torch.nn.Parameter else _MOST_PATHS):
                path = namer.path(tensor, parent)
                has_graph = path.grip is Grip.TENSOR and node_behind(tensor) is not None
                grip = Grip.TENSOR_WITH_GRAPH if has_graph else path.grip
                paths[place].setdefault(path.name, (path, grip, part))
    return [
        Hold(
            place=place,
            grip=grip,
            via=path.via,
            name=name,
            expression=path.expression,
            variable=path.variable,
            function=path.function,
            is_users=path.is_users,
            detail=path.detail,
            shape=None if part.is_nested else str(list(part.shape)),
            dtype=dtype_name(part.dtype),
            viewed=sum(views[place].values()),
        )
        for place, own in paths.items()
        for name, (path, grip, part) in own.items()
        # Garbage may share a storage with what is alive.
        if grip is not Grip.CYCLE or all(each[1] is Grip.CYCLE for each in own.values())
    ]
