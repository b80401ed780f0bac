"""Moving a loop's counters on, and lengthening its lists, by the iterations that it skips.

They are found among the variables of the loop's frame, in small dicts and the script's own objects
there, and among attributes that the script updates or tests.
Nothing here keeps an object of the script's alive.
"""

import ctypes
import inspect
import math
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from memprof.recording.holders.user_code import is_user_file
from memprof.simulation.skipping.conditions import slope

_LISTS = (list, deque)
_LARGEST_DICT, _MAX_ATTRIBUTES, _LONGEST_LIST = 64, 4096, 2_000_000
_Namespace = MutableMapping[Any, Any]
_attributes: dict[tuple[int, str], "weakref.ref[Any]"] = {}


def watch_attribute(owner: object, name: str) -> None:
    key = id(owner), name
    if key not in _attributes and len(_attributes) < _MAX_ATTRIBUTES:
        has_dict = type(owner).__dictoffset__ or isinstance(owner, ModuleType)
        if has_dict and type(_namespace(owner).get(name)) in (int, *_LISTS):
            with suppress(TypeError):  # it cannot be referred to weakly
                _attributes[key] = weakref.ref(owner, lambda _: _attributes.pop(key, None))


class Counters:
    """Those of one run of a loop. `sums` are the variables that it is known to add to."""

    def __init__(self, sums: frozenset[str]) -> None:
        self._sums = sums
        self._points: defaultdict[Hashable, deque[tuple[int, int]]] = defaultdict(
            lambda: deque(maxlen=3)
        )
        self._slopes: dict[Hashable, float] = {}
        self._wrapping: set[Hashable] = set()  # such as a position in a data set
        self.has_full_deque = False  # of tensors
        self.limits: list[float] = []  # the iterations at which bounded deques become full

    def read(self, iteration: int, frame: FrameType) -> None:
        self._slopes, self.limits, self.has_full_deque = {}, [], False
        with _variables(frame) as variables:
            for key, space, name in _places(variables):
                value, points = space[name], self._points[key]
                size = value if type(value) is int else len(value)
                if len(points) > 1 and size < points[-1][1] > points[-2][1]:
                    self._wrapping.add(key)
                points.append((iteration, size))
                if type(value) is deque and 0 < size == value.maxlen:
                    self.has_full_deque |= getattr(value[-1], "is_cuda", False) is True
                rate, is_exact = slope(points)
                is_sum = space is not variables or name in self._sums or type(value) is not int
                if rate and len(points) == 3 and (is_exact or is_sum) and key not in self._wrapping:
                    self._slopes[key] = rate
                    if type(value) is deque and value.maxlen and size < value.maxlen:
                        self.limits.append(iteration + (value.maxlen - size) / abs(rate))

    def line(self, owner: object, name: str) -> tuple[int, float]:
        """An attribute's value after the last simulated step, and its gain in an iteration."""
        points = self._points[id(owner), name]
        return points[-1][1] if points else 0, self._slopes.get((id(owner), name), 0)

    def advance(self, iteration: int, frame: FrameType) -> None:
        """Gives each the value that it would have after `iteration` iterations."""
        if not self._slopes:
            return
        with _variables(frame) as variables:
            for key, space, name in _places(variables):
                if key in self._slopes:
                    (_, earlier), (since, size) = list(self._points[key])[-2:]
                    target = size + math.floor(round(self._slopes[key] * (iteration - since), 6))
                    if type(space[name]) is int:
                        space[name] = target
                    else:
                        _lengthen(space[name], target, size - earlier)


def _lengthen(values: Any, length: int, repeated: int) -> None:
    if (missing := min(length, _LONGEST_LIST) - len(values)) > 0 and repeated > 0:
        last = list(islice(reversed(values), min(repeated, missing)))[::-1]
        values.extend(islice(cycle(last), missing))


def _namespace(owner: object) -> Any:
    with suppress(AttributeError):
        return object.__getattribute__(owner, "__dict__")
    return {}


def _places(variables: _Namespace) -> Iterator[tuple[Hashable, _Namespace, Any]]:
    """Each integer and list, with a key for it, its dict and its name there."""
    spaces: list[tuple[Hashable, _Namespace, list[Any]]] = [("", variables, list(variables))]
    for name, value in list(variables.items()):
        inner = vars(value) if type(value) is SimpleNamespace else value
        if type(inner) in (dict, defaultdict) and len(inner) <= _LARGEST_DICT:
            spaces.append((name, inner, [key for key in inner if type(key) is str]))
        elif _is_users_object(value):
            own = _namespace(value)
            spaces.append((id(value), own, [key for key in own if type(own[key]) in _LISTS]))
    for (identity, name), owner in list(_attributes.items()):
        spaces.append((identity, _namespace(owner()), [name]))
    places = {
        (prefix, name): space
        for prefix, space, names in spaces
        for name in names
        if type(space.get(name)) in (int, *_LISTS)
    }
    return ((key, space, key[1]) for key, space in places.items())


def _is_users_object(value: object) -> bool:
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return isinstance(file, str) and is_user_file(file)


@contextmanager
def _variables(frame: FrameType) -> Iterator[_Namespace]:
    """Before Python 3.13, a function's `f_locals` is a copy, which would keep its tensors alive."""
    variables = frame.f_locals
    try:
        yield variables
    finally:
        if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
            variables.clear()
