"""The simulated device: its memory, tensors, values and notes."""

import math
import threading
from typing import NoReturn, Protocol

from memprof.allocator.gpus import Gpu
from memprof.simulation import locations
from memprof.simulation.memory import Allocation, Levels, Memory
from memprof.simulation.tensors import Tensors
from memprof.simulation.values import Values


class Listener(Protocol):
    def on_out_of_memory(self, requested: int, levels: Levels) -> None:
        """Called when a real device would have run out of memory."""

    def refuse(self, why: str) -> NoReturn:
        """Ends the simulation with an error message and no verdict."""

    def on_placeholders(self) -> None:
        """Called before the script gets values that a real run would not have."""

    def on_many_operators(self) -> None:
        """Called after every few thousand operators."""


class Device:
    def __init__(self, gpu: Gpu, ranks: int, listener: Listener) -> None:
        self.gpu, self.ranks, self.listener = gpu, ranks, listener
        self.context = gpu.context(ranks)
        self.reset()

    def reset(self) -> None:
        self.notes = locations.Notes()
        self.memory = Memory(
            self.gpu.memory - self.context, self.notes, self.listener.on_out_of_memory
        )
        self.tensors = Tensors(self.memory)
        self.values = Values(self.tensors)
        self._workspaces: dict[object, Allocation] = {}
        self.operators = 0  # that have run
        self.operator = ""  # the last to begin
        # Blocks before this one hold weights and state, and not results of the present pass.
        self.first_block_of_pass: float = math.inf

    def join(self, ranks: int) -> None:
        """Sets the world size, which a script may choose itself."""
        earlier, self.ranks, self.context = self.context, ranks, self.gpu.context(ranks)
        self.memory.limit_to(self.memory.usable + earlier - self.context)

    def keep_workspace(self, library: str, size: int) -> None:
        """A library allocates a workspace for each thread and stream, and never frees it."""
        user = library, threading.get_ident(), self.memory.current.stream
        if size and user not in self._workspaces:
            self._workspaces[user] = self.memory.allocate(size)

    def refuse(self, what: str, remedy: str) -> NoReturn:
        self.listener.refuse(f"{what} cannot be simulated, at {locations.here()}. {remedy}")
