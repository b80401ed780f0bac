"""The marker sees memory that its profiler cannot, or refuses to pass."""

import re
from xml.etree import ElementTree

import pytest

from tests.support.scripts import PROGRAMS, python

OVER = "Over the memory budget"
REFUSED = "memprof_budget cannot pass"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each test of the program, the text of its failure, or None."""
    folder = tmp_path_factory.mktemp("budgeted")
    (folder / "test_it.py").write_text((PROGRAMS / "budgeted.py").read_text())
    done = python(folder, "-m", "pytest", "--junitxml=report.xml", "test_it.py")
    assert done.returncode == 1, done.stdout + done.stderr
    return {
        case.get("name"): " ".join(each.text for each in case).replace("\n", " ") or None
        for case in ElementTree.parse(folder / "report.xml").iter("testcase")
    }


pytestmark = pytest.mark.xdist_group("budgets")  # they share one run of pytest
EXPECTED = {
    "test_on_a_thread": f"{OVER}.*all threads on cpu is 20.0 MiB",
    "test_on_a_thread_that_python_does_not_know": f"{OVER}.*all threads on cpu is 20.0 MiB",
    "test_two_threads_together": f"{OVER}.*all threads on cpu is 12.0 MiB",
    "test_under_its_own_profiler[kineto]": f"{OVER}.*20.0 MiB",
    "test_under_its_own_profiler[legacy]": f"{OVER}.*20.0 MiB",
    "test_under_its_own_profiler[cProfile]": f"{OVER}.*20.0 MiB",
    "test_under_a_fixtures_profiler": f"{OVER}.*20.0 MiB",
    "test_freeing_an_older_tensor_makes_no_room": f"{OVER}.*20.0 MiB",
    "test_a_spike_in_setup": f"{OVER}.*fixtures' setup on cpu is 20.0 MiB",
    "test_a_spike_in_teardown": f"{OVER}.*fixtures' teardown on cpu is 20.0 MiB",
    "test_a_thread_beside_an_older_tensor": f"{REFUSED}: the peak may be up to 14.0 MiB",
    "test_a_thread_reads_a_global": f"{REFUSED}.*30.0 MiB of earlier tensors",
    "test_a_category_beside_a_thread": f"{REFUSED}: the activation peak may be up to 6.00 MiB",
    "test_in_another_process": f"{REFUSED}.*other processes",
    "test_a_thread_without_the_counter": f"{REFUSED}.*other threads ran, and there is no counter",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_memory_over_the_budget_does_not_pass(outcomes, name):
    assert re.search(EXPECTED[name], outcomes[name] or "passed")


def test_the_rest_pass(outcomes):
    rest = {name: text for name, text in outcomes.items() if name not in EXPECTED}
    assert len(rest) == 12 and rest == dict.fromkeys(rest)
