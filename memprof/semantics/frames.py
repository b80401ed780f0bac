"""Telling the user's frames from those of PyTorch and Python."""

import re
from typing import NamedTuple

# The profiler cuts `sys.path` off file names, and `short_path` does the same for snapshots.
# The second line is for a torch built in place, and for memprof run from its checkout.
_MACHINERY = re.compile(
    r"^(torch|functorch|memprof|concurrent|multiprocessing)/"
    r"|/torch/(_\w+|autograd|distributed|functional|nn|optim|utils)[/.]|/memprof/recording/"
    r"|(^|/)torchinductor_[^/]*/"
    r"|(^|/python[\d.]+/|/Lib/)(contextlib|functools|copy|threading|runpy|pickle|typing)\.py$"
    r"|^<(frozen |eval_with_key|built-in|invalid)"
)
_PACKAGE_ROOT = re.compile(r"^.*/(site|dist)-packages/")
_NATIVE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|cuh|h|hpp|hip|S|so|dll|pyd|tcc|inc)$")


class Code(NamedTuple):
    """Functions that a stack may pass through, as two regular expressions."""

    file: str  # found anywhere in the path
    function: str  # matched from the start


def short_path(file: str) -> str:
    """`file` with forward slashes, and from its package's name on if it is installed."""
    return _PACKAGE_ROOT.sub("", file.replace("\\", "/"))


def is_native(file: str) -> bool:
    return bool(_NATIVE.search(file))


def is_users(file: str) -> bool:
    """Libraries other than torch count: the line in `transformers` is the useful one."""
    return not is_native(file) and not _MACHINERY.search(short_path(file))
