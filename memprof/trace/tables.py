"""The tables of a `Trace`. They are also the tables of a `.memprof` file, so a column or a
value keeps its meaning for good."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from memprof.trace.columns import Ints, Table


def row_of(table: str) -> Any:
    """Declares a column of row numbers in `table`, or NONE."""
    return field(metadata={"refers": table})


def text() -> Any:
    """Declares a column of codes in the string pool, or NONE."""
    return row_of("strings")


class RecordScope(IntEnum):
    """Values of `at::RecordScope`. Others may occur, and count as functions."""

    FUNCTION = 0
    BACKWARD_FUNCTION = 1
    USER_SCOPE = 7


class Origin(IntEnum):
    """How an allocation is known."""

    REPORTED = 0  # the allocator reported it, or its release
    SEEN = 1  # only mentioned, so its size is the extent of its views
    COUNTED = 2  # read from a live object, so its size is exact
    FOREIGN = 3  # wrapped during the window around memory such as NumPy's
    NET = 4  # an operator's net bytes, with no address and no lifetime
    INFERRED = 5  # added by labelling, and never part of a trace


class Witness(IntEnum):
    """Who stated a role."""

    MODULE = 0  # the Python tracer, at a module's first call
    OPTIMIZER = 1  # the Python tracer, after an optimizer's first step
    LIVE = 2  # `record()` or `model=`, from live objects
    FILE = 3  # a timeline file


@dataclass(frozen=True, eq=False)
class Ops(Table):
    """Operators by start time. What runs inside an `aten::` operator is folded into it."""

    name: Ints = text()
    record_scope: Ints = field()
    start: Ints = field()
    end: Ints = field()
    thread: Ints = field()
    sequence: Ints = field()  # the number that the next autograd node would get
    parent: Ints = row_of("ops")
    frame: Ints = row_of("frames")
    call: Ints = row_of("calls")
    shapes: Ints = text()
    dtypes: Ints = text()  # only where there are no `Uses`
    hierarchy: Ints = text()  # a TorchScript module path
    backend: Ints = text()
    node: Ints = field()  # an RPC worker


@dataclass(frozen=True, eq=False)
class Allocations(Table):
    """Blocks of memory. Each is alive from `start` up to, but not at, `end`."""

    device: Ints = text()
    bytes: Ints = field()
    start: Ints = field()
    end: Ints = field()
    address: Ints = field()
    tensor: Ints = field()
    origin: Ints = field()
    thread: Ints = field()
    op: Ints = row_of("ops")
    free_op: Ints = row_of("ops")
    frame: Ints = row_of("frames")
    call: Ints = row_of("calls")


@dataclass(frozen=True, eq=False)
class Uses(Table):
    """The tensors given to operators, by operator and then in argument order."""

    op: Ints = row_of("ops")
    allocation: Ints = row_of("allocations")
    argument: Ints = text()  # its name in the operator's schema
    position: Ints = field()
    writes: Ints = field()
    shape: Ints = text()
    dtype: Ints = text()


@dataclass(frozen=True, eq=False)
class Roles(Table):
    """What an allocation was said to be."""

    allocation: Ints = row_of("allocations")
    role: Ints = text()  # a category, "saved", or NONE for a tensor that was merely alive
    witness: Ints = field()
    time: Ints = field()
    name: Ints = text()  # from a module call: its own name; from live objects: the whole path
    call: Ints = row_of("calls")
    owner: Ints = row_of("allocations")  # the parameter of a gradient or of optimizer state
    shape: Ints = text()
    dtype: Ints = text()


@dataclass(frozen=True, eq=False)
class Calls(Table):
    """Calls of modules."""

    parent: Ints = row_of("calls")
    start: Ints = field()
    end: Ints = field()
    label: Ints = text()  # class and instance number, such as Linear_3
    name: Ints = text()  # from `named_modules()`


@dataclass(frozen=True, eq=False)
class Frames(Table):
    """A tree of the distinct call stacks."""

    parent: Ints = row_of("frames")
    file: Ints = text()
    line: Ints = field()
    function: Ints = text()


@dataclass(frozen=True, eq=False)
class Spans(Table):
    """Named stretches of time, such as `record_function` scopes."""

    name: Ints = text()
    start: Ints = field()
    end: Ints = field()
    thread: Ints = field()


@dataclass(frozen=True, eq=False)
class Totals(Table):
    """The allocator's own counters, in time order."""

    device: Ints = text()
    time: Ints = field()
    allocated: Ints = field()
    reserved: Ints = field()


@dataclass(frozen=True, eq=False)
class Ooms(Table):
    """Requests that failed, in time order."""

    device: Ints = text()
    time: Ints = field()
    requested: Ints = field()
    free: Ints = field()  # according to the driver
    reserved: Ints = field()
    op: Ints = row_of("ops")
    frame: Ints = row_of("frames")


@dataclass(frozen=True, eq=False)
class Blocks(Table):
    """The allocator's segments when a snapshot was taken, block by block."""

    device: Ints = text()
    segment: Ints = field()  # its address
    bytes: Ints = field()
    allocation: Ints = row_of("allocations")  # NONE for a free block
