"""`@pytest.mark.memprof_budget`. Nothing heavy is imported until a test has the marker."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from memprof.errors import EvidenceError, MemprofError

if TYPE_CHECKING:
    from memprof.api.budgeted_test import BudgetedTest

_BUDGETED_TEST: pytest.StashKey[BudgetedTest] = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memprof_budget(peak=None, device=None, **categories): fail if the test's PyTorch memory, "
        "or one category of it, goes over a size such as '200 MiB'",
    )


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, object, object]:
    """Counts only function-scoped fixtures: which test sets up a wider one depends on the order."""
    item = request.node
    if request.scope == "function" and _BUDGETED_TEST not in item.stash:
        _start_counting_fixtures(item)
    return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    marker = item.get_closest_marker("memprof_budget")
    if marker is None:
        return (yield)
    started_in_setup = item.stash.get(_BUDGETED_TEST, None)
    try:
        test = started_in_setup or _budgeted(marker)
    except (MemprofError, TypeError) as error:
        yield
        raise _failure(error) from None
    item.stash[_BUDGETED_TEST] = test  # so a fixture that the body asks for counts as the body
    try:
        with test.body([getattr(item, "obj", None), getattr(item, "funcargs", None)]):
            outcome = yield
    finally:
        if not started_in_setup:
            del item.stash[_BUDGETED_TEST]
    try:
        _fail_if_any(test.failures())
    except MemprofError as error:
        raise _failure(error) from None
    if started_in_setup:
        test.start_counter()
    return outcome


def _start_counting_fixtures(item: pytest.Item) -> None:
    marker = item.get_closest_marker("memprof_budget")
    if marker is None:
        return
    try:
        test = item.stash[_BUDGETED_TEST] = _budgeted(marker)
    except (MemprofError, TypeError):  # reported when the test is called
        return

    def after_fixtures() -> None:
        del item.stash[_BUDGETED_TEST]
        _fail_if_any(test.teardown_failures())

    item.addfinalizer(after_fixtures)  # added first, so it runs after the fixtures' finalizers
    test.start_counter()


def _budgeted(marker: pytest.Mark) -> BudgetedTest:
    try:
        from memprof.api.budgeted_test import BudgetedTest
    except ModuleNotFoundError as error:
        raise MemprofError(f"Recording needs PyTorch ({error}). Install torch.") from error
    return BudgetedTest(*marker.args, **marker.kwargs)


def _failure(error: Exception) -> BaseException:
    lead = "memprof_budget cannot pass" if isinstance(error, EvidenceError) else "memprof_budget"
    return pytest.fail.Exception(f"{lead}: {error}", pytrace=False)


def _fail_if_any(failures: Sequence[Any]) -> None:
    from memprof.views import document
    from memprof.views.checks import check_parts

    if failures:
        pytest.fail(f"Over the memory budget.\n{document.as_text(check_parts(failures))}", False)
