import time

import pytest
import torch

import memprof
from tests.support import line_of
from tests.support.runs import profiled


def test_a_saved_tensor_waits_for_its_node_and_a_kept_one_is_held():
    model, x = torch.nn.Sequential(torch.nn.Linear(7, 300), torch.nn.Tanh()), torch.ones(50, 7)

    def work():
        squashed = model(x)
        logged = squashed.detach().repeat(2, 1)  # kept
        logged.mean()  # read
        loss = squashed.sum()
        del squashed
        time.sleep(0.05)
        loss.backward()

    result = memprof.categorize(profiled(work), model=model)
    rows = result.allocations
    saved = result.explain(rows.index[rows["op"] == "aten::tanh"][0])
    assert (saved.module, saved.waits_for, saved.reason) == (
        "1",
        "TanhBackward0",
        "saved for backward",
    )
    assert saved.last_use_op == "aten::tanh_backward"
    kept = result.explain(rows.index[rows["op"] == "aten::repeat"][0])
    assert kept.waits_for is None and kept.held_ns >= 50_000_000
    assert kept.last_use_source.endswith(line_of("read"))
    (line,) = [line for line in repr(result).splitlines() if "never used again" in line]
    assert "117.2 KiB" in line and line.endswith(line_of("kept"))
    assert "aten::tanh_backward\nTanhBackward0" in [text.get_text() for text in saved.plot().texts]
    with pytest.raises(memprof.MemprofError, match="no allocation 99999"):
        result.explain(99999)
