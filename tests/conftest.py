import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import memprof
from tests.support import SAMPLE

pytest_plugins = ["pytester"]
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def sample():
    return memprof.load(SAMPLE)


@pytest.fixture(scope="session")
def corpus():
    if "MEMPROF_CORPUS" not in os.environ:
        pytest.skip("MEMPROF_CORPUS names no folder of real traces")
    return Path(os.environ["MEMPROF_CORPUS"])


@pytest.fixture
def alone():
    """Hides the tensors of earlier tests from `record()`."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
