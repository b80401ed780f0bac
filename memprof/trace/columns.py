"""Tables of int64 columns, and the pool that holds their text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from struct import Struct
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
_Value = TypeVar("_Value", np.int64, np.bool_)

NONE = -1  # a missing row number, text code or count
BEFORE = -(1 << 62)  # the start time of an allocation that predates the recording
NEVER = 1 << 62  # the end time of an allocation that is never freed in the recording


def pick(values: NDArray[_Value], rows: Ints, missing: int = NONE) -> NDArray[_Value]:
    """Returns `values[rows]`, with `missing` where the row is NONE."""
    if len(rows) < len(values):
        return np.where(rows < 0, values.dtype.type(missing), values[rows])
    return np.append(values, values.dtype.type(missing))[rows]


def mask_of(rows: Ints, size: int) -> Mask:
    """Returns a mask of length `size` that is true at `rows`, ignoring NONE."""
    mask = np.zeros(size + 1, bool)
    mask[rows] = True
    return mask[:size]


def scatter_max(groups: Ints, values: ArrayLike, size: int, empty: int = NONE) -> Ints:
    """Returns the maximum of `values` in each of `size` groups, and at least `empty`."""
    found = np.full(size + 1, empty, np.int64)
    np.maximum.at(found, groups, values)
    return found[:size]


def scatter_min(groups: Ints, values: ArrayLike, size: int, empty: int = NONE) -> Ints:
    found = np.full(size + 1, NEVER, np.int64)
    np.minimum.at(found, groups, values)
    return np.where(found == NEVER, empty, found)[:size]


def scatter_add(groups: Ints, values: ArrayLike, size: int) -> Ints:
    """Returns the sum of `values` in each group. `np.bincount` would round them to floats."""
    sums = np.zeros(size + 1, np.int64)
    np.add.at(sums, groups, np.asarray(values, np.int64))  # far slower if it has to cast them
    return sums[:size]


def lower_medians(groups: Ints, values: Ints, size: int, empty: int = NONE) -> Ints:
    present, count = np.unique(groups, return_counts=True)
    middle = np.cumsum(count) - count + (count - 1) // 2
    return scatter_max(present, values[np.lexsort((values, groups))][middle], size, empty)


def run_starts(*keys: NDArray[Any]) -> Mask:
    """Returns a mask of the first row, and of each row where any key differs from the previous
    row."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def distinct(values: Ints) -> Ints:
    """Returns the distinct values in order. `np.unique` hashes them first, which is far slower."""
    ordered = np.sort(values)
    return ordered[run_starts(ordered)]


def strictly_increasing(time: Ints) -> Ints:
    """Returns the times, each raised just enough to be later than the previous time."""
    offset = np.arange(len(time))
    return np.maximum.accumulate(time - offset) + offset


