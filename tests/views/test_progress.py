import io
import sys

import pytest

import memprof
from memprof.views import progress
from tests.support import FILES


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_long_load_shows_a_bar_only_on_a_terminal(monkeypatch, on_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: on_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    memprof.load(FILES / "modules.json")
    assert ("Reading modules.json" in stderr.getvalue()) == bool(stderr.getvalue()) == on_terminal
