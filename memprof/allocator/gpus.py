"""The GPUs that can be simulated by name."""

import re
from contextlib import suppress
from typing import NamedTuple

from memprof.allocator.caching import MIB
from memprof.errors import InputError
from memprof.units import format_size, parse_size

SIZE_UNCERTAINTY = 200 * MIB  # by which a card's usable memory varies with its driver
_NCCL = 656 * MIB  # the most reported for one communicator


class Gpu(NamedTuple):
    name: str
    memory: int  # as CUDA reports it, which is less than the name or nvidia-smi says
    capability: tuple[int, int]
    multiprocessors: int

    @property
    def threads(self) -> int:
        """The number of threads that the GPU runs at once, which decides how a reduction is
        split."""
        each = {(7, 5): 1024, (8, 6): 1536, (8, 9): 1536, (12, 0): 1536}
        return self.multiprocessors * each.get(self.capability, 2048)

    def context(self, ranks: int) -> int:
        """Returns the bytes used outside PyTorch's allocator, by the CUDA context and NCCL.

        The context grows with the number of threads, since each has a stack. This estimate is a
        little above the reported figures for each card.
        """
        return (192 + self.threads * 2560 // MIB) * MIB + _NCCL * (ranks > 1)


# docs/simulate-gpu.md gives the sources.
_A100 = Gpu("A100-80GB", 84_987_740_160, (8, 0), 108)
CARDS = (
    Gpu("T4", 15_655_829_504, (7, 5), 40),
    Gpu("L4", 23_583_784_960, (8, 9), 58),
    Gpu("L40S", 47_576_711_168, (8, 9), 142),
    Gpu("A10", 23_696_375_808, (8, 6), 72),
    Gpu("V100", 16_928_342_016, (7, 0), 80),
    Gpu("V100-32GB", 34_089_730_048, (7, 0), 80),
    Gpu("A100-40GB", 42_298_834_944, (8, 0), 108),
    _A100,
    Gpu("H100", 85_018_279_936, (9, 0), 132),
    Gpu("H200", 150_109_880_320, (9, 0), 132),
    Gpu("B200", 191_502_876_672, (10, 0), 148),
    Gpu("RTX A6000", 48_676 * MIB, (8, 6), 84),
    Gpu("RTX 3090", 25_414_860_800, (8, 6), 82),
    Gpu("RTX 4080", 15_945 * MIB, (8, 9), 76),
    Gpu("RTX 4090", 25_250_627_584, (8, 9), 128),
    Gpu("RTX 5090", 33_677_180_928, (12, 0), 170),
)


def find_gpu(text: str) -> Gpu:
    """Returns the card with this name or, if `text` is a size, an A100 with that much memory."""
    for card in CARDS:
        # A name may end in the advertised size, which is up to a tenth more than CUDA reports.
        found = re.fullmatch(rf"{_key(card.name)}([1-9]\d+)?", _key(text))
        if found and (not found[1] or 1 <= (int(found[1]) << 30) / card.memory <= 1.1):
            return card
    with suppress(InputError):
        if (memory := parse_size(text)) >= MIB:
            return _A100._replace(name=f"a GPU of {format_size(memory)}", memory=memory)
    if alike := [card.name for card in CARDS if card.name.upper().startswith(f"{text.upper()}-")]:
        raise InputError(f"{text}: say which, {' or '.join(alike)}.")
    names = ", ".join(card.name for card in CARDS)
    raise InputError(
        f"{text!r} is not a known GPU. Give a size with its unit, such as 24GiB, or one of {names}."
    )


def nearest_card(memory: int) -> Gpu:
    """Returns the card that is closest in size, since a recording gives only the device's size."""
    return min(CARDS, key=lambda card: abs(card.memory - memory))


def usual_context(memory: int, is_distributed: bool) -> int:
    return nearest_card(memory).context(ranks=1 + is_distributed)


def _key(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|rtx|[\W_]|gi?b?$", "", name.lower())
