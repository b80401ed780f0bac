"""Shapes and dtypes, as traces write them."""

import json
import re
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from memprof.trace.columns import Ints, Mask, Strings, pick

MAX_ITEM_SIZE = 16  # bytes, of a complex128
BLOCK_UNIT = 512  # the CUDA allocator rounds every request up to this
BLOCK_SLACK = (1 << 20) + BLOCK_UNIT  # and it does not split off less than a MiB

# Chrome traces spell element types as the C++ compiler does.
_PYTHON_NAMES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
    "unsigned char": "uint8",
    "signed char": "int8",
    "short int": "int16",
    "short": "int16",
    "int": "int32",
    "long int": "int64",
    "long long": "int64",
    "long": "int64",
    "__int64": "int64",
}
_BITS = re.compile(r"(?:u?int|b?float|complex)(\d{1,3})")


def dtype_name(spelling: str) -> str:
    plain = spelling.removeprefix("struct ")
    return _PYTHON_NAMES.get(plain) or plain.removeprefix("c10::").lower()


@lru_cache(maxsize=256)
def item_size(dtype: str) -> int:
    """Returns the bytes per element, or 0 if `dtype` is not a tensor's dtype."""
    bits = _BITS.match(dtype_name(dtype))
    return max(int(bits[1]) // 8, 1) if bits else int(dtype == "bool")


def is_floating(dtype: str) -> bool:
    return dtype_name(dtype).startswith(("float", "bfloat", "complex"))


def parse_list(text: str | None) -> list[Any]:
    """Parses a JSON list. Returns an empty list if `text` is anything else."""
    try:
        value = json.loads(text or "[]")
    except (ValueError, RecursionError):
        return []
    return value if isinstance(value, list) else []


@lru_cache(maxsize=4096)
def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(size for size in parse_list(text) if isinstance(size, int))


def could_be_rounded_from(blocks: Ints, sizes: Ints) -> Mask:
    """Returns whether each block size could be one of `sizes` after the allocator's rounding."""
    sizes = np.sort(sizes)
    request = pick(sizes, np.searchsorted(sizes, blocks, "right") - 1, 0)
    slack = np.where(request + BLOCK_UNIT > BLOCK_SLACK, BLOCK_SLACK, BLOCK_UNIT)
    found: Mask = (request > 0) & (blocks - request <= slack)
    return found


def element_counts(strings: Strings, shape: Ints) -> Ints:
    """Returns the number of elements of each shape, or 0 where the shape is unknown."""
    return strings.map(shape, lambda text: prod(parse_shape(text)), 0)


def view_bytes(strings: Strings, shape: Ints, dtype: Ints) -> Ints:
    """Returns the bytes of tensors with these shapes and dtypes, or 0 where either is unknown."""
    return element_counts(strings, shape) * strings.map(dtype, item_size, 0)
