"""The public tables: allocations, parameters and usage."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memprof.analyses.devices import choose, rows_on
from memprof.analyses.groups import COLUMNS, NUMBERS, Grouping, is_missing, values_of
from memprof.analyses.keys import KeyArray, keys_of
from memprof.analyses.timeline import totals
from memprof.errors import InputError
from memprof.inference import AllocationTable, Rows, alive_at
from memprof.trace import NEVER, Category, Evidence, Strings, pick
from memprof.trace.columns import scatter_add, scatter_max
from memprof.trace.shapes import parse_shape

# The "str" of pandas 3. In pandas 2 that name would turn a missing value into "None".
TEXT = pd.StringDtype("pyarrow", na_value=np.nan)


def allocations(rows: Rows, strings: Strings) -> pd.DataFrame:
    pool = pa.array(strings.texts, pa.large_string())
    columns: dict[str, Any] = {}
    for column in COLUMNS:
        values = values_of(rows, column)
        if column in ("bytes", "allocation_id"):
            columns[column] = values.copy()
        elif column == "key":
            columns[column] = KeyArray(keys_of(rows, strings))
        elif column in NUMBERS:
            columns[column] = pd.arrays.IntegerArray(values.copy(), is_missing(column, values))
        elif column == "saved_for_backward":
            columns[column] = values > 0
        elif column == "shape":
            key, codes = pd.factorize(values)
            shapes = (text and parse_shape(text) for text in strings.decode(codes))
            columns[column] = np.fromiter(shapes, object, len(codes))[key]
        else:
            columns[column] = pd.array(pool.take(pa.array(values, mask=values < 0)), TEXT)
    return pd.DataFrame(columns, pd.Index(rows.id, name="id"), copy=False)


def parameters(table: AllocationTable) -> pd.DataFrame:
    """Returns a row for each parameter. Each step allocates a new gradient, and the row has the
    latest."""
    rows, strings, pairs = table.rows, table.strings, table.pairs
    row_of = scatter_max(
        rows.id, np.arange(len(rows)), int(np.append(rows.id, pairs.other).max(initial=0)) + 1
    )
    pairs = pairs.take(row_of[pairs.other] >= 0)
    other = rows.take(row_of[pairs.other])
    order = np.argsort(other.start, kind="stable")
    pairs, other = pairs.take(order), other.take(order)
    weights = rows.take(rows.category == strings.find(Category.PARAMETER))
    count = int(np.append(weights.id, pairs.parameter).max(initial=0)) + 1

    gradients = np.flatnonzero(other.category == strings.find(Category.GRADIENT))
    latest = scatter_max(pairs.parameter[gradients], gradients, count)[weights.id]
    gradient_keys = iter(keys_of(other.take(latest[latest >= 0]), strings))
    is_state = (other.category == strings.find(Category.OPTIMIZER_STATE)) & (other.end == NEVER)
    state = scatter_add(pairs.parameter[is_state], pairs.bytes[is_state], count)[weights.id]
    unpaired = np.full(len(weights), not table.trace.has(Evidence.TENSORS))
    columns = {
        "name": pd.array(strings.decode(weights.name), TEXT),
        "key": np.fromiter(keys_of(weights, strings), object),
        "gradient_key": np.fromiter(
            (next(gradient_keys) if at >= 0 else None for at in latest), object
        ),
        "bytes": weights.bytes,
        "gradient_bytes": pd.arrays.IntegerArray(pick(pairs.bytes, latest, 0), unpaired),
        "optimizer_state_bytes": pd.arrays.IntegerArray(state, unpaired),
    }
    return pd.DataFrame(columns, pd.Index(weights.id, name="id"))


def usage(table: AllocationTable, device: object, grouping: Grouping) -> pd.DataFrame:
    rows = rows_on(table, choose(table, device))
    group, labels = grouping.split(rows, table.strings)
    time, level = totals(rows, table.start)
    peak = int(time[level.argmax()])
    at_peak: Any = scatter_add(group, rows.bytes * alive_at(rows, peak), len(labels))
    if not table.trace.has(Evidence.TIMES):
        at_peak = pd.array([None] * len(labels), "Int64")
    columns = {
        "allocated_bytes": scatter_add(group, rows.bytes, len(labels)),
        "retained_bytes": scatter_add(group, rows.bytes * (rows.end == NEVER), len(labels)),
        "peak_bytes": at_peak,
        "count": scatter_add(group, 1, len(labels)),
    }
    dataframe = pd.DataFrame(columns, labels)
    return dataframe.sort_values(["peak_bytes", "allocated_bytes"], ascending=False, kind="stable")


def chosen_ids(rows: Rows, mask: Any) -> list[int]:
    """Returns the ids that a boolean mask over `allocations` selects. A missing value counts as
    False."""
    is_series = isinstance(mask, pd.Series)
    try:
        values = mask if is_series else pd.Series(mask if np.ndim(mask) == 1 else None, rows.id)
        is_mask = pd.api.types.infer_dtype(values) == "boolean" and values.index.isin(rows.id).all()
    except (TypeError, ValueError):
        is_mask = False
    if not is_mask:
        raise InputError(
            "The mask must hold True or False for rows of profile.allocations, as "
            "profile.allocations['module'] == 'attn' does."
        )
    ids: list[int] = values.index[values.astype("boolean").fillna(False).to_numpy(bool)].tolist()
    return ids
