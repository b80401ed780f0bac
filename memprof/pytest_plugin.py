"""`@pytest.mark.memprof_budget`. Nothing heavy is imported until a test has the marker."""

import gc
import warnings
from collections.abc import Generator

import pytest

import memprof
from memprof.errors import EvidenceError, MemprofError, MemprofWarning


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "memprof_budget(peak=None, device=None, **categories): fail if the test's PyTorch memory, "
        "or one category of it, goes over a size such as '200 MiB'",
    )


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    marker = item.get_closest_marker("memprof_budget")
    if marker is None:
        return (yield)
    from memprof.tasks.checks import check_test
    from memprof.views import document
    from memprof.views.checks import check_parts

    try:
        limits, device = _limits(*marker.args, **marker.kwargs)
        recording = memprof.record()
    except (MemprofError, TypeError) as error:
        yield
        raise pytest.fail.Exception(f"memprof_budget: {error}", pytrace=False) from None
    gc.collect()
    with recording:
        outcome = yield
    try:
        checks = check_test(memprof.categorize(recording), limits, device)
    except EvidenceError:
        warnings.warn("memprof_budget: no tensor was used on the test's thread.", MemprofWarning, 1)
        return outcome
    except MemprofError as error:
        raise pytest.fail.Exception(f"memprof_budget: {error}", pytrace=False) from None
    if failed := [check for check in checks if not check.passed]:
        pytest.fail(f"Over the memory budget.\n{document.as_text(check_parts(failed))}", False)
    return outcome


def _limits(
    peak: int | str | None = None, *, device: object = None, **categories: int | str
) -> tuple[dict[str, int], object]:
    from memprof.tasks.checks import limits_of_test

    return limits_of_test(peak, categories), device
