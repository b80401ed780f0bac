import gzip
import json

import pytest

import memprof
from tests.support.runs import Loop, profiled


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pytorchs_own_exports(tmp_path):
    loop = Loop(warm=False)
    prof = profiled(loop.step)
    if not hasattr(prof, "export_memory_timeline"):
        pytest.skip("this torch no longer writes them")
    for name in ("a.json", "a.raw.json.gz"):
        prof.export_memory_timeline(str(tmp_path / name), "cpu")
    _, rows = json.loads((tmp_path / "a.json").read_text())
    coalesced = memprof.load(tmp_path / "a.json")
    assert coalesced.peak().bytes == max(map(sum, rows))
    assert coalesced.timeline()["optimizer_state"].iloc[-1] == rows[-1][2]

    level = highest = 0
    for _, _, size, _ in json.loads(gzip.decompress((tmp_path / "a.raw.json.gz").read_bytes())):
        level += size
        highest = max(highest, level)
    raw = memprof.load(tmp_path / "a.raw.json.gz")
    assert raw.peak().bytes == highest
    assert raw.timeline()["gradient"].iloc[-1] == loop.weight_bytes
