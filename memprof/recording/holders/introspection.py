"""Inspects classes and instances through the interpreter's own descriptors.

`getattr`, `vars`, `isinstance` and even `hash` of a class can all run the user's code.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

_TYPE_MEMBERS: Mapping[str, Any] = vars(type)
bases, members, flags, class_name = (
    _TYPE_MEMBERS[name].__get__ for name in ("__mro__", "__dict__", "__flags__", "__name__")
)
_HEAP_TYPE, _HAVE_GC = 1 << 9, 1 << 14
# Getters that return a stored object. Other getters may create their result.
_STORED_ATTRIBUTES = {
    *("__defaults__", "__kwdefaults__", "__traceback__", "__cause__", "__context__"),
    *("args", "tb_next", "_backward_hooks"),
}


def is_static_type(kind: type) -> bool:
    return not flags(kind) & _HEAP_TYPE


def supports_gc(kind: type) -> bool:
    return bool(flags(kind) & _HAVE_GC)


def module_of(kind: type) -> str:
    name = members(kind).get("__module__")
    return name if type(name) is str else "builtins"


def namespace(instance: object) -> dict[Any, Any] | None:
    for base in bases(type(instance)):
        descriptor = members(base).get("__dict__")
        if type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType:
            with suppress(AttributeError, TypeError):
                found = descriptor.__get__(instance)
                return found if issubclass(type(found), dict) else None
    return None


def slots(instance: object) -> Iterator[tuple[str, object]]:
    """Yields the name and value of each `__slots__` entry, and of each field of a built-in
    class."""
    for base in bases(type(instance)):
        for name, descriptor in list(members(base).items()):
            kind = type(descriptor)
            if kind is MemberDescriptorType or (
                kind is GetSetDescriptorType and name in _STORED_ATTRIBUTES
            ):
                with suppress(AttributeError, TypeError):
                    yield name, descriptor.__get__(instance)
