"""Running small programs isolated, and comparing folders."""

import json
import os
import sys
import textwrap
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from tests.support.scripts import PROGRAMS, python

CONTAINER, ISOLATED = (PROGRAMS / "simulate" / name for name in ("container.py", "isolated.py"))
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="simulate runs on Linux")


def isolated(folder, code, forbidden="", **variables):
    """`code` is a program's text or its path. Skips where the machine itself forbids the rest."""
    program = ["-c", textwrap.dedent(code)] if isinstance(code, str) else [code]
    done = python(
        folder, CONTAINER, forbidden, ISOLATED, *program, PYTHONPATH=str(ROOT), **variables
    )
    assert done.returncode == 0, done.stderr
    output, _, report = done.stdout.removesuffix("\n").rpartition("\n")
    found = SimpleNamespace(**json.loads(report), output=output, errors=done.stderr)
    if forbidden and found.problem:
        pytest.skip(found.problem)
    assert found.status == 0, found.problem or found.errors
    return found


def contents(folder):
    """Everything about each file that a program could change, but the time of reading."""
    found = {}
    for path in folder.rglob("*"):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(folder))] = content, status.st_mode, status.st_ctime_ns
    return found
