"""Parsing and printing sizes and durations."""

import re
from bisect import bisect_right
from fractions import Fraction
from numbers import Integral, Real
from typing import NamedTuple

from memprof.errors import InputError

_BINARY = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
SIZE_UNITS = {name: 1024**power for power, name in enumerate(_BINARY[:5])} | {
    name: 1000**power for power, name in enumerate(("kB", "MB", "GB", "TB"), 1)
}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_SIZE = re.compile(rf"\s*({_NUMBER})\s*(?:([kmgtpe])(i?))?b?\s*", re.IGNORECASE)
_TIME_UNITS = {"s": 10**9, "ms": 10**6, "ns": 1, "min": 60 * 10**9} | dict.fromkeys(
    ("us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"), 10**3
)
_DURATION = re.compile(rf"\s*({_NUMBER})\s*({'|'.join(_TIME_UNITS)})\s*", re.IGNORECASE)


class SizeFormat(NamedTuple):
    """How sizes from `start` bytes upwards are printed. A tie is rounded to the even digit."""

    start: int
    unit: str
    scale: int  # the bytes in the unit
    decimals: int


# The report's script prints its sums by this table too.
SIZE_FORMATS = (
    SizeFormat(0, "B", 1, 0),
    *(
        SizeFormat(start * 1024**power, unit, 1024**power, decimals)
        for power, unit in enumerate(_BINARY[1:], 1)
        for start, decimals in ((1, 2), (10, 1))
    ),
)
_SIZE_STARTS = [each.start for each in SIZE_FORMATS]


def parse_size(size: int | float | str) -> int:
    """Returns the bytes in `size`: a whole number, or text such as "24GiB" and "24Gi" (binary),
    "1.5 GB" and "24G" (decimal), or "2e9"."""
    size = int(size) if isinstance(size, float) and size.is_integer() else size
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0:
        return int(size)
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    # "24.0" is more likely to lack its unit than to mean bytes.
    if match is None or (not match[2] and "." in match[1] and "e" not in match[1].lower()):
        raise InputError(
            f"{size!r} is not a size. Give whole bytes, or a number and a unit such as '24GiB'."
        )
    number, prefix, binary = match.groups()
    power = "kmgtpe".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def parse_duration(text: str) -> int | None:
    """Returns the nanoseconds in a text such as "1.5s" or "250 ms", or None if it is invalid."""
    match = _DURATION.fullmatch(text)
    return int(Fraction(match[1]) * _TIME_UNITS[match[2].lower()]) if match else None


def is_positive(value: object) -> bool:
    """Returns whether `value` is a finite number above zero."""
    return isinstance(value, Real) and 0 < float(value) < float("inf")


def is_significant(size: int, peak: int) -> bool:
    """Returns whether `size` is at least 1% of the peak. Less gets no finding, advice or
    warning."""
    return size > 0 and 100 * size >= peak


def _size_format(size: int) -> SizeFormat:
    return SIZE_FORMATS[bisect_right(_SIZE_STARTS, abs(int(size))) - 1]


def fitting_unit(size: int) -> tuple[str, int]:
    """Returns the name and the bytes of the largest binary unit that is not above `size`."""
    _, unit, scale, _ = _size_format(size)
    return unit, scale


def format_size(size: int, *, signed: bool = False) -> str:
    _, unit, scale, decimals = _size_format(size)
    return f"{size / scale:{'+' if signed and size else ''}.{decimals}f} {unit}"


def fitting_time_unit(duration_ns: int) -> tuple[str, int]:
    for unit, scale in (("s", 10**9), ("ms", 10**6), ("µs", 10**3)):
        if abs(duration_ns) >= scale:
            return unit, scale
    return "ns", 1


def format_duration(duration_ns: int) -> str:
    unit, scale = fitting_time_unit(duration_ns)
    return f"{duration_ns / scale:.{1 if scale > 1 else 0}f} {unit}"