def group_ids(*keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """Numbers the distinct rows of `keys` in sorted order. Returns each row's group id, and each
    group's first row."""
    order = np.lexsort(keys[::-1])
    starts = run_starts(*(key[order] for key in keys))
    ids = np.empty(len(order), np.int64)
    ids[order] = np.cumsum(starts) - 1
    return ids, order[starts]


def rank_in_group(groups: Ints) -> Ints:
    """Returns, for each row, the number of earlier rows in the same group."""
    order = np.argsort(groups, kind="stable")
    position = np.arange(len(order))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = position - np.maximum.accumulate(position * run_starts(groups[order]))
    return ranks


def within_quota(groups: Ints, rows: Ints, quota: Ints) -> Mask:
    """Returns a mask of the first `quota[group]` of `rows` in each group."""
    return mask_of(rows[rank_in_group(groups[rows]) < quota[groups[rows]]], len(groups))


def expand(first: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Returns every pair (i, j) with `first[i] <= j < stop[i]`, as two columns."""
    counts = np.maximum(stop - first, 0)
    owners = np.repeat(np.arange(len(first)), counts)
    return owners, np.arange(len(owners)) + (first - (np.cumsum(counts) - counts))[owners]


def join(left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """Returns every pair (i, j) with `left[i] == right[j]`, as two columns."""
    order = np.argsort(right, kind="stable")
    ordered = right[order]
    owners, at = expand(np.searchsorted(ordered, left), np.searchsorted(ordered, left, "right"))
    return owners, order[at]


class Strings:
    """A pool with an integer code for each distinct string. Codes never change, so tables may share
    a pool."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.texts = list(texts)
        self._codes = {text: code for code, text in enumerate(self.texts)}

    def code(self, text: str | None) -> int:
        if text is None:
            return NONE
        found = self._codes.get(text)
        if found is None:
            # Lone surrogates, from undecodable file names, would fail in Arrow and in terminals.
            clean = str(text) if text.isascii() else text.encode(errors="replace").decode()
            found = self._codes[text] = self._codes.setdefault(clean, len(self.texts))
            if found == len(self.texts):
                self.texts.append(clean)
        return found

    def codes(self, texts: Iterable[str | None]) -> Ints:
        listed = list(texts)
        codes = {text: self.code(text) for text in dict.fromkeys(listed)}
        return np.fromiter(map(codes.__getitem__, listed), np.int64, len(listed))

    def find(self, text: str) -> int:
        """Returns the code of `text`, or if it is absent a value that matches nothing, not even
        NONE."""
        return self._codes.get(text, NONE - 1)

    def text(self, code: int) -> str | None:
        return self.texts[code] if code >= 0 else None

    def decode(self, codes: Ints) -> list[Any]:
        if len(codes) > len(self.texts):
            return np.array([*self.texts, None], object)[np.maximum(codes, NONE)].tolist()  # type: ignore[no-any-return]
        return [self.texts[code] if code >= 0 else None for code in codes.tolist()]

    def map(self, codes: Ints, function: Callable[[str], int], missing: int = NONE) -> Ints:
        """Returns `function` of each code's text, calling it once for each distinct text."""
        results = np.full(len(self.texts) + 1, missing, np.int64)
        present = np.flatnonzero(mask_of(codes, len(self.texts)))
        results[present] = [function(self.texts[code]) for code in present.tolist()]
        return results[codes]

    def where(self, codes: Ints, test: Callable[[str], object]) -> Mask:
        return self.map(codes, lambda text: bool(test(text)), 0).astype(bool)


@dataclass(frozen=True, eq=False)
class Table:
    """Equally long, read-only int64 columns. Each subclass names them."""

    def __post_init__(self) -> None:
        for column in self.columns().values():
            column.setflags(write=False)

    @classmethod
    def names(cls) -> list[str]:
        return list(cls.__dataclass_fields__)

    @classmethod
    def of(cls, **given: ArrayLike) -> Self:
        """Builds a table from some columns. Scalars are broadcast, and omitted columns hold
        NONE."""
        arrays = {name: np.asarray(values, np.int64) for name, values in given.items()}
        size = next((len(array) for array in arrays.values() if array.ndim), 0)
        columns = dict.fromkeys(cls.names(), np.asarray(NONE, np.int64)) | arrays
        for name, array in columns.items():
            columns[name] = array.view() if array.shape == (size,) else np.broadcast_to(array, size)
        return cls(**columns)

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> Self:
        return cls(*np.array(rows, np.int64).reshape(-1, len(cls.names())).T.copy())

    @classmethod
    def packer(cls) -> Callable[..., bytes]:
        """Returns a function that packs a row for `from_packed`: faster and smaller than a
        tuple."""
        return Struct(f"{len(cls.names())}q").pack

    @classmethod
    def from_packed(cls, rows: bytearray) -> Self:
        return cls(*np.frombuffer(rows, np.int64).reshape(-1, len(cls.names())).T.copy())

    def columns(self) -> dict[str, Ints]:
        return {name: getattr(self, name) for name in self.names()}

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: Ints | Mask) -> Self:
        if rows.dtype == np.bool_ and len(rows) == len(self):
            if rows.all():
                return self
            rows = np.flatnonzero(rows)  # once, and not for each column
        return type(self)(**{name: column[rows] for name, column in self.columns().items()})

    def replace(self, **changes: ArrayLike) -> Self:
        return self.of(**{**self.columns(), **changes})

    def concat(self, *others: Self) -> Self:
        parts = [table.columns() for table in (self, *others) if len(table)] or [self.columns()]
        if len(parts) == 1:
            return self.of(**parts[0])
        return self.of(**{name: np.concatenate([p[name] for p in parts]) for name in self.names()})
