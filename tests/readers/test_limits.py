"""No file takes more memory than its size justifies, and real ones stay within that."""

import pickle
import resource
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import memprof
from memprof.errors import FileError
from memprof.readers import limits
from memprof.readers.snapshot import unpickle
from memprof.readers.snapshot.opcodes import check_pickle
from memprof.storage import archive
from tests.readers.test_snapshot import training
from tests.support import FILES, MIB, ROOT, SAMPLE, made, oversized
from tests.support.scripts import python

OVER = "over the limit of"
CAUSES = {
    oversized.one_text_in_every_row: OVER,
    oversized.texts_with_a_shared_prefix: "an encoding that memprof does not write",
    oversized.rising_rows: OVER,
    oversized.equal_rows: OVER,
    oversized.a_footer_that_understates_the_rows: "different numbers of rows",
    oversized.a_page_that_is_larger_than_the_footer_says: OVER,
    oversized.lists_in_a_column: "does not hold integers",
    oversized.a_member_that_cannot_be_unpacked_in_parts: "deflate",
    oversized.many_members: OVER,
    oversized.many_objects_in_the_manifest: OVER,
    oversized.many_edits: OVER,
    oversized.a_high_memo_index: OVER,
    oversized.a_high_memo_index_after_real_data: OVER,
    oversized.a_memo_index_as_text: OVER,
    oversized.a_declared_length: OVER,
    oversized.many_empty_sets: OVER,
    oversized.one_entry_many_times: OVER,
    oversized.one_frame_many_times: OVER,
    oversized.one_long_name_in_many_frames: OVER,
    oversized.a_name_of_shared_lists: "a name is a list",
    oversized.an_address_of_shared_lists: "layout",
    oversized.many_timeline_rows: OVER,
    oversized.many_devices: OVER,
    oversized.many_events: OVER,
    oversized.many_shapes: OVER,
    oversized.one_long_scope_around_many_allocations: OVER,
    oversized.deeply_nested_modules: OVER,
}
PLAIN_DATA = st.recursive(
    st.none() | st.integers() | st.floats() | st.text("rp.\n\xff", max_size=300),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text("r."), inner),
)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_small_files_that_describe_gigabytes_are_refused_under_a_cap(tmp_path):
    files = {tmp_path / make.__name__: make for make in CAUSES}
    for path, make in files.items():
        assert path.write_bytes(make()) < MIB
    done = python(ROOT, "-m", "tests.support.oversized", *files, SAMPLE)
    *answers, peak = done.stdout.splitlines()
    assert int(peak) == memprof.load(SAMPLE).peak().bytes, done.stderr
    found = zip(answers, CAUSES.values(), strict=True)
    assert [answer for answer, cause in found if cause not in answer] == []


def test_the_error_states_the_limit_and_the_variable_moves_it(monkeypatch):
    monkeypatch.setenv("MEMPROF_READ_LIMIT", "1MiB")
    with pytest.raises(FileError, match=r"limit of 1\.00 MiB.*set MEMPROF_READ_LIMIT"):
        memprof.load(SAMPLE)
    monkeypatch.setenv("MEMPROF_READ_LIMIT", "much")
    with pytest.raises(memprof.MemprofError, match="MEMPROF_READ_LIMIT: 'much' is not a size"):
        memprof.load(SAMPLE)


def test_every_saved_file_is_far_within_the_limit(monkeypatch):
    monkeypatch.setenv("MEMPROF_READ_LIMIT", str(limits.ALWAYS_ALLOWED // 10))
    for path in [*FILES.glob("*.memprof"), *SAMPLE.parent.glob("*.memprof")]:
        assert len(archive.read(path.read_bytes())[0].allocations)


def test_a_recording_that_packs_too_well_is_padded_so_that_it_opens(tmp_path, monkeypatch):
    for module in limits, archive:
        monkeypatch.setattr(module, "ALWAYS_ALLOWED", MIB)
        monkeypatch.setattr(module, "MAX_EXPANSION", 50)
    pair = [made.entry(action, 512, 0) for action in ("alloc", "free_requested")]
    profile = made.load(tmp_path, made.snapshot([dict(each) for each in pair * 20_000]))
    profile.save(saved := tmp_path / "long.memprof")
    assert len(memprof.load(saved).allocations) == 20_000
    with zipfile.ZipFile(saved) as padded:
        tables = {name: padded.read(name) for name in padded.namelist() if name != "padding"}
    with pytest.raises(FileError, match=OVER):
        made.load(tmp_path, oversized.archive(tables))


@given(PLAIN_DATA, st.integers(2, 5), st.integers(2**26, 2**32 - 1))
def test_a_memo_index_is_told_from_data_with_the_same_bytes(data, protocol, index):
    opcode = b"r" + index.to_bytes(4, "little")
    content = pickle.dumps([data, int.from_bytes(opcode, "little")], protocol)
    check_pickle(content, limits.MemoryBudget(0))
    with pytest.raises(FileError, match=f"memo index {index:,}"):
        check_pickle(content[:-1] + opcode + b".", limits.MemoryBudget(0))


def test_a_snapshot_that_needs_more_than_usual_still_opens(tmp_path, monkeypatch):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    monkeypatch.setattr(unpickle, "_SPARE_BYTES", MIB)
    monkeypatch.setattr(unpickle, "_USUAL_EXPANSION", 0)
    data = pickle.loads(training()) | {"more": bytes(40 * MIB)}
    assert made.load(tmp_path, pickle.dumps(data)).peak().bytes == 17896
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
