"""Finds the variables that refer to a program's models, and to the tensors that no module lists.

The search follows only what can be written as an expression: attributes, list items and dictionary
values. It runs none of the program's code, and keeps nothing but names.
"""

import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memprof.readers.live.models import (
    BareTensor,
    Expression,
    FoundModels,
    Variables,
    key_of,
    root_module,
)
from memprof.recording.holders import introspection, user_code
from memprof.recording.holders.holds import plain_parts
from memprof.recording.holders.variables import variables

_MAX_PER_SCOPE, _MAX_PER_SEARCH = 2_000, 10_000  # in objects other than modules
_MAX_ITEMS = 512  # of one container
_NAME_LIKE = re.compile(r"[A-Za-z_][\w.-]{0,63}")  # any other key of a dictionary is data
_NOT_FOLLOWED = ModuleType, type, FunctionType, MethodType, FrameType
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_HISTORY = "In", "Out"  # of a notebook, which also has `_` and `_3`


class _Path(NamedTuple):
    expression: Expression
    parent: int | None = None  # the id() of the object with this attribute or item
    is_in_module: bool = False
    has_key: bool = False  # whether it includes the key of a dictionary


def find_variables(called: nn.Module | None = None) -> FoundModels:
    """Searches from the globals and the locals of the current stack. A module that is being
    `called` is among the results even if no variable refers to it."""
    search = _Search()
    for scope in _scopes(sys._getframe(1)):
        search.follow([(value, _Path((name,))) for name, value in scope])
    search.follow_deferred()
    with torch._C.DisableTorchFunction():
        return search.results(called)


def _scopes(innermost: FrameType) -> Iterator[list[tuple[str, object]]]:
    """Yields the variables of each scope. Outer scopes come first, since a function's argument is
    often a general name for whichever model it is given."""
    frames = user_code.stack(innermost)
    own = [frame for frame in frames if user_code.is_user_file(frame.f_code.co_filename)]
    spaces = {id(frame.f_globals): frame.f_globals for frame in own}
    yield from map(_globals, spaces.values())
    yield from (list(variables(frame).items()) for frame in own)
    others = map(user_code.globals_of, user_code.modules().own)
    yield [each for space in others if id(space) not in spaces for each in _globals(space)]
    for frame in reversed(frames):
        if user_code.is_library_file(frame.f_code.co_filename):
            yield list(variables(frame).items())


def _globals(space: dict[Any, Any]) -> list[tuple[str, object]]:
    named = [(name, value) for name, value in list(dict.items(space)) if type(name) is str]
    return [(name, value) for name, value in named if name.isidentifier() and name[:2] != "__"]


