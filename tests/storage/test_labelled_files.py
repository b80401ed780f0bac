"""Files that releases wrote keep each label on the memory that the release showed it on."""

import gzip
import json
import re
from collections import Counter

import pytest

import memprof
from tests.storage.make_labelled_files import CASES, EXPECTED, FOLDER, labelled_rows
from tests.storage.support import assert_total_holds, saved_again

RELEASES_SAID = json.loads(gzip.decompress(EXPECTED.read_bytes()))
# Release 1 recomputed a block's own weights. They are weights now, and a note counts them.
NO_LONGER_PREDICTED = {"v1-moved-weights": 4}


def identities(rows, first_estimated, first_predicted):
    """Counts rows by what must not change. A release may improve a prediction's sizes and times,
    and the lifetime that it infers for a recorded allocation."""

    def identity(id, label, device, size, shape, module, start, end, op, phase, step):
        if id < first_estimated:
            return "recorded", label, id
        if id < first_predicted:
            return "estimated", label, device, size, str(shape), module, start, end
        return "predicted", label, device, module, op, phase, step

    return Counter(identity(*row) for row in rows)


def assert_as_released(profile, name):
    said = RELEASES_SAID[name]
    expected = identities(**said)
    found = identities(labelled_rows(profile), said["first_estimated"], len(profile._whole.rows))
    notes = (re.match(r"(\d+) tensor.*no longer predicted", note) for note in profile.notes)
    absent = sum(int(match[1]) for match in notes if match)
    assert not found - expected
    assert (expected - found).total() == absent == NO_LONGER_PREDICTED.get(name, 0)


def test_every_file_is_there():
    names = {f"v{version}-{name}" for name, case in CASES.items() for version in case[1]}
    assert names == set(RELEASES_SAID) == {path.stem for path in FOLDER.glob("*.memprof")}


@pytest.mark.parametrize("name", RELEASES_SAID)
def test_labels_stay_on_the_same_memory(name, tmp_path):
    profile = memprof.load(FOLDER / f"{name}.memprof")
    for each in (profile, saved_again(profile, tmp_path)):
        assert_as_released(each, name)
        assert_total_holds(each)


def test_labels_in_the_corpus_keep_their_rows_and_bytes(corpus, tmp_path):
    expected = json.loads((corpus / "saved" / "labelled.json").read_text())
    assert len(expected) >= 14
    for name, labels in expected.items():
        profile = memprof.load(corpus / "saved" / f"{name}.memprof")
        for each in (profile, saved_again(profile, tmp_path)):
            sizes = each.allocations.groupby("category")["bytes"].agg(["count", "sum"])
            assert {label: sizes.loc[label].tolist() for label in labels} == labels, name
        assert_total_holds(profile)


def test_files_in_the_corpus_keep_their_peaks(corpus, tmp_path):
    for name, said in json.loads((corpus / "saved" / "expected.json").read_text()).items():
        profile = memprof.load(corpus / "saved" / f"{name}.memprof")
        for peak in (profile.peak(), saved_again(profile, tmp_path).peak()):
            assert peak.bytes == said["peak"], name
            assert {label: peak.by("category")[label] for label in said["own"]} == said["own"]
