import json

import pytest

import memprof
from memprof.cli import main
from tests.support import made
from tests.support.made import memory, op


@pytest.fixture
def folder(tmp_path):
    for rank in range(4):
        events = []
        for at, module in enumerate(("Dense", "Experts")):
            size = 5000 if (rank, module) == (2, "Experts") else 1000 + rank
            events += [op(f"nn.Module: {module}_0", 10 * at, 9, "python_function")]
            events += [op("aten::mm", 10 * at + 1, 5), memory(10 * at + 2, size, 64 + at)]
        (tmp_path / f"host{9 - rank}.json").write_bytes(
            made.chrome(events, distributedInfo={"rank": rank})
        )
    (tmp_path / "rank4.json").write_bytes(b"")
    return tmp_path


def check(rows):
    assert [row["rank"] for row in rows] == [0, 1, 2, 3, 4]
    assert [row["peak_bytes"] for row in rows[:4]] == [2000, 2002, 6002, 2006]
    assert [(r["rank"], r["category"], r["module"]) for r in rows if r["outlier"]] == [
        (2, "activation", "Experts_0")
    ]
    assert "rank4.json: it is empty" in rows[4]["error"]


def test_local_processes(folder):
    check(memprof.compare_ranks(sorted(folder.iterdir())).to_dict("records"))


@pytest.mark.slow
def test_a_dask_cluster(folder, capsys):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, cluster.get_client() as client:
        check(memprof.compare_ranks(folder, client.get_executor()).to_dict("records"))
        assert main(["ranks", str(folder), "--json", "--scheduler", cluster.scheduler_address]) == 0
    check(json.loads(capsys.readouterr().out))