class _Search:
    """A breadth-first search of one scope after another."""

    def __init__(self) -> None:
        self._visited: dict[int, object] = {}
        self._modules: dict[int, nn.Module] = {}
        self._tensors: dict[int, Tensor] = {}
        self._paths: defaultdict[int, list[_Path]] = defaultdict(list)  # to modules and tensors
        self._deferred: list[tuple[object, _Path]] = []
        self._is_followed: dict[int, bool] = {}  # by the id() of a class
        self._cost = 0

    def follow(self, roots: list[tuple[object, _Path]], defers: bool = True) -> None:
        queue, limit = deque(roots), min(self._cost + _MAX_PER_SCOPE, _MAX_PER_SEARCH)
        while queue:
            value, path = queue.popleft()
            kind = type(value)
            if not self._follows(kind):
                continue
            # These refer to what usually has a better name elsewhere.
            is_alias = path.expression[0].startswith("_") or path.expression[0] in _HISTORY
            if defers and (is_alias or issubclass(kind, Optimizer)):
                self._deferred.append((value, path))
                continue
            is_module, is_tensor = issubclass(kind, nn.Module), issubclass(kind, Tensor)
            if is_module or is_tensor:
                found: dict[int, Any] = self._modules if is_module else self._tensors
                if defers or id(value) not in found:
                    found[id(value)] = value
                    self._paths[id(value)].append(path)
            if is_tensor or id(value) in self._visited or not (is_module or self._cost < limit):
                continue
            self._visited[id(value)] = value
            children = list(_children(value, path))
            self._cost += 0 if is_module else 1 + len(children) // 8
            queue += children

    def follow_deferred(self) -> None:
        self.follow(self._deferred, defers=False)

    def _follows(self, kind: type) -> bool:
        if id(kind) not in self._is_followed:
            module = introspection.module_of(kind)
            self._is_followed[id(kind)] = (
                introspection.supports_gc(kind)
                and not (
                    user_code.is_tool_module(module) or user_code.is_test_runner_module(module)
                )
                and module.partition(".")[0] != "logging"
                and not issubclass(kind, _NOT_FOLLOWED)
            )
        return self._is_followed[id(kind)]

    def results(self, called: nn.Module | None) -> FoundModels:
        modules = self._modules | ({} if called is None else {id(called): called})
        modules = {at: each for at, each in modules.items() if "_modules" in vars(each)}
        children = {
            id(each) for module in modules.values() for each in _registered(module).values()
        }
        found = FoundModels({}, Variables())
        roots = {at: module for at, module in modules.items() if at not in children}
        for module in roots.values():
            with suppress(RuntimeError, AttributeError):  # it is not fully initialized
                found.roots[key_of(module)] = root_module(module)
        for at, path in self._best_paths(roots).items():
            found.variables.models[key_of(roots[at])] = path.expression
            if all(each.is_in_module for each in self._paths[at]):
                found.variables.unregistered.add(key_of(roots[at]))
        listed = {impl for root in found.roots.values() for impl in root.weights}
        bare = {at: each for at, each in self._tensors.items() if _impl(each) not in listed}
        for at, path in self._best_paths(bare).items():
            is_weight = issubclass(type(bare[at]), nn.Parameter) or _requires_grad(bare[at])
            if _is_leaf(bare[at]) and (is_weight or not path.has_key):
                for part in plain_parts(bare[at]):
                    tensor = BareTensor(_impl(bare[at]), part.location[1])
                    found.variables.tensors[tensor] = path.expression
        return found

    def _best_paths(self, objects: dict[int, Any]) -> dict[int, _Path]:
        """Returns the first path to each object, but names the items of one container alike.

        After `for m in models`, the last model also has the name `m`. So the container's name wins
        unless each of its items has a variable, as with `nets = [G, D]`.
        """
        paths = {at: self._paths[at] for at in objects if at in self._paths}
        first = {at: own[0] for at, own in paths.items()}
        needed = {path.parent for path in first.values()} - {None}
        return {
            at: next((path for path in own if path.parent in needed), first[at])
            for at, own in paths.items()
        }


# A subclass of Tensor may override these properties.
_impl, _is_leaf, _requires_grad = (
    vars(torch._C.TensorBase)[name].__get__ for name in ("_cdata", "is_leaf", "requires_grad")
)


def _registered(module: object) -> dict[str, object]:
    return dict(vars(module).get("_modules", {}).items())


def _children(value: Any, path: _Path) -> Iterator[tuple[object, _Path]]:
    kind, is_module = type(value), issubclass(type(value), nn.Module)

    def below(step: str, is_key: bool = False) -> _Path:
        is_in_module = path.is_in_module or is_module
        return _Path((*path.expression, step), id(value), is_in_module, path.has_key or is_key)

    attributes = dict(dict.items(introspection.namespace(value) or {}))
    if is_module:
        attributes = {
            name: attributes[name] for name in attributes if name not in _MODULE_INTERNALS
        }
        attributes |= _registered(value)
    elif not introspection.is_static_type(kind):
        attributes |= {name: each for name, each in introspection.slots(value) if name[:2] != "__"}
    for name, child in islice(attributes.items(), None if is_module else _MAX_ITEMS):
        if type(name) is str:
            yield child, below(f"[{name}]" if name.isdigit() else f".{name}")
    if issubclass(kind, dict):
        for at, (key, child) in enumerate(list(islice(dict.items(value), _MAX_ITEMS))):
            is_shown = type(key) is int or (type(key) is str and _NAME_LIKE.fullmatch(key))
            yield child, below(f"[{key!r}]" if is_shown else f"[#{at}]", is_key=True)
    elif base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        fields = introspection.members(kind).get("_fields")
        fields = fields if type(fields) is tuple else ()
        for at, child in enumerate(list(islice(base.__iter__(value), _MAX_ITEMS))):
            yield child, below(f".{fields[at]}" if at < len(fields) else f"[{at}]")
