"""A pandas column of `TensorKey`s.

Arrow takes a tuple for a list, and refuses one of numbers and text. As a column of plain objects,
the keys would therefore stop `to_parquet` and `to_feather` for the whole table.
"""

import builtins
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer
from pandas.api.types import is_list_like

from memprof.inference import Rows
from memprof.trace import Strings, TensorKey
from memprof.trace.gc_pause import gc_paused
from memprof.trace.names import tensor_keys

_STRUCT = pa.struct(zip(TensorKey._fields, [*[pa.int64()] * 3, pa.string()], strict=True))


def keys_of(rows: Rows, strings: Strings) -> list[TensorKey]:
    with gc_paused():
        return tensor_keys(rows.tensor, rows.address, rows.id, strings.decode(rows.device))


class KeyDtype(ExtensionDtype):
    name = "object"  # Parquet stores dtype names, and the file must open without memprof
    type = TensorKey
    na_value = None

    @classmethod
    def construct_array_type(cls) -> "builtins.type[KeyArray]":
        return KeyArray


class KeyArray(ExtensionArray):
    """A pandas extension array of `TensorKey`s, backed by a NumPy array of objects."""

    def __init__(self, keys: Iterable[TensorKey | None]) -> None:
        self._keys = keys if isinstance(keys, np.ndarray) else np.fromiter(keys, object)

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> Self:
        keys = [None if pd.isna(each) is True else each for each in scalars]
        if not all(key is None or isinstance(key, TensorKey) for key in keys):
            raise TypeError("The column `key` holds only TensorKeys.")
        return cls(keys)

    @classmethod
    def _from_factorized(cls, values: Any, original: Any) -> Self:
        return cls(values)

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self]) -> Self:
        return cls(np.concatenate([each._keys for each in to_concat]))

    @property
    def dtype(self) -> KeyDtype:
        return KeyDtype()

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, item: Any) -> Any:
        found = self._keys[check_array_indexer(self._keys, item)]
        return type(self)(found) if isinstance(found, np.ndarray) else found

    def __setitem__(self, item: Any, value: Any) -> None:
        self._keys[check_array_indexer(self._keys, item)] = self._operand(value)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, pd.Series | pd.DataFrame | pd.Index):
            return NotImplemented
        return (self._keys == self._operand(other)) & ~self.isna()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._keys.astype(dtype or object, copy=bool(copy))

    def __arrow_array__(self, type: Any = None) -> Any:
        return pa.array(self._keys, _STRUCT)

    def _values_for_argsort(self) -> NDArray[np.int64]:
        """Sorts by allocation id. Keys cannot be compared as tuples, since a field may be None."""
        return np.array([key.allocation_id if key else -1 for key in self._keys], np.int64)

    def isna(self) -> NDArray[np.bool_]:
        return np.asarray(np.equal(self._keys, np.array(None)))

    def take(self, indexer: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:
        rows = take(np.arange(len(self)), indexer, allow_fill=allow_fill, fill_value=-1)
        return type(self)(np.append(self._keys, np.array(None))[np.asarray(rows)])

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if isinstance(dtype, KeyDtype):
            return self.copy()
        converted = self._as_objects().astype(dtype)
        is_numpy = isinstance(converted.dtype, np.dtype)
        return converted.to_numpy(copy=True) if is_numpy else converted.array

    def value_counts(self, dropna: bool = True) -> "pd.Series[int]":
        return self._as_objects().value_counts(dropna=dropna)

    def _as_objects(self) -> "pd.Series[Any]":
        return pd.Series(self._keys, dtype=object, copy=True)

    def copy(self) -> Self:
        return type(self)(self._keys.copy())

    @staticmethod
    def _operand(value: Any) -> Any:
        """Converts a key or a list of keys to an object array. NumPy would treat a bare key, which
        is a tuple, as four values."""
        if isinstance(value, tuple) or not is_list_like(value):
            return np.fromiter([None if pd.isna(value) is True else value], object).reshape(())
        return np.fromiter(value, object)
