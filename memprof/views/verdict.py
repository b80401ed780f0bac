"""A simulation's answer, in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from memprof.allocator.gpus import SIZE_UNCERTAINTY
from memprof.text import listed
from memprof.trace.model import Simulation
from memprof.units import format_size as size
from memprof.views.document import Paragraph, Part, Table

if TYPE_CHECKING:
    from memprof.analyses.capacity import Capacity


def qualified(noun: str, is_predicted: bool, is_simulated: bool) -> str:
    return "predicted " * is_predicted + "simulated " * is_simulated + noun


def order_of_events(is_simulated: bool) -> str:
    """Returns the name of a time axis whose times are not real."""
    why = "simulated: not the GPU's time" if is_simulated else "the file has no timestamps"
    return f"Order of events ({why})"


def capacity_name(capacity: Capacity) -> str:
    """A simulated card that was given only as a size has that size in its name."""
    has_name = capacity.card is not None and size(capacity.bytes) not in capacity.card
    return f"{capacity.card if has_name else 'GPU'} capacity"


def verdict(found: Simulation) -> list[Part]:
    where = f"{found.gpu}{f', as one of {found.ranks:,} ranks' if found.ranks > 1 else ''}"
    covered = f"covers {found.extent or 'the whole script'}."
    covered += f" Not reached: {'; '.join(found.omitted_parts)}." if found.omitted_parts else ""
    peaks = f"{size(found.allocated)} allocated and {size(found.reserved)} reserved"
    context = f"{size(found.context)} assumed for CUDA's context{' and NCCL' * (found.ranks > 1)}"
    if found.offloaded:
        return [
            Paragraph(f"Does not fit on {where} (simulated):", _offloading(found)),
            Paragraph("", f"That {covered} The peak is {peaks}, with {context}."),
            *_files(found),
        ]
    if (failure := found.shortfall) is None:
        room = f"{size(found.room)} of {size(found.memory)} is left"
        if (cache := found.reserved - found.allocated) > max(found.room, found.allocated):
            room += f", beside {size(cache)} of cache that PyTorch frees as needed"
        varies = f"a card's size varies by up to {size(SIZE_UNCERTAINTY)} with its driver."
        lead = f"Fits on {where} (simulated){' as far as it ran' * bool(found.omitted_parts)}:"
        return [
            Paragraph(lead, f"that {covered}"),
            Paragraph("", f"The peak is {peaks}. With {context}, {room}."),
            *[Paragraph("That is too close to rely on:", varies)] * found.has_narrow_margin,
            *_files(found),
        ]
    step = f"{'by' if failure.may_be_earlier else 'in'} step {failure.step or 0:,}"
    when = "before the first step" if failure.step is None else step
    asked = f"{failure.operator} asks for {size(failure.requested)}"
    how = f"at {failure.place}, where {asked} with {size(failure.allocated)} alive."
    if failure.growth:
        when = f"in about step {failure.step:,}"
        how = f"since the loop at {failure.place} keeps {size(failure.growth)} more in each step."
    return [
        Paragraph(f"Does not fit on {where} (simulated):", f"{_need(found)} That {covered}"),
        Paragraph(f"It would run out of memory {when},", how),
        Paragraph("", f"The peak is {peaks}, with {context}."),
        *_files(found),
    ]


def _need(found: Simulation) -> str:
    need = f"{'at least' if found.is_lower_bound else 'about'} {size(found.needed)}"
    excess = f"{size(-found.room)} more than" if found.shortfall else "which is within"
    return f"it needs {need}, {excess} its {size(found.memory)}."


def _offloading(found: Simulation) -> str:
    text = f"the automatic device_map would offload {size(found.offloaded)} of weights to the host."
    remedy = "" if found.shortfall else ' Pass device_map="cuda" to keep them there.'
    return f"{text} With all of them on the GPU {_need(found)}{remedy}"


def _files(found: Simulation) -> list[Part]:
    if (changes := found.file_changes) is None:
        return []
    counts = {"new": changes.created, "modified": changes.modified, "removed": changes.removed}
    if not (total := sum(counts.values())):
        return [Paragraph("", "The script would have changed no files.")]
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    files = f"{'at least ' * found.has_skipped_steps}{total:,} file{'s' * (total > 1)} ({kinds})"
    return [Paragraph("", f"The script would have changed {files}. Your files are unchanged.")]


def largest(number: int | None, low: int, high: int) -> Paragraph:
    if number is None:
        return Paragraph(f"Nothing from {low} to {high} fits.", f"This is the run with {low}.")
    beyond = "That is the top of the range." if number == high else f"{number + 1} does not."
    return Paragraph(f"The largest that fits is {number}.", beyond)


def fewest(number: int | None, low: int, ran: Sequence[int], failed: Sequence[int]) -> Paragraph:
    """`ran` has the numbers of ranks that gave a verdict, and `failed` those that gave none."""
    below = [each for each in ran if number is None or each < number]
    gaps = [each for each in failed if number is None or max(below, default=0) < each < number]
    rejected = f" With {listed(sorted(gaps), 'or')} there was no answer." if gaps else ""
    if number is None:
        shown = f"This is the run with {max(ran)}.{rejected}"
        return Paragraph(f"It does not fit on {listed(sorted(ran), 'or')} GPUs.", shown)
    if below:
        less = f"It does not fit on {max(below)}."
    else:
        less = "That is the bottom of the range." if number == low else ""
    is_proven = len(gaps) == number - 1 - max(below, default=low - 1)
    lead = f"The fewest GPUs {'that fit' if is_proven else 'found to fit'}: {number}."
    return Paragraph(lead, f"{less}{rejected}".strip())


def card_table(
    rows: Sequence[tuple[str, Simulation | None, int | None]], searched: str | None
) -> Table:
    """Each row has a card's name, its verdict if there is one, and the number that a search found.
    `searched` is the title of that number."""
    header = ["GPU", "Verdict", *[searched] * bool(searched), "Needs", "Has", "Left"]
    table = []
    for name, found, number in rows:
        cells = [name, _in_brief(found), *[str(number or "")] * bool(searched)]
        if found:
            cells += ["at least " * found.is_lower_bound + size(found.needed), size(found.memory)]
            cells.append("-" * (found.room < 0) + size(abs(found.room)))
        table.append(cells + [""] * (len(header) - len(cells)))
    return Table([each or "" for each in header], table, "ll" + "r" * (len(header) - 2))


def _in_brief(found: Simulation | None) -> str:
    if found is None:
        return "no answer"
    if not found.fits:
        return "does not fit"
    return (
        "fits"
        + " as far as it ran" * bool(found.omitted_parts)
        + ", barely" * found.has_narrow_margin
    )
