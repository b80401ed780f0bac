"""Runs that share an output path lose nothing of each other's."""

import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memprof.cli import main
from memprof.errors import FileError
from memprof.files import OutputClaim, atomic_write, backups
from tests.support.scripts import PROGRAMS, run


def claim(path):
    return OutputClaim(path, lambda message: None)


def save(output, text):
    def write(path):
        with atomic_write(path) as stream:
            stream.write(text.encode())

    output.save(write)


def contents(folder):
    return {each.name: each.read_text() for each in folder.iterdir()}


def test_a_second_run_gets_another_name_and_is_told(tmp_path):
    said = []
    (tmp_path / "run.2.memprof").write_text("of another day")
    with claim(tmp_path / "run.memprof") as first:
        save(first, "first")
        with OutputClaim(tmp_path / "run.memprof", said.append) as second:
            save(second, "second")
            save(first, "first again")
    assert contents(tmp_path) == {
        "run.memprof": "first again",
        "run.2.memprof": "of another day",
        "run.3.memprof": "second",
    }
    assert len(said) == 1 and "run.3.memprof" in said[0]


@given(st.lists(st.tuples(st.sampled_from(["start", "save", "end"]), st.integers(0, 9))))
def test_runs_that_overlap_all_keep_their_results(tmp_path_factory, actions):
    folder = tmp_path_factory.mktemp("sweep")
    running, results = [claim(folder / "run.memprof")], {}
    for at, (action, which) in enumerate(actions):
        output = running[which % len(running)]
        if action == "start":
            running.append(claim(folder / "run.memprof"))
        elif action == "save":
            save(output, results.setdefault(output, f"saved at {at}"))
        elif len(running) > 1:
            output.discard_backups()
            output.release()
            running.remove(output)
    for output in running:
        output.release()
    assert contents(folder) == {output.path.name: text for output, text in results.items()}
    assert len(contents(folder)) == len(results)


def test_the_last_whole_result_outlasts_any_number_of_failures(tmp_path):
    path = tmp_path / "run.memprof"
    path.write_text("whole")
    for attempt in range(9):
        with claim(path) as output:
            assert not path.exists() and not output.discard_backups()
            save(output, f"part {attempt}")
    assert backups(path)[0].read_text() == "whole" and len(backups(path)) == 5
    with claim(path) as output:
        save(output, "new")
        assert output.discard_backups()
    assert contents(tmp_path) == {"run.memprof": "new"}


def test_a_link_shares_its_targets_claim_and_mode(tmp_path):
    real, link = tmp_path / "real.memprof", tmp_path / "link.memprof"
    real.touch(0o600)
    link.symlink_to(real)
    claim(link).release()  # a run that saves nothing
    with claim(link) as first, claim(real) as second:
        save(first, "first")
        assert second.path.name == "real.2.memprof"
    assert link.is_symlink() and real.read_text() == "first"
    assert real.stat().st_mode & 0o777 == 0o600


def test_only_a_regular_file_is_moved(tmp_path):
    os.mkfifo(tmp_path / "run.memprof")
    with pytest.raises(FileError, match="not a regular file"):
        claim(tmp_path / "run.memprof")
    assert os.listdir(tmp_path) == ["run.memprof"]


def test_a_file_that_something_else_wrote_meanwhile_is_left(tmp_path):
    with claim(tmp_path / "run.memprof") as output:
        save(output, "mine")
        output.path.write_text("from another machine")
        save(output, "mine again")
    assert contents(tmp_path) == {
        "run.memprof": "from another machine",
        "run.2.memprof": "mine again",
    }


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with claim(tmp_path / "run.memprof") as first, claim(tmp_path / "run.memprof") as second:
        assert (first.path.name, second.path.name) == ("run.memprof", "run.2.memprof")
    assert contents(tmp_path) == {}


def test_a_killed_run_holds_no_claim_even_if_its_worker_lives(tmp_path):
    path = tmp_path / "run.memprof"
    path.write_text("whole")
    (tmp_path / "job.py").write_text(
        "import os, sys\nif not os.fork(): print('forked', flush=True)\nsys.stdin.read()"
    )
    command = [sys.executable, "-m", "memprof", "run", "-o", path, tmp_path / "job.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"forked\n"
        with claim(path) as meanwhile:
            assert meanwhile.path != path
        job.send_signal(signal.SIGKILL)
        job.wait()
        assert not path.exists()
        with claim(path) as later:
            assert later.path == path and later.backups[0].read_text() == "whole"


@pytest.mark.parametrize(
    ("ending", "is_saved"),
    [
        ("argparse.ArgumentParser().parse_args(['--lrr'])", False),
        ("argparse.ArgumentParser().parse_args(['--help'])", True),
        ("torch.nn.Linear(2, 2)(mean)", True),
    ],
    ids=["typo", "help", "first call"],
)
def test_a_run_that_ends_before_a_step_keeps_the_recording(tmp_path, ending, is_saved):
    (tmp_path / "run.memprof").write_text("whole")
    (tmp_path / "job.py").write_text(f"import argparse, torch\nmean = torch.ones(3)\n{ending}")
    done = run(tmp_path, "job.py")
    assert (tmp_path / ".run.memprof.old").read_text() == "whole"
    (said,) = [line for line in done.stderr.splitlines() if line.startswith("memprof: ")]
    assert done.stderr.endswith(f"is kept as {tmp_path / '.run.memprof.old'}.\n")
    assert ("saved only a partial" if is_saved else "nothing was saved") in said
    assert (tmp_path / "run.memprof").exists() == is_saved
    assert main(["check", str(tmp_path / "run.memprof"), "--max-peak", "1GiB"]) == 2


@pytest.mark.parametrize("command", [["summary"], ["leaks"], ["check", "--max-peak", "1GiB"]])
def test_a_file_that_the_last_run_did_not_save_leads_to_the_earlier_one(tmp_path, capsys, command):
    path = tmp_path / "run.memprof"
    for text in ("whole", "part", "part"):
        path.write_text(text)
        claim(path).release()
    assert main([*command, str(path)]) == 2
    assert capsys.readouterr().err.endswith(
        f"the last run saved nothing. The earlier recording is kept as {backups(path)[0]}. "
        "Later runs left only partial ones: .run.memprof.old2, .run.memprof.old3.\n"
    )
    assert backups(path)[0].read_text() == "whole"


def test_a_whole_run_replaces_the_recording_and_says_so(tmp_path):
    (tmp_path / ".run.memprof.old").write_text("whole")
    (tmp_path / "run.memprof").write_text("part")
    done = run(tmp_path, PROGRAMS / "train.py", "6", "train")
    assert os.listdir(tmp_path) == ["run.memprof"] and "replaces the earlier" in done.stderr
