"""memprof explains PyTorch memory: what is in it, why it is still there, and what to change.

The names in `__all__` are public. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from memprof.errors import MemprofError
from memprof.version import __version__

if TYPE_CHECKING:
    from memprof.api.functions import categorize, compare_ranks, diff, load, record
    from memprof.api.profile import MemoryProfile
    from memprof.trace import Category, TensorKey

__all__ = [
    "Category",
    "MemoryProfile",
    "MemprofError",
    "TensorKey",
    "__version__",
    "categorize",
    "compare_ranks",
    "diff",
    "load",
    "record",
]

_HOMES = {"Category": "trace", "TensorKey": "trace", "MemoryProfile": "api.profile"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `memprof --help` and pytest do not wait for pandas.
    if name not in __all__:
        raise AttributeError(f"module 'memprof' has no attribute {name!r}")
    return getattr(import_module(f"memprof.{_HOMES.get(name, 'api.functions')}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext memprof`."""
    import_module("memprof.ipython").register(shell)
