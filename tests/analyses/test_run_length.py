"""A timeline of many groups, against the plain table of the same sums."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from memprof.analyses import keys, run_length
from tests.support import made


def layered(folder, layers):
    """Each layer keeps a result until the end."""
    events = []
    for at in range(layers):
        events += [made.op(f"nn.Module: Layer_{at}", 10 * at, 5, "python_function")]
        events += [made.memory(10 * at + 1, at + 1, 64 * at + 64)]
    events += [made.memory(10 * (2 * layers - at), -at - 1, 64 * at + 64) for at in range(layers)]
    return made.load(folder, made.chrome(events)).timeline(by="module")


def test_ten_times_the_layers_take_ten_times_the_memory(tmp_path):
    small, large = (layered(tmp_path, n).memory_usage().sum() for n in (600, 6000))
    assert large < 11 * small


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    found = layered(tmp_path_factory.mktemp("runs"), 600)
    layer = np.array([int(name.removeprefix("Layer_")) for name in found.columns])
    row = np.arange(len(found))[:, None]
    plain = pd.DataFrame(
        (layer + 1) * ((row > layer) & (row < 1200 - layer)), found.index, found.columns
    )
    return found.iloc[:, :4], plain.iloc[:, :4]


@pytest.mark.parametrize(
    "use",
    [
        "t",
        "t.sum(axis=1)",
        "t.max()",
        "t.iloc[700]",
        "t.to_numpy()",
        "t/1024",
        "t.diff()",
        "t.T",
        "t.iloc[:, 1].values.reshape(-1, 1).max()",
        "t.interpolate()",
        "t.describe().astype(float)",
        "t.idxmax()",
        "t[t>1]",
        "t.clip(upper=2)",
        "t.shift(1)",
        "t.cummax()",
        "t.iloc[::9]",
        "t.iloc[:,:1].sum(axis=1)",
        "t.stack()",
        "t.groupby(t.index//99999).mean()",
        "t.groupby(t.index//99999).idxmax()",
        "t.groupby(t.index//99999).cummax()",
        "t.Layer_1.groupby(t.index//99999).std()",
        "t.set_axis(pd.to_datetime(t.index)).resample('7us').max()",
        "t.quantile([0.1,0.5])",
        "t.where(t>1,0.5)",
        "t.iloc[2:1198]",
        "t.iloc[9:3]",
        "pd.concat([t,t])",
        "t.dtypes=='int64'",
        "t.reindex(t.index+1)",
        "t.assign(Layer_1=t.Layer_1*2)",
        "t.mask(t==0)",
        "pd.read_parquet(io.BytesIO(t.to_parquet()))",
    ],
)
def test_it_acts_as_the_plain_table(tables, use):
    found, plain = (np.asarray(eval(use, {"t": t, "pd": pd, "io": io})) for t in tables)
    np.testing.assert_array_equal(found, plain, strict=True)


def test_a_table_too_large_to_expand_is_still_aggregated(tables, monkeypatch):
    monkeypatch.setattr(run_length, "_MAX_EXPANDED_CELLS", 0)
    for how in ("max", "sum", "mean", "last"):
        found, plain = (t.groupby(t.index // 99999).agg(how) for t in tables)
        pd.testing.assert_frame_equal(pd.DataFrame(found), plain, check_dtype=False)


@pytest.mark.parametrize(
    ("own", "base"),
    [
        (run_length.RunLengthArray, ExtensionArray),
        (run_length.RunLengthDtype, ExtensionDtype),
        (keys.KeyArray, ExtensionArray),
        (keys.KeyDtype, ExtensionDtype),
    ],
)
def test_only_documented_hooks_of_pandas_are_overridden(own, base):
    hooks = [name for name in vars(own) if re.match("_[a-z]", name) and hasattr(base, name)]
    assert [name for name in hooks if not re.search(rf"\b{name}\b", base.__doc__)] == []
