"""memprof/storage/format7.zip: what tools/freeze_format7.py builds, and part of the package."""

import ast
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.storage.make_labelled_files import FOLDER
from tests.support import ROOT
from tools import freeze_format7


def test_the_zip_is_what_the_tool_builds():
    command = ["git", "-C", ROOT, "cat-file", "-e", freeze_format7.RELEASE]
    if not shutil.which("git") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this checkout lacks the history")
    with zipfile.ZipFile(freeze_format7.TARGET) as archive:
        found = {name: archive.read(name).decode() for name in archive.namelist()}
    # Versions of Python unparse the same tree with different parentheses and quotes.
    assert trees(found) == trees(freeze_format7.sources())


def trees(sources):
    return {name: ast.dump(ast.parse(text)) for name, text in sources.items()}


def test_a_wheel_opens_an_older_labelled_file(tmp_path):
    pytest.importorskip("setuptools", "77")
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "memprof", source / "memprof", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(installed)
    code = f"""import sys, memprof
memprof.load({str(FOLDER / "v1-tied.memprof")!r})
print(sys.modules['memprof_format7'].__file__)"""
    said = subprocess.check_output([sys.executable, "-c", code], cwd=installed, text=True)
    assert said.startswith(str(installed / "memprof" / "storage" / "format7.zip"))
