"""Grouping rows by the public columns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from memprof.analyses.keys import keys_of
from memprof.analyses.modules import folded
from memprof.errors import InputError
from memprof.inference import Rows
from memprof.trace import BEFORE, NEVER, NONE, Category, Ints, Strings
from memprof.trace.columns import group_ids
from memprof.trace.names import MISSING, ROOT_MODULE

# Each public column, in order, with the column of `Rows` behind it.
COLUMNS = {
    "device": "device",
    "bytes": "bytes",
    "start_ns": "start",
    "end_ns": "end",
    "tensor_id": "tensor",
    "allocation_id": "id",
    "category": "category",
    "reason": "reason",
    "op": "op",
    "module": "module",
    "scope": "scope",
    "source": "source",
    "phase": "phase",
    "step": "step",
    "shape": "shape",
    "dtype": "dtype",
    "saved_for_backward": "saved",
    "input_shapes": "input_shapes",
    "backend": "backend",
    "node": "node",
    "key": "id",
    "holder": "holder",
    "caller": "caller",
}
NUMBERS = {"bytes", "start_ns", "end_ns", "tensor_id", "allocation_id", "step", "node"}
# Other words for a column, such as those that summaries and explanations show.
_SHOWN_AS = {
    "line": "source",
    "top lines": "source",
    "source line": "source",
    "called from": "caller",
    "top modules": "module",
    "layer": "module",
    "operator": "op",
    "size": "bytes",
    "tensor": "shape",
    "largest tensors": "shape",
    "held by": "holder",
    "saved for": "saved_for_backward",
    "id": "allocation_id",
}


@dataclass(frozen=True)
class Grouping:
    """`depth` keeps that many parts of a module's path, and `fold` turns its numbers into `*`."""

    columns: tuple[str, ...]
    depth: int | None = None
    fold: bool = False

    @classmethod
    def of(
        cls, by: str | Sequence[str], depth: int | None = None, fold: bool = False
    ) -> "Grouping":
        columns = tuple(by) if isinstance(by, list | tuple) else (by,)
        for column in columns or (None,):
            if not isinstance(column, str) or column not in COLUMNS:
                raise InputError(
                    f"Cannot group by {column!r}. {suggest_column(column)}"
                    f"Use one of: {', '.join(COLUMNS)}."
                )
        if depth is not None and (not isinstance(depth, int | np.integer) or depth < 1):
            raise InputError(f"depth is the number of parts of a module's name, not {depth!r}.")
        return cls(tuple(map(str, columns)), depth, fold)

    def split(self, rows: Rows, strings: Strings) -> tuple[Ints, "pd.Index[Any]"]:
        """Returns each row's group, and the groups' labels. Categories come in stacking order."""
        keys, labels = zip(*(self._key(c, rows, strings) for c in self.columns), strict=True)
        if len(keys) == 1:
            return keys[0], pd.Index(labels[0], name=self.columns[0], tupleize_cols=False)
        group, first = group_ids(*keys)
        levels = [
            np.fromiter(names, object)[key[first]] for key, names in zip(keys, labels, strict=True)
        ]
        return group, pd.MultiIndex.from_arrays(levels, names=self.columns)

    def _key(self, column: str, rows: Rows, strings: Strings) -> tuple[Ints, list[Any]]:
        key, distinct = pd.factorize(values_of(rows, column), sort=True)
        if column == "saved_for_backward":
            return key, distinct.astype(bool).tolist()
        if column == "key":
            return key, keys_of(rows.take(np.argsort(rows.id)), strings)
        if column in NUMBERS:
            return key, [MISSING if is_missing(column, v) else v for v in distinct.tolist()]
        texts = [self._label(column, text) for text in strings.decode(distinct)]
        labels = sorted(set(texts), key=stacking_order if column == "category" else None)
        position = {text: index for index, text in enumerate(labels)}
        return np.array([position[text] for text in texts], np.int64)[key], labels

    def _label(self, column: str, text: str | None) -> str:
        if text is None:
            return MISSING
        return module_label(text, self.depth, self.fold) if column == "module" else text


BY_CATEGORY = Grouping(("category",))


def suggest_column(word: object, accepted: Collection[str] = COLUMNS) -> str:
    """Returns a sentence that names the column which `word` seems to mean, or an empty string."""
    meanings = {name: name for name in COLUMNS} | _SHOWN_AS
    near = get_close_matches(word.lower(), meanings, 1, 0.75) if isinstance(word, str) else []
    column = meanings[near[0]] if near else None
    return f"Did you mean {column!r}? " if column in accepted else ""


def module_label(name: str, depth: int | None, fold: bool) -> str:
    path = ".".join(name.split(".")[:depth]) or ROOT_MODULE
    return folded(path) if fold else path


def stacking_order(label: str) -> tuple[int, str]:
    """A sort key for categories, from the bottom of a chart up. The user's own labels go on top."""
    known = [str(category) for category in Category]
    return (known.index(label) if label in known else len(known), label)


def values_of(rows: Rows, column: str) -> Ints:
    if column == "start_ns":
        return np.where(rows.made > 0, rows.start, BEFORE)
    values: Ints = getattr(rows, COLUMNS[column])
    return values


def is_missing(column: str, values: Any) -> Any:
    return values == {"start_ns": BEFORE, "end_ns": NEVER}.get(column, NONE)
