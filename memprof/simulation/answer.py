"""What a simulation has shown: its verdict, and the notes on it."""

from collections.abc import Iterator
from dataclasses import replace

from memprof.semantics.libraries import CATCHING_FAILURES
from memprof.simulation import places
from memprof.simulation.device import Device
from memprof.simulation.ending import Ending
from memprof.simulation.memory import Levels
from memprof.trace.model import Shortfall, Simulation
from memprof.units import format_size

_SIMULATED = "This run was simulated. Its times give the order of events, and are not the GPU's."
_CAUGHT = "The script may catch running out of memory, at {}. It was not given that error."


class Answer:
    def __init__(self, device: Device, ending: Ending) -> None:
        self._device, self._ending = device, ending
        self.shortfall: Shortfall | None = None
        self._was_in_first_step = False

    def note_overflow(self, requested: int, levels: Levels, has_begun: bool) -> None:
        device, pace = self._device, self._ending.pace
        step, self._was_in_first_step = pace.step if has_begun else None, not pace.updates
        self.shortfall = Shortfall(
            requested, levels.allocated, device.operator, places.here(), step
        )
        if places.mentions(CATCHING_FAILURES):
            device.notes.add(_CAUGHT)

    def verdict(self, extent: str | None, is_lower_bound: bool) -> Simulation:
        device, peak, shortfall = self._device, self._device.memory.run_peak, self.shortfall
        if shortfall and shortfall.step and self._ending.pace.updates and self._was_in_first_step:
            shortfall = replace(shortfall, step=0)  # its turns were counted until an optimizer ran
        return Simulation(
            gpu=device.gpu.name,
            memory=device.memory.usable + device.context,
            context=device.context,
            ranks=device.ranks,
            allocated=peak.allocated,
            reserved=peak.reserved,
            shortfall=shortfall,
            extent=extent,
            is_lower_bound=is_lower_bound,
        )

    def notes(self, how_it_ended: str | None) -> Iterator[str]:
        ending, memory = self._ending, self._device.memory
        yield _SIMULATED
        if how_it_ended:
            yield how_it_ended
        if (later := ending.second_step()) > memory.run_peak.allocated * 1.01:
            yield (
                "Only one step ran, so the optimizer's state was never in memory with a pass. "
                f"A second step would allocate about {format_size(later)}."
            )
        elif ending.pace.updates != 1 and ending.misses_an_optimizer():
            yield "An optimizer made fewer than two steps, so what it trains is not covered."
        if memory.retries and not self.shortfall:
            yield "The allocator filled the GPU and had to give its cache back, which is slow."
        yield from self._device.notes
