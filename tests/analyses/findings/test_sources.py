"""Findings from files, and from profiles that were edited."""

import json

import pytest
import torch

import memprof
from memprof.analyses.findings import KINDS
from memprof.cli import main
from tests.readers.test_snapshot import BACKWARD, FORWARD
from tests.support import FILES, MIB, ROOT, SAMPLE, made
from tests.support.made import entry, segment, snapshot
from tests.support.runs import profiled


def training(is_late):
    """Three steps, each with an activation of 4 MiB and a gradient of 1 MiB."""
    history, marks = [], []
    for step in range(3):
        at, gradient = 100 * step, (step + 1) << 24
        history += [
            entry("alloc", 4 * MIB, 0, at + 10, FORWARD),
            entry("alloc", 512, 1 << 23, at + 30, BACKWARD),
            entry("free_requested", 4 * MIB, 0, at + 31),
            entry("alloc", MIB, gradient, at + 32, BACKWARD),
            entry("free_requested", 512, 1 << 23, at + 33),
            entry("free_requested", MIB, gradient, at + (120 if is_late else 60)),
            entry("alloc", 512, 1 << 23, at + 51, FORWARD[1:]),
            entry("free_requested", 512, 1 << 23, at + 52),
        ]
        name = "Optimizer.step#SGD.step"
        marks += [
            {"name": name, "stage": s, "time_us": at + t} for s, t in (("START", 50), ("END", 55))
        ]
    history.sort(key=lambda each: each["time_us"])
    return snapshot(history, [segment(1 << 30, 512)], external_annotations=marks)


def test_old_gradients_in_a_snapshot(tmp_path):
    early, late = (made.load(tmp_path, training(is_late)) for is_late in (False, True))
    assert early.findings().empty
    assert late.findings()[["kind", "bytes"]].to_numpy().tolist() == [["old_gradients", MIB]]
    assert repr(late).count("Findings cover only") == 1
    possible = [name for name, kind in KINDS.items() if not kind.needs]
    assert possible == ["kv_cache", "leak", "old_gradients", "fragmentation"]
    assert "only leaks, old gradients, key-value caches and fragmentation." in " ".join(late.notes)


def test_only_a_plain_profiler_is_told_to_use_memprofs_recorders():
    plain = memprof.categorize(profiled(lambda: torch.ones(8).sum()))
    for profile in (plain, memprof.load(ROOT / "data" / "gpu-run.memprof")):
        (note,) = (each for each in profile.notes if "who holds each tensor" in each)
        assert ("`memprof run`" in note) == (profile is plain)


@pytest.mark.parametrize("name", ["gpu-training.memprof", "gpu-expandable.pickle.gz"])
def test_a_workspace_of_cublas_is_blamed_on_no_one(name):
    assert memprof.load(ROOT / "data" / name).findings().empty


def test_real_gpu_runs():
    """The model has 4 layers, each with keys and values of width 512, in float32."""
    fragmentation, cache = memprof.load(FILES / "gpu-generation.memprof").findings().itertuples()
    assert fragmentation.kind == "fragmentation"
    assert cache.kind == "kv_cache" and f"{4 * 2 * 512 * 4 // 1024}.0 KiB for each" in cache.message
    kinds = memprof.load(FILES / "gpu-trainer.memprof").findings()["kind"].tolist()
    assert kinds == ["fragmentation", "gathered"]


def test_the_table_and_its_json(sample, capsys):
    table = sample.findings()
    assert list(table) == ["kind", "bytes", "source", "holder", "message", "fix"]
    assert table["bytes"].is_monotonic_decreasing and len(table)
    assert main(["summary", str(SAMPLE), "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["findings"]
    assert [(row["kind"], row["bytes"]) for row in listed] == list(
        zip(table["kind"], table["bytes"], strict=True)
    )
    assert table["message"][0] in repr(sample).splitlines()[1]


def test_labels_change_nothing_and_a_window_has_its_own(sample):
    relabelled = sample.relabel(lambda rows: rows["bytes"] > 0, "mine")
    assert relabelled.findings().equals(sample.findings())
    assert sample.window(step=2).findings()["kind"].tolist() == sample.findings()["kind"].tolist()
    with pytest.raises(memprof.MemprofError, match="need a measurement"):
        sample.what_if(batch_scale=2).findings()


def test_suggestions_delete_the_name_that_holds_it(sample):
    assert sample.suggest()["code"].str.contains("`del logits` before").sum() == 1
    code = " ".join(memprof.load(FILES / "version4.memprof").suggest()["code"])
    assert "`Tracker.features`" in code and "del " not in code
