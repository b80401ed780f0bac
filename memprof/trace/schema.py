"""The tables of a `Trace`. They are also the tables of a `.memprof` file, so a column or a
value keeps its meaning for good."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated

import numpy as np

from memprof.trace.columns import BEFORE, NEVER, NONE, Ints, Mask, Table
from memprof.trace.nesting import nearest

# Columns of row numbers in the named table, or NONE. The reader of files checks them.
Text = Annotated[Ints, "strings"]
OpRow = Annotated[Ints, "ops"]
AllocationRow = Annotated[Ints, "allocations"]
FrameRow = Annotated[Ints, "frames"]
CallRow = Annotated[Ints, "calls"]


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


class Grip(IntEnum):
    """How a holder keeps an allocation alive."""

    TENSOR = 0
    TENSOR_WITH_GRAPH = 1  # and that tensor holds an autograd graph
    GRAPH = 2  # it is in the graph behind what the holder has
    CYCLE = 3  # nothing else is left, and the garbage collector has not come yet


class Via(IntEnum):
    """What a holder's path passes through, where that bears on the advice."""

    DATASET = 0  # which worker processes may read
    BOUNDED_QUEUE = 1
    ARRAY = 2  # NumPy's
    HOOK = 3


@dataclass(frozen=True, eq=False)
class Ops(Table):
    """Operators by start time. What runs inside an `aten::` operator is folded into it."""

    name: Text
    record_scope: Ints
    start: Ints
    end: Ints
    thread: Ints
    sequence: Ints  # the number that the next autograd node would get
    parent: OpRow
    frame: FrameRow
    call: CallRow
    shapes: Text
    dtypes: Text  # only where there are no `Uses`
    hierarchy: Text  # a TorchScript module path
    backend: Text
    node: Ints  # an RPC worker


@dataclass(frozen=True, eq=False)
class Allocations(Table):
    """Stretches of memory in use. Each is alive from `start` up to, but not at, `end`."""

    device: Text
    bytes: Ints
    start: Ints
    end: Ints
    address: Ints
    tensor: Ints
    origin: Ints
    thread: Ints
    op: OpRow
    free_op: OpRow
    frame: FrameRow
    call: CallRow


@dataclass(frozen=True, eq=False)
class Uses(Table):
    """The tensors given to operators, by operator and then in argument order."""

    op: OpRow
    allocation: AllocationRow
    argument: Text  # its name in the operator's schema
    position: Ints
    writes: Ints
    shape: Text
    dtype: Text


@dataclass(frozen=True, eq=False)
class Roles(Table):
    """What an allocation was said to be."""

    allocation: AllocationRow
    role: Text  # a category, "saved", or NONE for a tensor that was merely alive
    witness: Ints
    time: Ints
    name: Text  # from a module call: its own name; from live objects: the whole path
    call: CallRow
    owner: AllocationRow  # the parameter of a gradient or of optimizer state
    shape: Text
    dtype: Text


@dataclass(frozen=True, eq=False)
class Holds(Table):
    """What a search of Python's objects found to keep each allocation alive. Of the rows of one
    allocation and one search, the shortest path is first."""

    allocation: AllocationRow
    time: Ints  # of the search
    grip: Ints
    via: Ints  # or NONE
    name: Text  # the whole path, in words
    expression: Text  # as much of it as the script could spell: `saved['model'][*]`
    variable: Text  # that the path starts from
    function: Text  # whose local that is
    is_users: Ints  # whether it is a variable of the user's own code
    detail: Text  # `self.outputs of Net`, or the references that form a cycle
    shape: Text  # of the tensor that is held, which may be a view
    dtype: Text
    viewed: Ints  # the bytes that all the tensors which were found show of the allocation

    def in_users_hands(self) -> Mask:
        """Whether each is of a tensor that the user's own code can let go of."""
        return np.isin(self.grip, (Grip.TENSOR, Grip.TENSOR_WITH_GRAPH)) & (self.is_users > 0)


@dataclass(frozen=True, eq=False)
class Calls(Table):
    """Calls of modules."""

    parent: CallRow
    start: Ints
    end: Ints
    label: Text  # class and instance number, such as Linear_3
    name: Text  # from `named_modules()`
    training: Ints  # the module's mode when it was last seen; NONE if it never was

    def outermost(self) -> Ints:
        """For each call, the one around it that has no parent."""
        return nearest(self.parent, self.parent == NONE)


@dataclass(frozen=True, eq=False)
class Frames(Table):
    """A tree of the distinct call stacks."""

    parent: FrameRow
    file: Text
    line: Ints
    function: Text
    installed: Ints  # whether the file is in an installed package; NONE if the source cannot say
    outline: Text  # of its function, if a live recording could read that; see outlines.py


@dataclass(frozen=True, eq=False)
class Spans(Table):
    """Named stretches of time, such as `record_function` scopes."""

    name: Text
    start: Ints
    end: Ints
    thread: Ints


@dataclass(frozen=True, eq=False)
class Totals(Table):
    """The allocator's own counters, in time order."""

    device: Text
    time: Ints
    allocated: Ints
    reserved: Ints


@dataclass(frozen=True, eq=False)
class Ooms(Table):
    """Requests that failed, in time order."""

    device: Text
    time: Ints
    requested: Ints
    free: Ints  # according to the driver
    reserved: Ints
    op: OpRow
    frame: FrameRow


@dataclass(frozen=True, eq=False)
class Blocks(Table):
    """The pieces of the caching allocator's segments, used or free, when a snapshot was taken."""

    device: Text
    segment: Ints  # its address
    bytes: Ints
    allocation: AllocationRow  # NONE for a free block
    is_private: Ints  # whether its segment is in a pool of its own, as a CUDA graph's is


@dataclass(frozen=True, eq=False)
class Gaps(Table):
    """Stretches of a script's run that were not recorded. What came or went in one is shown to
    do so at its `end` or its `start`."""

    start: Ints
    end: Ints
    steps: Ints  # how many whole steps lie in it

    def hides_start(self, start: Ints) -> Mask:
        """Whether each allocation came before the recording, or in a gap."""
        return np.isin(start, np.append(self.end, BEFORE))

    def hides_end(self, end: Ints) -> Mask:
        """Whether each allocation went after the recording, or in a gap."""
        return np.isin(end, np.append(self.start, NEVER))

    def part_at(self, time: Ints) -> Ints:
        """The number of the recorded stretch that each time is in."""
        return np.searchsorted(self.end, time, "right")


@dataclass(frozen=True, eq=False)
class RunSteps(Table):
    """The recorded steps of a script. Each lasts until the next."""

    start: Ints
    number: Ints  # among all the steps that the script ran


@dataclass(frozen=True, eq=False)
class Iterations(Table):
    """The same point in successive turns of a script's loops."""

    loop: Ints  # 0 is the loop whose turns are steps
    time: Ints
    step: Ints  # the script's number for it
    missed: Ints  # how many turns of this loop ran later, unrecorded


@dataclass(frozen=True, eq=False)
class Readings(Table):
    """Each device's counters at the ends of a script's steps, whether recorded or not."""

    device: Text
    step: Ints  # the script's number for it, or NONE for what came before the first
    allocated: Ints  # NONE at the end of the script
    highest: Ints  # since the script last reset it
