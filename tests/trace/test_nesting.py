"""The column-wise algorithms, against the obvious loops."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from memprof.trace import nesting


@st.composite
def forests(draw):
    """Properly nested intervals on two threads, shuffled."""
    rows = []
    for thread in (0, 1):
        opened = []
        for time, opens in enumerate([*draw(st.lists(st.booleans(), max_size=40)), *[False] * 40]):
            if opens:
                opened.append(time)
            elif opened:
                rows.append((opened.pop(), time, thread))
    return np.array(draw(st.permutations(rows)), np.int64).reshape(-1, 3).T


def tightest(start, end, holds):
    return min(np.flatnonzero(holds), key=lambda at: end[at] - start[at], default=-1)


@given(forests())
def test_parents_and_instants(forest):
    start, end, thread = forest
    assert nesting.parents(*forest).tolist() == [
        tightest(start, end, (start < a) & (end > b) & (thread == t)) for a, b, t in forest.T
    ]
    time = np.arange(-1, 60)
    assert nesting.innermost(*forest, time, time % 2).tolist() == [
        tightest(start, end, (start <= t) & (end >= t) & (thread == t % 2)) for t in time
    ]


def test_a_very_deep_tree_needs_no_recursion():
    depth = np.arange(200_000)
    parent = nesting.parents(depth, 10**6 - depth, depth * 0)
    assert (parent == depth - 1).all()
    assert (nesting.nearest(parent, depth == 5) == np.where(depth >= 5, 5, -1)).all()
