"""A bounded, breadth-first search of Python's objects and autograd's nodes, for tensors."""

import gc
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from heapq import heappop, heappush
from itertools import compress, islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memprof.readers.live import graphs
from memprof.recording.holders import introspection
from memprof.recording.holders.user_code import Modules, is_tool_module

_SEQUENCES, _COLLECTIONS = (list, tuple, deque), (dict, set, frozenset)
_LARGE_CONTAINER = 64  # a larger container's items wait, so a dataset cannot crowd out a model
_SAMPLE = 500  # at each end of a long container
_NODE_COST = 8  # in plain objects
_array_base = vars(np.ndarray)["base"].__get__
_gradient = vars(torch._C.TensorBase)["grad"].__get__


class Role(Enum):
    """What the search does with the instances of a class."""

    IGNORED = auto()
    PLAIN = auto()
    OPTIMIZER = auto()
    BUILTIN = auto()  # an exact built-in container, so `len` runs no user code
    CONTAINER = auto()
    CLASS = auto()
    FUNCTION = auto()
    ARRAY = auto()
    TENSOR = auto()
    NODE = auto()


# Reading a member from its enum is slow.
_HOT_ROLES = Role.IGNORED, Role.BUILTIN, Role.TENSOR, Role.NODE, Role.CLASS, Role.OPTIMIZER
_NODE = Role.NODE


def is_node(kind: type) -> bool:
    is_builtin = introspection.is_static_type(kind) and "next_functions" in introspection.members(
        kind
    )
    return is_builtin or is_context(kind)


def is_context(kind: type) -> bool:
    """Whether this is the `ctx` class of a custom autograd function, which is also its
    `grad_fn`."""
    return issubclass(kind, torch._C._FunctionBase)


