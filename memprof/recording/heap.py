"""Lists the live instances of classes, with as few passes over Python's heap as possible.

A pass takes about 0.07 s once torch and transformers are imported. Each instance refers to its
class, so while the class's reference count is the same and the known instances are alive, there is
no new one, and no pass is needed.
"""

import gc
import sys
import weakref
from collections.abc import Callable
from itertools import compress
from typing import Any

_BATCH = 2048  # objects; few enough to be still in the CPU cache when they are released


def instances(*kinds: type) -> list[Any]:
    """Returns every live instance of these classes."""
    objects, is_wanted, found = gc.get_objects(), _subclasses(*kinds).__contains__, list[Any]()
    objects.reverse()
    while batch := objects[: -_BATCH - 1 : -1]:
        del objects[-_BATCH:]
        found += compress(batch, map(is_wanted, map(type, batch)))
    return found


def instances_of_rare_class(kind: type) -> list[Any]:
    """Takes under half the time of `instances`, for a Python class with few subclasses."""
    return only(gc.get_referrers(*_subclasses(kind)), kind)


def only(objects: list[Any], *kinds: type) -> list[Any]:
    """Returns the instances of these classes among `objects`. The loop runs in C, for speed."""
    return list(compress(objects, map(_subclasses(*kinds).__contains__, map(type, objects))))


class InstanceCache:
    """Remembers the result of `find` by weak references, until the count of references to one of
    the `counted` classes changes."""

    def __init__(self, find: Callable[[], list[Any]], *counted: type) -> None:
        self._find, self._counted = find, counted
        self._known: list[weakref.ref[Any]] = []
        self._refcounts: list[int] = []

    def get(self) -> list[Any]:
        known = [reference() for reference in self._known]
        is_same = _refcounts(*self._counted) == self._refcounts
        if is_same and all(each is not None for each in known):
            return known
        self.set(found := self._find())
        return found

    def set(self, found: list[Any]) -> None:
        """Takes what `find` would return now, from a caller that has passed over the heap."""
        self._known, self._refcounts = list(map(weakref.ref, found)), _refcounts(*self._counted)


class InstanceCount:
    """Counts the instances of a class that must not get weak references, as tensors must not."""

    def __init__(self, kind: type, count: int) -> None:
        self._kind, self._other_references = kind, sum(_refcounts(kind)) - count

    def instances_unless_all_found(self, count: int) -> list[Any]:
        """Returns every live instance, or [] if there are only the `count` that the caller has."""
        is_all = sum(_refcounts(self._kind)) - self._other_references == count
        # After `gc.freeze()`, the caller may have found instances that no list of the heap has.
        return [] if is_all and not gc.get_freeze_count() else instances(self._kind)


def _refcounts(*kinds: type) -> list[int]:
    return list(map(sys.getrefcount, _subclasses(*kinds)))


def _subclasses(*kinds: type) -> dict[type, None]:
    found = list(kinds)
    for kind in found:
        found += type.__subclasses__(kind)
    return dict.fromkeys(found)
