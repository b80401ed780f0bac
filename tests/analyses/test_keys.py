import io
import pickle

import pandas as pd
import pytest

import memprof


def test_keys_are_those_of_the_parameters_and_of_the_graph(sample):
    rows, weights = sample.allocations, sample.parameters
    assert all(isinstance(key, memprof.TensorKey) for key in rows["key"])
    assert [key.allocation_id for key in rows["key"]] == rows.index.tolist()
    assert rows.loc[weights.index, "key"].tolist() == weights["key"].tolist()
    for *_, tensors in sample.graph.edges(data="tensors"):
        assert all(rows.at[key.allocation_id, "key"] == key for key, _ in tensors)
    by_key = sample.peak().by("key")
    assert by_key.sum() == sample.peak().bytes
    assert by_key.index[0] == sample.peak().allocations["key"].iloc[0]


@pytest.mark.parametrize(
    "work",
    [
        lambda rows, key: rows[rows["key"] == key],
        lambda rows, key: rows[rows["key"] != key],
        lambda rows, key: rows[rows["key"].isin([key])],
        lambda rows, key: rows[rows["key"] == rows["key"].shift(0)],
        lambda rows, key: rows.groupby("key", sort=False)["bytes"].sum().reset_index(),
        lambda rows, key: rows.merge(pd.DataFrame({"key": [key]}), on="key"),
        lambda rows, key: rows.assign(key=rows["key"].map(lambda each: each.storage)),
        lambda rows, key: pd.concat([rows, rows]).drop_duplicates("key"),
        lambda rows, key: rows.reindex([3, 10**9]).dropna(subset="key"),
        lambda rows, key: rows.where(rows["bytes"] > 5000).dropna(how="all"),
        lambda rows, key: rows.groupby("category").first(),
        lambda rows, key: rows.astype(str),
        lambda rows, key: rows.nunique().to_frame(),
        lambda rows, key: rows.replace("activation", "mine").fillna({"step": -1}).ffill(),
        lambda rows, key: rows.T.T.melt("bytes", ["key", "op"]),
        lambda rows, key: pd.DataFrame(rows.to_dict("records")).explode("shape", ignore_index=True),
        lambda rows, key: rows[(rows == rows.copy())["key"] & ~rows.duplicated()],
        lambda rows, key: rows.describe(include="all").loc[["count"]],
        lambda rows, key: pickle.loads(pickle.dumps(rows)),
    ],
)
def test_the_column_acts_as_one_of_objects(sample, work):
    rows = sample.allocations.head(60)
    plain = rows.assign(key=pd.Series(list(rows["key"]), rows.index, object))
    found, expected = (work(each.copy(), rows.at[3, "key"]) for each in (rows, plain))
    assert len(found) and found.to_csv() == expected.to_csv()
    assert found.to_json() == expected.to_json() and found.to_html()


def test_keys_sort_by_allocation_though_some_have_no_tensor_id(sample):
    rows = sample.allocations
    assert rows["tensor_id"].isna().any()
    assert rows[::-1].sort_values("key").index.tolist() == rows.index.tolist()
    assert rows.groupby("key")["bytes"].sum().tolist() == rows["bytes"].tolist()


def test_the_table_still_goes_through_arrow(sample):
    stream = io.BytesIO()
    sample.allocations.to_parquet(stream)
    assert pd.read_parquet(stream).at[3, "key"] == sample.allocations.at[3, "key"]._asdict()
