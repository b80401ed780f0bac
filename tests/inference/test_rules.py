import numpy as np
import pytest

from memprof.graph.run_index import RunIndex
from memprof.inference import passes
from memprof.inference.labels import Labels
from tests.inference.cases import CASES
from tests.support.text import Writer, profile_of

PIPELINES = {"profiler": passes.OVER_THE_GRAPH, "chrome": passes.WITHOUT_TENSOR_IDS}


def rules_of(one_pass, source):
    run = RunIndex.of(Writer("old x; sum(x)", source).trace())
    return one_pass(run, Labels.none(1)).rules


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.reason)
def test_a_rule_labels_these_and_not_those(case):
    profile, ids = profile_of(case.text, **case.options)
    rows = profile.allocations
    expected = case.applies | case.must_not
    assert {name: rows.at[ids[name], "category"] for name in expected} == expected
    by_rule = [name for name in expected if rows.at[ids[name], "reason"].endswith(case.reason)]
    assert by_rule == list(case.applies) and case.must_not


@pytest.mark.parametrize("source", PIPELINES)
def test_every_rule_has_a_case(source):
    shared = set.intersection(*map(set, PIPELINES.values()))
    for each in PIPELINES[source]:
        covered = {
            (category, case.reason)
            for case in CASES
            for category in case.applies.values()
            if each in shared or ("source" in case.options) == (source == "chrome")
        }
        assert set(rules_of(each, source)) <= covered
        assert each.__doc__


def test_a_pass_cannot_disturb_another(sample):
    """Running every pass once beforehand, on other labels, changes nothing."""
    trace = sample._whole.trace
    run, empty = RunIndex.of(trace), Labels.none(len(trace.allocations))
    for each in reversed(passes.OVER_THE_GRAPH):
        each(run, empty)
    assert empty.missing.all()
    assert np.array_equal(passes.label(run).rule, passes.label(RunIndex.of(trace)).rule)
