"""Nothing that is made from a file names a home folder."""

import io
import zipfile

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memprof
from memprof.api import loading
from memprof.semantics.frames import is_users
from memprof.semantics.home_folders import PathShortener
from tests.support import made
from tests.support.made import entry, frame

HOMES = [
    "/home/quill",
    "/Users/quill",
    "C:\\Users\\Ann quill",
    "\\\\server\\people\\quill",
    "/data/home/quill",
    "/nfs/users/quill",
    "/home/lab/q/quill",
    "/odd/place/quill",
]
SUFFIXES = [".memprof", ".html", ".csv", ".perfetto.json", ".svg"]


def under(home, path):
    return f"{home}/{path}".replace("/", "\\") if "\\" in home else f"{home}/{path}"


def snapshot_from(home):
    stack = [
        frame(under(home, "pytorch/aten/Blas.cpp"), 9, "torch::autograd::Engine::run(int)"),
        frame(under(home, "pytorch/torch/nn/modules/module.py"), 5, "_call_impl"),
        frame(under(home, "env/lib/python3.12/json/decoder.py"), 6),
        frame(under(home, "project/models/net.py"), 7),
        frame(under(home, "project/train.py"), 8),
    ]
    name = f"load {under(home, 'data/part3.pt')}"
    marks = [{"name": name, "stage": s, "time_us": t} for s, t in (("START", 1), ("END", 4))]
    history = [entry("alloc", 512, 0, 2, stack), entry("alloc", 512, 512, 5, stack[-1:])]
    return made.snapshot(history, external_annotations=marks)


def chrome_from(home):
    return made.chrome(
        [
            made.op(f"{under(home, 'project/train.py')}(3): main", 0, 9, "python_function"),
            made.op(f"read {under(home, 'data/part3')}", 1, 7, "user_annotation"),
            made.op(f"kernel at {under(home, 'ops/fused.cu')}:12", 2, 5),
            made.memory(3, 512, 64),
        ],
        traceName=under(home, "trace.json"),
    )


def all_text(path):
    if path.suffix != ".memprof":
        return path.read_text()
    with zipfile.ZipFile(path) as saved:
        texts = pq.read_table(io.BytesIO(saved.read("strings.parquet")))["text"].to_pylist()
        return saved.read("manifest.json").decode() + " ".join(texts)


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("source", [snapshot_from, chrome_from])
def test_no_output_names_the_home(tmp_path, source, home):
    (tmp_path / "quill").mkdir()
    profile = made.load(tmp_path / "quill", source(home))
    for suffix in SUFFIXES if home == HOMES[0] else SUFFIXES[:1]:
        profile.save(tmp_path / f"out{suffix}")
        assert "quill" not in all_text(tmp_path / f"out{suffix}")
    assert "train.py" in all_text(tmp_path / "out.memprof")


@pytest.mark.parametrize("home", HOMES)
def test_lines_and_libraries_are_still_told_apart(tmp_path, home):
    row = made.load(tmp_path, snapshot_from(home)).allocations.iloc[0]
    assert row["source"] == ".../python3.12/json/decoder.py:6"
    assert row["caller"] == "models/net.py:7"
    assert row["scope"] == "load .../part3.pt"


def test_an_older_file_loses_its_paths_and_keeps_its_edits(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loading, "without_home_folders", lambda *read: read)
        older = made.load(tmp_path, snapshot_from("/home/quill"))
    older = older.window(scope="load /home/quill/data/part3.pt")
    older.relabel([True], "from /home/quill/cache").save(tmp_path / "older.memprof")
    assert "quill" in all_text(tmp_path / "older.memprof")
    profile = memprof.load(tmp_path / "older.memprof")
    assert profile.peak().by("category").to_dict() == {"from .../cache": 512}
    for suffix in SUFFIXES[:2]:
        profile.save(tmp_path / f"again{suffix}")
        assert "quill" not in all_text(tmp_path / f"again{suffix}")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cwd=/odd/own quill", "cwd=~"),
        ("/odd/own quill/data/train", ".../train"),
        ("/root/.cache/weights", ".../weights"),
        ("file:///home/quill/a", ".../a"),
        ("on /scratch/quill", "on ..."),
        ("<eval_with_key>.0 from /home/quill/a.py:7", "<eval_with_key>.0 from .../a.py:7"),
        ("/encoder/layer1/attention", None),
        ("data/load", None),
        ("https://example.com/a/b.html", None),
    ],
)
def test_paths_in_other_text(monkeypatch, text, shown):
    monkeypatch.setenv("HOME", "/odd/own quill")
    assert PathShortener([], [text]).text(text) == (shown or text)


@given(
    st.sets(
        st.builds(
            under,
            st.sampled_from(HOMES),
            st.builds(
                "{}{}".format,
                st.sampled_from(["", "a/", "a/b/", "c/", "a/torch/nn/", "lib/python3.9/"]),
                st.sampled_from(["net.py", "typing.py"]),
            ),
        )
    )
)
def test_files_stay_distinct_and_whose_they_were(files):
    files = sorted(files)
    shown = list(map(PathShortener(files, files).text, files))
    assert len(set(shown)) == len(files) and "quill" not in " ".join(shown)
    assert list(map(is_users, shown)) == list(map(is_users, files))
    assert list(map(PathShortener(shown, shown).text, shown)) == shown
