from itertools import accumulate

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from memprof.trace import BEFORE, NEVER, Allocations, Origin, Roles, Strings, Trace
from memprof.trace.clock import time_map_without
from memprof.trace.joining import Part, joined

LIVES = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 60)), min_size=1, max_size=15)
WINDOWS = [(5, 15), (20, 30), (45, 55)]


def part(lifetimes, start, end):
    """What a window sees of blocks whose size and serial number is their place in `lifetimes`."""
    born, died = np.array(lifetimes).T * 2 + 1  # never on a window's edge
    seen = np.flatnonzero((born < 2 * end) & (born + died + 1 > 2 * start))
    born, died = born[seen], (born + died + 1)[seen]
    strings = Strings([f"unused {start}"])
    blocks = Allocations.of(
        device=strings.code("cpu"),
        bytes=seen,
        start=np.where(born < 2 * start, BEFORE, born),
        end=np.where(died > 2 * end, NEVER, died),
        origin=Origin.COUNTED,
    )
    roles = Roles.of(allocation=np.arange(len(seen)), name=strings.codes(map(str, seen)))
    trace = Trace("profiler", frozenset(), 2 * start, 2 * end, strings, blocks, roles=roles)
    return Part(
        trace, np.where(blocks.start == BEFORE, seen, -1), np.where(blocks.end == NEVER, seen, -1)
    )


@given(LIVES)
def test_joined_windows_show_each_block_once_and_alive_when_it_was(lifetimes):
    whole = joined([part(lifetimes, *window) for window in WINDOWS])
    blocks = whole.allocations
    assert len(set(blocks.bytes)) == len(blocks)
    assert whole.strings.decode(whole.roles.name) == list(
        map(str, blocks.bytes[whole.roles.allocation])
    )
    for time in (time for start, end in WINDOWS for time in range(2 * start, 2 * end)):
        alive = {
            n for n, (at, span) in enumerate(lifetimes) if 2 * at + 1 <= time < 2 * (at + span) + 3
        }
        assert set(blocks.bytes[(blocks.start <= time) & (blocks.end > time)]) == alive


@given(st.lists(st.integers(1, 9), max_size=8))
def test_cutting_counts_only_the_time_outside_the_cuts(lengths):
    edges = np.array(list(accumulate(lengths[: len(lengths) // 2 * 2])), np.int64)
    cut = {t for a, b in edges.reshape(-1, 2) for t in range(a, b)}
    found = time_map_without(edges[::2], edges[1::2])(np.array([BEFORE, *range(80), NEVER]))
    assert found.tolist() == [BEFORE, *(len(set(range(t)) - cut) for t in range(80)), NEVER]
