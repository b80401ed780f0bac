"""What the tests share."""

import inspect
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = ROOT / "tests" / "files"
SAMPLE = ROOT / "data" / "transformer.memprof"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def line_of(marker):
    """`file:line` of the line in the calling file that ends in the comment `marker`."""
    path = Path(inspect.stack()[1].filename)
    lines = path.read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {marker}")]
    return f"{path.name}:{number}"


def level_at(profile, time, device=None):
    timeline = profile.timeline(device)
    return timeline[timeline.index <= time].iloc[-1]


def thorough(*values):
    """Marks these values of a parameter for `make thorough`."""
    return [pytest.param(each, marks=pytest.mark.thorough) for each in values]
