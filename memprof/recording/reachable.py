"""Finds the tensors that a piece of code could use, without running the code."""

import gc
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType

import torch
from torch import Tensor

from memprof.readers.live.parts import Location, dense_parts
from memprof.recording.holders import introspection
from memprof.recording.holders.user_code import is_test_runner_module, is_user_file

_MAX_OBJECTS = 1_000_000


def reachable_storages(roots: Iterable[object]) -> dict[Location, int]:
    """Returns the bytes of each storage that `roots` refer to, directly or through other objects.

    A user's function counts as referring to the globals that it names. Modules and classes are not
    followed.
    """
    found = {id(each): each for each in roots}
    pending, tensors = list(found.values()), []
    for each in pending:
        if issubclass(type(each), Tensor):
            tensors.append(each)
        elif len(found) < _MAX_OBJECTS:
            new = {id(inner): inner for inner in _referents(each) if id(inner) not in found}
            found |= new
            pending += new.values()
    with torch._C.DisableTorchFunction():
        return {each.location: each.bytes for each in dense_parts(tensors)}


def _referents(value: object) -> Iterable[object]:
    kind = type(value)
    if type(value) is FunctionType:
        return _used_by(value)
    if issubclass(kind, ModuleType | type | FrameType):
        return ()
    if is_test_runner_module(introspection.module_of(kind)):
        return ()
    return filter(gc.is_tracked, gc.get_referents(value))


def _used_by(function: FunctionType) -> Iterator[object]:
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
    codes = [function.__code__] if is_user_file(function.__code__.co_filename) else []
    for code in codes:
        codes += [each for each in code.co_consts if type(each) is CodeType]
        yield from map(function.__globals__.get, code.co_names)