def closure_of(function: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return found


class Search:
    """One search. It references the objects that it finds, so drop it before the script continues.

    A module's globals are searched only when given as roots. Otherwise any function would lead to
    its globals, and from there to the whole heap.
    """

    def __init__(
        self, modules: Modules, ignored: tuple[type, ...] = (), follows_graphs: bool = True
    ) -> None:
        self.parents: dict[int, Any] = {}  # by each visited object's id(); a root's is its Path
        # Each further reference to a visited object: its id() and the parent. The lists are flat,
        # since many new containers would crowd out the young objects that cycles.py examines.
        self.revisited: list[int] = []
        self.revisited_from: list[Any] = []
        self.found: list[tuple[Tensor, Any]] = []  # once for each object that refers to a tensor
        self.weights_in_graphs: list[tuple[Tensor, Any]] = []  # and their gradients, as in `found`
        self.cost = 0
        self.is_truncated = False
        self.is_final = False  # whether `weights_in_graphs` is filled in
        self.enters_libraries = False  # whether the classes of libraries are searched too
        self._modules, self._ignored, self._follows_graphs = modules, ignored, follows_graphs
        self._roles: dict[int, Role] = {}
        self._queue: deque[tuple[Role, Any]] = deque()
        self._deferred: deque[tuple[Role, Any]] = deque()
        self._graphs: list[tuple[int, int, Any, Any]] = []  # a heap of each graph's entry node
        self._sampled: list[Any] = []
        self._nodes: list[Any] = []  # kept alive, or the id() of a node would be reused

    def exclude(self, namespace: object) -> None:
        """Keeps the search out of a namespace whose items are given as roots."""
        self.parents.setdefault(id(namespace), None)

    def follow(self, roots: Iterable[tuple[object, object]], limit: int) -> None:
        """Searches from `roots`, pairs of an object and its path, until `cost` reaches `limit`."""
        for value, path in roots:
            self._visit((value,), path, self._queue)
        while self._has_pending() and self.cost < limit:
            if self._graphs and not self._queue:
                self._enter_latest_graph()
                continue
            role, item = (self._queue or self._deferred).popleft()
            children = self._children(role, item)
            self.cost += 1 + len(children) // 8
            self._visit(
                children, item, self._deferred if len(children) > _LARGE_CONTAINER else self._queue
            )
        self.is_truncated |= self._has_pending()

    def is_node(self, visited: object) -> bool:
        return self._roles.get(id(type(visited))) is _NODE

    def abandon(self) -> None:
        """Drops the pending objects, so that new roots need not queue behind them."""
        self._queue.clear()
        self._deferred.clear()
        self._graphs.clear()

    def collect_container_tensors(self) -> None:
        """Visits every tensor in the long containers that were sampled only at their ends."""
        tensors = {kind for kind, role in self._roles.items() if role is Role.TENSOR} | {id(Tensor)}
        for container in self._sampled:
            items = gc.get_referents(container)
            is_tensor = map(tensors.__contains__, map(id, map(type, items)))
            self._visit(list(compress(items, is_tensor)), container, self._deferred)

    def finish_shorter_containers(self, limit: int) -> None:
        """Finishes the sampled containers that have no more items than the cost that is left."""
        for container in self._sampled.copy():
            if len(items := gc.get_referents(container)) <= limit - self.cost:
                self._sampled = [each for each in self._sampled if each is not container]
                self._visit(items, container, self._deferred)
                self.cost += len(items) // 8
                self.follow((), limit)

    def finish_containers(self, limit: int) -> None:
        while self._sampled and self.cost < limit:
            container = self._sampled.pop()
            items, room = gc.get_referents(container), limit - self.cost
            self._visit(items[:room], container, self._deferred)
            self.cost += len(items) // 8
            self.is_truncated |= len(items) > room
            self.follow((), limit)
        self.is_truncated |= bool(self._sampled)

    def _has_pending(self) -> bool:
        return bool(self._queue or self._graphs or self._deferred)

    def _enter_latest_graph(self) -> None:
        """Takes the latest graph first, so that it is named after the loss and not the logits."""
        *_, node, parent = heappop(self._graphs)
        if id(node) not in self.parents:
            self.parents[id(node)] = parent
            self._queue.append((Role.NODE, node))
        else:
            self.revisited.append(id(node))
            self.revisited_from.append(parent)

    def _visit(self, children: Iterable[Any], parent: Any, queue: deque[tuple[Role, Any]]) -> None:
        roles, parents, module_globals = self._roles, self.parents, self._modules.namespaces
        ignored, builtin, tensor, node, a_class, optimizer = _HOT_ROLES
        for child in children:
            role = roles.get(id(type(child))) or self._role(type(child))
            # A module has a dozen empty containers.
            if role is ignored or (role is builtin and not child):
                continue
            if role is tensor:
                self.found.append((child, parent))
            if (key := id(child)) in parents:
                self.revisited.append(key)
                self.revisited_from.append(parent)
                continue
            if key in module_globals:
                continue
            if role is a_class and not (
                self.enters_libraries or self._modules.is_user_class(child)
            ):
                continue
            if role is node:
                self._nodes.append(child)
                if roles.get(id(type(parent))) is not node:
                    heappush(
                        self._graphs,
                        (-graphs.sequence_number_of(child), len(self._nodes), child, parent),
                    )
                    continue
            parents[key] = parent
            # An optimizer's weights have better names in their model.
            (self._deferred if role is optimizer else queue).append((role, child))

    def _children(self, role: Role, item: Any) -> Sequence[Any]:
        if role is Role.BUILTIN and len(item) <= 2 * _SAMPLE:
            return gc.get_referents(item)
        if role is Role.BUILTIN or role is Role.CONTAINER:
            return self._items(item)
        if role is Role.FUNCTION:
            # `functools.wraps` copies a module's attributes, which have better names in the module.
            own = (e for e in gc.get_referents(item) if type(e) is not dict or "_modules" not in e)
            return [*closure_of(item).values(), *own]
        if role is Role.ARRAY:
            return [_array_base(item)]
        if role is Role.NODE:
            return self._kept_by_node(item)
        children = gc.get_referents(item)
        if role is Role.TENSOR and self._follows_graphs:
            children.append(_gradient(item) if graphs.is_leaf(item) else graphs.grad_fn_of(item))
        return children

    def _items(self, container: Any) -> Sequence[Any]:
        base: Any = next(b for b in _SEQUENCES + _COLLECTIONS if issubclass(type(container), b))
        if base.__len__(container) <= 2 * _SAMPLE:
            return gc.get_referents(container)
        self._sampled.append(container)
        items: Any = dict.values(container) if base is dict else container
        base = type(items) if base is dict else base
        if base is tuple:  # it has no __reversed__
            return [base.__getitem__(items, at) for at in range(-_SAMPLE, _SAMPLE)]
        ends = [getattr(base, end, None) for end in ("__iter__", "__reversed__")]
        with suppress(RuntimeError):  # another thread has changed it
            return [each for end in ends if end for each in list(islice(end(items), _SAMPLE))]
        return ()

    def _kept_by_node(self, node: Any) -> list[Any]:
        """Records a node's saved tensors as found, and returns its other children.

        A saved tensor is not searched, since it leads only to nodes of the same graph.
        """
        self.cost += _NODE_COST
        children = graphs.next_nodes(node)
        saved: list[Any] = list(graphs.saved_by(node))
        if is_context(type(node)):
            children += gc.get_referents(node)
        elif "variable" in introspection.members(type(node)):  # the leaf of an AccumulateGrad
            saved.append(leaf := node.variable)
            if not issubclass(type(leaf), nn.Parameter):
                saved.append(_gradient(leaf))
            elif self.is_final:
                kept = (each for each in (leaf, _gradient(leaf)) if each is not None)
                self.weights_in_graphs += [(each, node) for each in kept]
        for each in saved:
            if not issubclass(type(each), Tensor):
                children.append(each)
            elif not issubclass(type(each), nn.Parameter):
                self.found.append((each, node))
        return children

    def _role(self, kind: type) -> Role:
        role = self._roles[id(kind)] = self._classified(kind)
        return role

    def _classified(self, kind: type) -> Role:
        is_tools = is_tool_module(introspection.module_of(kind))
        if is_tools or issubclass(kind, (ModuleType, *self._ignored)):
            return Role.IGNORED
        if any(kind is each for each in (*_SEQUENCES, *_COLLECTIONS, OrderedDict)):
            return Role.BUILTIN
        if is_node(kind):
            return Role.NODE if self._follows_graphs else Role.IGNORED
        special: tuple[tuple[Any, Role], ...] = (
            (Tensor, Role.TENSOR),
            (Optimizer, Role.OPTIMIZER),
            (np.ndarray, Role.ARRAY),
            (type, Role.CLASS),
            (FunctionType, Role.FUNCTION),
            (_SEQUENCES + _COLLECTIONS, Role.CONTAINER),
        )
        plain = Role.PLAIN if introspection.supports_gc(kind) else Role.IGNORED
        return next((role for base, role in special if issubclass(kind, base)), plain)
