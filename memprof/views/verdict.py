"""A simulation's answer, in words."""

from memprof.trace.model import Simulation
from memprof.units import format_size as size
from memprof.views.document import Paragraph, Part

NOT_TIME = "Order of events (simulated: not the GPU's time)"
_DOUBT_OF_SIZE = 200 << 20


def qualified(noun: str, is_predicted: bool, is_simulated: bool) -> str:
    return "predicted " * is_predicted + "simulated " * is_simulated + noun


def verdict(found: Simulation, leak_rate: int) -> list[Part]:
    where = f"{found.gpu}{f', as one of {found.ranks:,} ranks' if found.ranks > 1 else ''}"
    peaks = f"{size(found.allocated)} allocated and {size(found.reserved)} reserved at the peak"
    peaks += f" of {found.extent}" if found.extent else ""
    context = f"{size(found.context)} assumed for CUDA's context{' and NCCL' * (found.ranks > 1)}"
    if (failure := found.shortfall) is None:
        room = f"{size(found.room)} of {size(found.memory)} is left"
        if (cache := found.reserved - found.allocated) > max(found.room, found.allocated):
            room += f", beside {size(cache)} of cache that PyTorch gives back as needed"
        fits = Paragraph(f"Fits on {where} (simulated):", f"{peaks}. With {context}, {room}.")
        return [fits, *_tight(found), *_leak(found, leak_rate)]
    need = f"{'at least' if found.is_lower_bound else 'about'} {size(found.memory - found.room)}"
    excess = f"{size(-found.room)} more than its {size(found.memory)}"
    when = "before the first step" if failure.step is None else f"in step {failure.step}"
    asked = f"{failure.operator} asks for {size(failure.requested)}"
    return [
        Paragraph(
            f"Does not fit on {where} (simulated):",
            f"it needs {need}, {excess}. That is {peaks}, with {context}.",
        ),
        Paragraph(
            f"It would run out of memory {when},",
            f"at {failure.place}, where {asked} with {size(failure.allocated)} alive.",
        ),
    ]


def _tight(found: Simulation) -> list[Part]:
    """The cache can be given back, so it is what is allocated that must leave room."""
    if max(found.room, (found.usable - found.allocated) // 2) >= _DOUBT_OF_SIZE:
        return []
    varies = f"a card's size varies by up to {size(_DOUBT_OF_SIZE)} with its driver."
    return [Paragraph("That is too close to rely on:", varies)]


def _leak(found: Simulation, rate: int) -> list[Part]:
    if not rate or not found.extent:
        return []
    steps = (found.usable - found.allocated) // rate
    return [
        Paragraph(
            f"But it leaks {size(rate)} a step,", f"and so would fail in about {steps:,} more."
        )
    ]


def largest(number: int | None, low: int, high: int) -> Paragraph:
    if number is None:
        return Paragraph(f"Nothing from {low} to {high} fits.", f"This is the run with {low}.")
    beyond = "That is the top of the range." if number == high else f"{number + 1} does not."
    return Paragraph(f"The largest that fits is {number}.", beyond)
