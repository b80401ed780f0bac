"""The profiler's weak references must not keep what is inside wrappers and sparse tensors."""

import gc
import platform
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func

import memprof
from memprof.cli import main
from tests.programs.run import transformed
from tests.programs.wrappers import (
    RESULTS,
    STEPS,
    batch,
    per_channel,
    training,
    true_peak,
    vmap_result,
)
from tests.support.findings import of_kind, reads_graphs, recorded
from tests.support.gpu import on_gpu
from tests.support.scripts import PROGRAMS, python, run, script

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|deprecated)")
releases = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="lifetimes are estimated"
)
BATCH_BYTES = 256 * 16 * 4


def window_peak(profile):
    """Without the tensors of other tests."""
    table = profile.allocations
    return (
        profile.peak().bytes
        - table["bytes"][table["start_ns"].isna() & table["end_ns"].isna()].sum()
    )


def blames_profiler(profile):
    return any("profiler itself" in note for note in profile.notes)


@releases
@pytest.mark.parametrize("name", RESULTS)
def test_the_peak_is_that_of_the_unprofiled_program(name, alone):
    expected = true_peak(lambda: training(name))
    gc.collect()
    with memprof.record() as recording:
        step = training(name)
        for _ in range(STEPS):
            step()
    profile = memprof.categorize(recording)
    assert window_peak(profile) == pytest.approx(expected, rel=0.01)
    assert profile.leaks().empty and not of_kind(profile, "leak") and not profile.notes


@releases
@pytest.mark.parametrize(
    ("keep", "size"),
    [
        (vmap_result, BATCH_BYTES),
        (lambda: torch._to_functional_tensor(batch()), BATCH_BYTES),
        (lambda: batch().to_mkldnn(), BATCH_BYTES),
        (per_channel, 256 * (16 + 8 + 8)),
        (lambda: batch().to_sparse_csr(), None),
        pytest.param(lambda: func.vjp(torch.exp, batch())[1], None, marks=reads_graphs),
    ],
    ids=["vmap", "functional", "mkldnn", "per_channel", "csr", "vjp"],
)
def test_a_real_leak_is_found_with_its_holder(keep, size):
    profile = recorded(training("vmap", keep), STEPS)
    (leak,) = of_kind(profile, "leak")
    assert "kept[*]" in leak.holder
    rate = profile.leaks()["bytes_per_step"].sum()
    assert rate == size if size else rate >= BATCH_BYTES


def test_an_older_mkldnn_tensor_counts_until_it_dies():
    held = [torch.ones(1000, 77).to_mkldnn()]
    table = recorded(lambda: (torch.ones(4), held.clear(), torch.ones(4))).allocations
    assert table["end_ns"][table["bytes"] == 1000 * 77 * 4].notna().tolist() == [True]


@releases
def test_memory_is_freed_on_any_thread_and_while_an_exception_is_raised():
    def used():
        matrix = torch.eye(8).to_sparse_csr()
        storages.append(weakref.ref(matrix.values().untyped_storage()))
        return matrix

    storages = []
    with memprof.record() as recording, ThreadPoolExecutor(1) as pool:
        with pytest.raises(ZeroDivisionError):
            print(used(), 1 / 0)
        pool.submit([used()].clear).result()
        survivor = used()
        assert [each() is None for each in storages] == [True, True, False]
    del survivor
    assert storages[-1]() is None and memprof.categorize(recording).peak().bytes


@releases
@on_gpu
def test_the_allocators_counter_is_that_of_the_unprofiled_program():
    def highest():
        torch.cuda.reset_peak_memory_stats()
        for _ in range(STEPS):
            func.vmap(lambda row: row.sin().cos().sum())(torch.ones(64, 1024, device="cuda"))
        return torch.cuda.max_memory_allocated()

    expected = highest()
    with memprof.record() as recording:
        assert highest() == expected > 0
    assert memprof.categorize(recording).peak(device="cuda:0").bytes == expected


@releases
def test_a_script(tmp_path):
    done = run(tmp_path, PROGRAMS / "wrappers.py")
    assert done.returncode == 0, done.stderr
    profile = memprof.load(tmp_path / "run.memprof")
    assert profile.peak().bytes == pytest.approx(true_peak(lambda: training("jacrev")), rel=0.01)
    assert not of_kind(profile, "leak") and not blames_profiler(profile)


@releases
@pytest.mark.parametrize(
    "name",
    [
        "vmap_jacrev",
        "grad",
        *(
            pytest.param(name, marks=pytest.mark.thorough)
            for name in ("chunks", "jacrev", "hessian", "jvp", "functionalize")
        ),
    ],
)
def test_a_script_whose_model_runs_only_under_a_transform(tmp_path, name):
    done = run(tmp_path, script("transformed.py"), name)
    assert done.returncode == 0, done.stderr
    profile, expected = (
        memprof.load(tmp_path / "run.memprof"),
        true_peak(lambda: transformed.making(name)),
    )
    assert profile.peak().bytes == pytest.approx(expected, rel=0.01)
    assert profile.peak().step is not None and profile.leaks().empty and not profile.notes
    assert main(["check", str(tmp_path / "run.memprof"), "--max-peak", "1GiB"]) == 0


def test_a_plain_profiler_and_its_chrome_traces(tmp_path, capsys):
    done = python(tmp_path, PROGRAMS / "wrappers.py", tmp_path)
    assert done.returncode == 0, done.stderr

    for name in ("vmap", "jacrev", "csr", "per_channel"):
        estimated, expected = (
            memprof.load(tmp_path / f"{name}.memprof"),
            true_peak(lambda n=name: training(n)),
        )
        assert estimated.peak().bytes == pytest.approx(expected, rel=0.2), name
        assert estimated.leaks().empty and blames_profiler(estimated), name
    assert main(["check", str(tmp_path / "vmap.memprof"), "--max-peak", "1GiB"]) != 0
    for name in ("vmap", "jacrev", "csr"):
        exported = memprof.load(tmp_path / f"{name}.json")
        assert exported.peak().bytes > 1.1 * memprof.load(tmp_path / f"{name}.memprof").peak().bytes
        assert exported.leaks().empty and blames_profiler(exported), name
        capsys.readouterr()
        assert main(["leaks", str(tmp_path / f"{name}.json")]) == 0
        said = capsys.readouterr().out
        assert "No leaks found" in said and "profiler itself" in said and "tensor ids" not in said
    assert main(["leaks", str(tmp_path / "vmap.json"), "--json"]) == 0
    said = capsys.readouterr()
    assert said.out == "[]\n" and "profiler itself" in said.err

    unsure = memprof.load(tmp_path / "no_stacks.json")
    assert {"profiler itself" in each.message for each in of_kind(unsure, "leak")} == {True}
    assert blames_profiler(unsure)
    for name in ("leak.memprof", "only_memory.json"):
        leaky = memprof.load(tmp_path / name)
        assert leaky.leaks()["bytes_per_step"].sum() == BATCH_BYTES, name
        assert {"profiler itself" in each.message for each in of_kind(leaky, "leak")} == {False}
