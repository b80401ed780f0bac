import pytest

import memprof
from tests.support.ranks import run_ranks


def test_two_workers(tmp_path):
    run_ranks("rpc.py", tmp_path)
    profile = memprof.load(tmp_path / "rpc.memprof")
    usage = profile.usage(by=["node", "op", "input_shapes"])["allocated_bytes"].sort_index()
    assert usage[1, "aten::matmul", "[[32, 16], [16, 32]]"] == 32 * 32 * 4
    assert usage[0, "aten::matmul", "[[32, 16], [16, 32]]"] == 32 * 32 * 4
    assert "aten::mm" not in usage.index.get_level_values("op")  # inside matmul, so counted there
    answered = usage[1, "aten::add"].sum() // (32 * 16 * 4)
    assert f"of {8 - answered} RPC call(s) never came back" in " ".join(profile.notes)
    with pytest.raises(memprof.MemprofError, match="no timeline"):
        profile.timeline()
    assert "aten::matmul" in repr(profile)
