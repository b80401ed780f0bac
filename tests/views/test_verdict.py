import pytest

from memprof.trace.model import Simulation
from memprof.views.document import as_text
from memprof.views.verdict import verdict
from tests.support import GIB, MIB


@pytest.mark.parametrize(
    ("unallocated", "unreserved", "is_close"),
    [(90, 20, True), (900, 400, False), (4000, 20, False)],
)
def test_a_fit_with_no_margin_says_so(unallocated, unreserved, is_close):
    levels = (23 * GIB - each * MIB for each in (unallocated, unreserved))
    found = Simulation("card", 24 * GIB, GIB, 1, *levels, shortfall=None)
    assert ("too close" in as_text(verdict(found))) == is_close
