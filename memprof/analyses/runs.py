"""A column of numbers that stores only where it changes.

A timeline has a row for each change in any group, so a plain table of many groups grows with the
square of the trace. To pandas it passes for a plain column.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take

from memprof.trace import Ints
from memprof.trace.columns import run_starts


class RunsDtype(ExtensionDtype):
    """Each column has its own, so that pandas joins them into a row as int64, and not as runs."""

    _metadata = ("column", "numpy_dtype")
    _is_numeric = True

    def __init__(self, column: int = 0, numpy_dtype: Any = np.int64) -> None:
        self.column, self.numpy_dtype = column, np.dtype(numpy_dtype)

    name = property(attrgetter("numpy_dtype.name"))
    type = property(attrgetter("numpy_dtype.type"))
    kind = property(attrgetter("numpy_dtype.kind"))

    def __eq__(self, other: object) -> bool:
        is_plain = not isinstance(other, ExtensionDtype) and self.numpy_dtype == other
        return bool(is_plain) or super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self.column)

    @classmethod
    def construct_array_type(cls) -> Any:
        return Runs

    def _get_common_dtype(self, dtypes: list[Any]) -> Any:
        plain = [getattr(each, "numpy_dtype", each) for each in dtypes]
        return np.result_type(*plain) if all(isinstance(each, np.dtype) for each in plain) else None


class Runs(np.lib.mixins.NDArrayOperatorsMixin, ExtensionArray):
    def __init__(self, firsts: Ints, values: Any, length: int, dtype: RunsDtype) -> None:
        """Each value holds from its row in `firsts`, which starts with 0."""
        self._firsts, self._values, self._length, self._dtype = firsts, values, length, dtype

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Any:
        values = np.asarray(scalars)
        if values.dtype.kind not in "if":
            return pd.array(values)
        firsts = np.flatnonzero(run_starts(values))
        own = RunsDtype(getattr(dtype, "column", 0), values.dtype)
        return cls(firsts, values[firsts], len(values), own)

    def _like(self, values: Any) -> Any:
        return self._from_sequence(values, dtype=self.dtype)

    @classmethod
    def _from_factorized(cls, values: Any, original: Runs) -> Any:
        return cls._from_sequence(values, dtype=original.dtype)

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Runs]) -> Any:
        return to_concat[0]._like(np.concatenate([np.asarray(each) for each in to_concat]))

    @property
    def dtype(self) -> RunsDtype:
        return self._dtype

    @property
    def nbytes(self) -> int:
        return int(self._firsts.nbytes + self._values.nbytes)

    def __len__(self) -> int:
        return self._length

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        whole = np.repeat(self._values, np.diff(self._firsts, append=self._length))
        return whole if dtype is None else whole.astype(dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, pd.Series | pd.DataFrame | pd.Index) for each in inputs):
            return NotImplemented
        plain = (np.asarray(each) if isinstance(each, Runs) else each for each in inputs)
        if options.get("out", (None,))[0] is not self:
            return getattr(ufunc, method)(*plain, **options)
        self[:] = getattr(ufunc, method)(*plain)
        return self

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow

        return pyarrow.array(np.asarray(self), type)

    def __getitem__(self, where: Any) -> Any:
        if isinstance(where, int | np.integer):
            row = range(self._length)[where]
            return self._values[np.searchsorted(self._firsts, row, "right") - 1]
        found = np.asarray(self)[where]
        return self._like(found) if found.ndim == 1 else found

    def __setitem__(self, where: Any, value: Any) -> None:
        whole = np.asarray(self).astype(np.result_type(self._values, np.asarray(value)))
        whole[where] = value
        vars(self).update(vars(self._like(whole)))

    def __getattr__(self, name: str) -> Any:
        """`.values` of a plain column is a NumPy array, and programs call its methods."""
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __iter__(self) -> Any:
        return iter(np.asarray(self).tolist())

    def isna(self) -> Any:
        return pd.isna(np.asarray(self))

    def copy(self) -> Runs:
        return Runs(self._firsts, self._values, self._length, self.dtype)  # neither is written to

    def take(self, indexer: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Any:
        found = take(np.asarray(self), indexer, allow_fill=allow_fill, fill_value=fill_value)
        return self._like(found)

    def map(self, mapper: Any, na_action: Any = None) -> Any:
        return self._plain("map", mapper, na_action).to_numpy()

    def interpolate(self, **_: Any) -> Runs:
        return self._like(self._plain("interpolate")) if self.isna().any() else self.copy()

    def unique(self) -> Any:
        return pd.unique(self._values)

    def _plain(self, name: str, *arguments: Any, **options: Any) -> Any:
        method: Callable[..., Any] = getattr(pd.Series(np.asarray(self)), name)
        return method(*arguments, **options)

    def _reduce(self, name: str, *, keepdims: bool = False, **options: Any) -> Any:
        found = self._plain(name, **options)
        return np.array([found]) if keepdims else found

    def _accumulate(self, name: str, **options: Any) -> Any:
        return self._plain(name, **options).to_numpy()

    def _where(self, mask: Any, value: Any) -> Any:
        return self._like(np.where(mask, np.asarray(self), value))

    def _quantile(self, qs: Any, interpolation: str) -> Any:
        return self._plain("quantile", qs, interpolation=interpolation).to_numpy()

    def _groupby_op(self, **options: Any) -> Any:
        masked: Any = pd.array(np.asarray(self))
        return self._like(masked._groupby_op(**options))

    def shift(self, periods: int = 1, fill_value: Any = None) -> Any:
        fill = {} if fill_value is None else {"fill_value": fill_value}
        return self._like(self._plain("shift", periods, **fill))

    def round(self, decimals: int = 0, *_: Any, **__: Any) -> Any:
        return self._like(np.asarray(self).round(decimals))
