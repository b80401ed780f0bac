"""The parts that every kernel works with."""

import math
import threading
from typing import NoReturn, Protocol

from memprof.allocator.gpus import Gpu
from memprof.simulation import places
from memprof.simulation.memory import Lease, Levels, Memory
from memprof.simulation.tensors import Tensors
from memprof.simulation.values import Values


class Listener(Protocol):
    def overflows(self, requested: int, levels: Levels) -> None:
        """A real device would have refused this request."""

    def refuse(self, why: str) -> NoReturn:
        """The simulation cannot go on, and has no answer."""

    def has_placeholders(self) -> None:
        """The script is about to be given values that a real run would not have."""

    def is_busy(self) -> None:
        """Many more operators have run."""


class Device:
    def __init__(self, gpu: Gpu, ranks: int, listener: Listener) -> None:
        self.gpu, self.ranks, self.listener = gpu, ranks, listener
        self.context = gpu.context(ranks)
        self.start_afresh()

    def start_afresh(self) -> None:
        self.notes = places.Notes()
        self.memory = Memory(self.gpu.memory - self.context, self.notes, self.listener.overflows)
        self.tensors = Tensors(self.memory)
        self.values = Values(self.tensors)
        self._workspaces: dict[object, Lease] = {}
        self.operators = 0  # that have run
        self.operator = ""  # the last to begin
        # Blocks before this one hold weights and state, and not results of the present pass.
        self.first_block_of_pass: float = math.inf

    def join(self, ranks: int) -> None:
        """A script may choose the size of its job itself."""
        earlier, self.ranks, self.context = self.context, ranks, self.gpu.context(ranks)
        self.memory.limit_to(self.memory.usable + earlier - self.context)

    def keep_workspace(self, library: str, size: int) -> None:
        """A library takes one for each thread and stream that uses it, and never gives it back."""
        user = library, threading.get_ident(), self.memory.current.stream
        if size and user not in self._workspaces:
            self._workspaces[user] = self.memory.take(size)

    def refuse(self, what: str, remedy: str) -> NoReturn:
        self.listener.refuse(f"{what} cannot be simulated, at {places.here()}. {remedy}")
