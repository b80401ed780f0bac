TESTS = """
import pytest, torch

BYSTANDER = torch.ones(10_000_000)

def train():
    model = torch.nn.Linear(10, 1000)
    model(torch.ones(500, 10)).tanh().sum().backward()

@pytest.mark.memprof_budget("10 MiB", activation="5 MiB")
def test_within(): train()

@pytest.mark.memprof_budget("10 MiB", activation="1 MiB")
def test_over(): train()

@pytest.mark.memprof_budget("10 MiB")
def test_own_failure(): assert train() == "its own"

@pytest.mark.memprof_budget(activations="1 MiB")
def test_misspelt(): train()
"""


def test_budgets(pytester):
    pytester.makepyfile(test_budgeted=TESTS)
    result = pytester.runpytest_subprocess("--strict-markers")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        [
            "*activation peak on cpu is 3.81 MiB, 2.81 MiB over the limit of 1.00 MiB*",
            "test_budgeted.py:7 * 3.81 MiB * 100%",
            "*its own*",
            "*'activations' is not a category*",
        ]
    )
