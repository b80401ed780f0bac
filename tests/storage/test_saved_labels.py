"""A saved label describes its row, so it stays whatever a later release infers or predicts."""

import tracemalloc
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import memprof
from memprof.api import edits
from memprof.inference import building
from memprof.inference.preexisting.rows import untraced_rows
from memprof.inference.table import level_at
from memprof.trace import BEFORE, NEVER, Category
from tests.storage.make_labelled_files import BLOCKS, FOLDER, labelled_rows
from tests.storage.support import assert_total_holds, manifest_of, saved_again, with_manifest
from tests.support import MIB

ESTIMATED, PREDICTED = FOLDER / "v8-gpu-unreported-free.memprof", FOLDER / "v8-every-change.memprof"
ALTERATIONS = st.sets(
    st.sampled_from(["none", "fewer", "reordered", "extra", "resized"]), min_size=1
)
SEEDS = st.integers(0, 1 << 16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


def unedited(name):
    return memprof.MemoryProfile(memprof.load(FOLDER / f"{name}.memprof")._whole)


def described(profile):
    """Counts the labelled rows by everything but their ids."""
    return Counter(str(row[1:]) for row in labelled_rows(profile))


def altered(rows, alterations, random):
    if "none" in alterations:
        return rows.take(np.zeros(len(rows), bool))
    if "fewer" in alterations:
        rows = rows.take(random.random(len(rows)) < 0.5)
    if "extra" in alterations:
        rows = rows.concat(rows.take(random.random(len(rows)) < 0.5))
    if "resized" in alterations:
        rows = rows.replace(bytes=rows.bytes * random.integers(1, 3, len(rows)))
    return rows.take(random.permutation(len(rows))) if "reordered" in alterations else rows


@settings(max_examples=15, phases=[Phase.generate])
@given(
    st.sampled_from(["v8-tied", "v7-gpu-offloaded", "v8-gpu-unreported-free"]), ALTERATIONS, SEEDS
)
def test_labels_stay_on_estimated_rows_when_the_estimate_changes(folder, name, alterations, seed):
    random, estimate = np.random.default_rng(seed), building.with_preexisting

    def another_estimate(run, found, recorded):
        added = estimate(run, found, recorded)
        added = added.take(np.arange(len(recorded), len(added)))
        guesses = added.take(added.category != run.strings.find(Category.UNTRACED))
        rows, totals = recorded.concat(altered(guesses, alterations, random)), run.trace.totals
        if (device := run.strings.find("cuda:0")) < 0:
            return rows
        rest = totals.allocated - level_at(rows, totals.time)
        return rows.concat(untraced_rows(run, device, totals.time, rest))

    profile = unedited(name)
    is_added = profile.allocations.index >= len(profile._whole.trace.allocations)
    for label in ("a", "b"):
        profile = profile.relabel(
            is_added & (random.random(len(is_added)) < random.random()), label
        )
    profile.save(folder / "labelled.memprof")
    with patch.object(building, "with_preexisting", another_estimate):
        later = memprof.load(folder / "labelled.memprof")
        assert_total_holds(later)
    for each in (later, saved_again(later, folder)):  # the second has today's estimate again
        assert described(each) == described(profile)


@settings(max_examples=10, phases=[Phase.generate])
@given(ALTERATIONS, SEEDS)
def test_labels_stay_on_predicted_rows_when_the_prediction_changes(folder, alterations, seed):
    predict = edits.predict

    def another_prediction(whole, change, saved_sizes):
        """Added rows get new ids, and `address` keeps the old ones. The extra rows come last."""
        table, random = predict(whole, change), np.random.default_rng(seed)
        origins, rows = table.predicted_from, table.rows.replace(address=table.rows.id)
        if "none" in alterations:
            origins = origins.take(np.arange(0))
        if "fewer" in alterations:
            origins = origins.take((origins.copy_of + origins.owner + origins.step) % 3 != seed % 3)
        if "resized" in alterations:
            origins = origins.replace(bytes=origins.bytes * np.where(origins.bytes > 4, 3, 1))
        added = rows.take(np.searchsorted(rows.id, origins.id))
        if "extra" in alterations:
            origins, added = origins.concat(origins), added.concat(added.replace(address=-1))
        order = random.permutation if "reordered" in alterations else np.arange
        ids = len(whole.rows) + order(len(added))
        rows = rows.take(rows.id < len(whole.rows)).concat(added.replace(id=ids))
        return replace(table, rows=rows, predicted_from=origins.replace(id=ids))

    profile = memprof.load(PREDICTED)
    expected = {row[0]: row[1] for row in labelled_rows(profile)}
    with patch.object(edits, "predict", another_prediction):
        later = memprof.load(PREDICTED)
        later.save(folder / "later.memprof")
    old_ids = dict(
        zip(later._table.rows.id.tolist(), later._table.rows.address.tolist(), strict=True)
    )
    found = {old_ids[row[0]]: row[1] for row in labelled_rows(later)}
    assert found.items() <= expected.items()
    assert (found == expected) == (not any("no longer predicted" in note for note in later.notes))
    if not alterations & {"none", "fewer", "resized"}:
        assert found == expected
    if "resized" not in alterations:  # a release that predicts the rows again labels them again
        assert described(memprof.load(folder / "later.memprof")) == described(profile)


def with_saved_sizes(profile, resized, folder):
    """Opens the profile as if the release that saved it had predicted other sizes."""
    profile.save(path := folder / "original.memprof")
    manifest = manifest_of(path)
    for row in (row for _, each in manifest["edits"] for row in each.get("predicted", ())):
        row[-2] = resized(row[-2])
    return memprof.load(with_manifest(path, manifest, folder))


def test_a_labelled_prediction_opens_with_the_size_that_it_was_saved_with(tmp_path):
    profile = unedited("v8-every-change").what_if(accumulate=4)
    rows = profile.allocations.query("reason.str.startswith('predicted') and bytes > 4")
    chosen, others = rows.index[::4], rows.index[1::4]
    profile = profile.relabel(profile.allocations.index.isin(chosen), "mine")
    opened = with_saved_sizes(profile, lambda size: 3 * size, tmp_path)
    for each in (opened, saved_again(opened, tmp_path)):
        found = each.allocations.query("category == 'mine'")["bytes"]
        assert found.to_dict() == (3 * rows["bytes"][chosen]).to_dict()
        assert any("keep the size that they were saved with" in note for note in each.notes)
    assert not any("keep the size" in note for note in saved_again(profile, tmp_path).notes)

    more = opened.relabel(opened.allocations.index.isin(others), "later")
    assert described(saved_again(more, tmp_path)) == described(more)
    change = {"optimizer": "sgd_momentum"}
    assert described(opened.what_if(**change)) == described(profile.what_if(**change))

    with pytest.raises(memprof.MemprofError, match="larger than any device"):
        with_saved_sizes(profile, lambda size: 1 << 61, tmp_path)


FIRST_CHANGES = [{"checkpoint": "blocks.1"}, {"accumulate": 2}, {"optimizer": "adam"}, {"shard": 2}]
LATER_CHANGES = [*FIRST_CHANGES, {"checkpoint": BLOCKS}, {"batch_scale": 3}, {"accumulate": 3}]


@pytest.mark.parametrize("first", FIRST_CHANGES, ids=str)
def test_a_further_what_if_keeps_labels_on_the_same_tensors(first, tmp_path):
    def kinds(rows):
        columns = ["reason", "category", "module", "op", "phase", "step"]
        return pd.Series(map(str, rows[columns].to_numpy().tolist()), rows.index)

    whole = unedited("v8-every-change")
    profile = whole.what_if(**first)
    added = profile.allocations[profile.allocations["reason"].str.startswith("predicted")]
    labels = kinds(added)
    # One edit for each kind would replay the prediction as often.
    relabels = [
        ("relabel", {"ids": ids.tolist(), "label": kind})
        for kind, ids in labels.groupby(labels).groups.items()
    ]
    profile = memprof.MemoryProfile(whole._whole, [*profile._edits, *relabels])
    for change in LATER_CHANGES:
        later = profile.what_if(**change)
        found = later.allocations.query("reason == 'labelled by the user'")["category"]
        unlabelled = whole.what_if(**first).what_if(**change).allocations
        assert found.tolist() == kinds(unlabelled.loc[found.index]).tolist(), change
        # Sharding resizes scratch, and nothing else tells a weight's from its bias's.
        is_ambiguous = "optimizer" in first and "shard" in change
        assert len(found) == len(added) or is_ambiguous, change
        assert any("no longer predicted" in note for note in later.notes) == is_ambiguous
    assert described(saved_again(later, tmp_path)) == described(later)


def test_a_label_does_not_move_to_the_state_of_another_optimizer():
    adam = unedited("v8-every-change").what_if(optimizer="adam")
    counts = adam.relabel(
        lambda rows: rows.eval("category == 'optimizer_state' and bytes == 4"), "n"
    )
    later = counts.what_if(optimizer="sgd_momentum")
    assert not labelled_rows(later)
    assert "8 tensor(s) labelled `n`, 32 B, are no longer predicted." in later.notes
    assert described(later.what_if(optimizer="adam")) == described(counts)


def test_a_label_does_not_move_to_an_earlier_pass():
    profile = unedited("v8-every-change").what_if(accumulate=4)
    last = profile.allocations.query("reason.str.startswith('predicted')")["start_ns"].idxmax()
    profile = profile.relabel(profile.allocations.index == last, "last")
    assert labelled_rows(profile) and not labelled_rows(profile.what_if(accumulate=2))


def estimated(**changes):
    row = {"device": "cuda:0", "bytes": 512, "start": BEFORE, "end": NEVER, "category": "input"}
    row |= {"module": None, "shape": None, "dtype": None, "occurrence": 0}
    return list((row | changes).values())


def load_with(tmp_path, path, **label):
    manifest = manifest_of(path)
    manifest["edits"].append(["relabel", {"ids": [], "label": "odd"} | label])
    return memprof.load(with_manifest(path, manifest, tmp_path))


@pytest.mark.parametrize(
    "label",
    [
        {"ids": [10**6]},
        {"ids": [-1]},
        {"label": None},
        {"estimated": 7},
        {"estimated": [estimated()[:4]]},
        {"estimated": [estimated(bytes=-1)]},
        {"estimated": [estimated(bytes=1 << 70)]},
        {"estimated": [estimated(bytes=1 << 60, occurrence=n) for n in range(9)]},
        {"estimated": [estimated(start=5, end=4)]},
        {"estimated": [estimated(start=NEVER)]},
        {"estimated": [estimated(end=BEFORE)]},
        {"estimated": [estimated(device=f"cuda:{n}") for n in range(5000)]},
        {"estimated": [estimated(shape=[2, 3])]},
        {"predicted": [[0, -1, 8, 0]]},
        {"predicted": [[10**6, -1, False, None, None, None, 8, 0]]},
        {"predicted": [[0, -2, False, None, None, None, 8, 0]]},
        {"predicted": [[0, -1, False, None, None, None, -8, 0]]},
    ],
    ids=lambda label: str(label)[:70],
)
def test_an_impossible_label_is_damage(label, tmp_path):
    with pytest.raises(memprof.MemprofError, match=r"copy\.memprof: it is damaged \(.+\)\. Copy"):
        load_with(tmp_path, ESTIMATED, **label)


@pytest.mark.parametrize(
    "label",
    [
        {"estimated": [estimated(occurrence=NEVER)]},
        {"estimated": [estimated(bytes=1 << 60)]},
        {"estimated": [estimated(bytes=0, start=0, end=0)]},
        {"estimated": [estimated(category="", module="", shape="[[(", dtype="?")]},
        {"estimated": [estimated(device="cpu")]},
        {"estimated": [estimated()] * 5_000},
        {"estimated": [estimated(bytes=1, occurrence=n) for n in range(5_000)]},
        {"predicted": [[0, 0, True, "?", "?", NEVER, NEVER, NEVER - n] for n in range(5_000)]},
    ],
    ids=lambda label: str(label)[:90],
)
def test_an_absurd_label_opens_in_little_memory(label, tmp_path):
    tracemalloc.start()
    try:
        profile = load_with(tmp_path, ESTIMATED, **label)
        assert tracemalloc.get_traced_memory()[1] < 64 * MIB
    finally:
        tracemalloc.stop()
    assert repr(profile) and described(saved_again(profile, tmp_path)) == described(profile)


def test_too_many_labelled_rows_are_refused_before_they_are_built(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMPROF_READ_LIMIT", "16MiB")
    with pytest.raises(memprof.MemprofError, match="reading stopped at its manifest"):
        load_with(tmp_path, ESTIMATED, estimated=[estimated()] * 50_000)


def test_an_older_file_whose_prediction_cannot_be_replayed_is_damage(tmp_path):
    path = FOLDER / "v7-unused-branch.memprof"
    manifest = manifest_of(path)
    manifest["edits"][0][1]["checkpoint"] = ["no such module"]
    with pytest.raises(memprof.MemprofError, match=r"damaged \(its saved what_if does not fit"):
        memprof.load(with_manifest(path, manifest, tmp_path))
