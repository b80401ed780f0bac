"""Logging what memprof is doing, at the INFO level, to the standard logger named "memprof"."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

_NAME = "memprof"
_isolated: logging.Logger | None = None


def logger() -> logging.Logger:
    return _isolated or logging.getLogger(_NAME)


def isolate() -> None:
    """Switches to a logger outside the `logging` hierarchy, for the rest of this process.

    `memprof run` shares its process with the script. The script's handlers must not receive
    memprof's records, and its `logging.config` calls would disable a registered logger.
    """
    global _isolated
    _isolated = logging.Logger(_NAME, logging.WARNING)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Logs the start of a block, and its duration unless it raises."""
    logger().info("%s", description)
    start = time.perf_counter()
    yield
    logger().info("%s took %.2f s", description, time.perf_counter() - start)
