"""An isolated program sees its own writes, and changes no file."""

import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from tests.support import MIB, ROOT
from tests.support.isolation import CONTAINER, ISOLATED, contents, isolated, needs_linux
from tests.support.scripts import PROGRAMS, python

pytestmark = needs_linux
EACH_WAY = pytest.mark.parametrize(
    "forbidden", ["", "unshare", "landlock"], ids=["anywhere", "with Landlock", "with unshare"]
)


@pytest.fixture
def run(tmp_path):
    """The folder of a finished run."""
    folder = tmp_path / "run"
    for name in ("my run/best.pt", "home/run/best.pt", "old/a/1.pt", "old/a/2.pt", "old/log"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("real")
    for name in ("log.csv", "array.bin", "last.pt"):
        (folder / name).write_text("real")
    with closing(sqlite3.connect(folder / "runs.db")) as database, database:
        database.execute("create table runs as select 0.12 as loss")
    return folder


@EACH_WAY
def test_python_libraries_and_child_processes_change_only_their_own_view(run, forbidden):
    code = """
        import mmap, os, sqlite3, subprocess
        with open("log.csv", "a") as log: log.write(" and more")
        with open("array.bin", "r+b") as file: mmap.mmap(file.fileno(), 0)[:] = b"ones"
        with sqlite3.connect("runs.db") as database:
            database.execute("pragma journal_mode = wal")
            database.execute("update runs set loss = 1")
        subprocess.run(["rm", "-rf", "my run"], check=True)
        os.system("rm -r ~/run; find old -name '*.pt' -delete; mv last.pt old; echo new > last.pt")
        print(*database.execute("select * from runs"), flush=True)
        database.close()
        os.system("cat log.csv array.bin old/last.pt last.pt; find . -type f | sort")
        """
    before = contents(run)
    found = isolated(run, code, forbidden, HOME=str(run / "home"))
    assert contents(run) == before
    assert found.output.splitlines() == [
        "(1,)",
        "real and moreonesrealnew",
        *("./array.bin", "./last.pt", "./log.csv", "./old/last.pt", "./old/log", "./runs.db"),
    ]
    assert found.changes == [1, 4, 4]


@EACH_WAY
def test_a_path_that_is_not_redirected_is_refused_by_the_kernel(run, forbidden):
    code = """
        import os
        file = os.open("log.csv", os.O_RDONLY)
        for change in (
            lambda: open(f"/proc/self/fd/{file}", "w"),
            lambda: open("/proc/self/cwd/new", "w"),
            lambda: os.remove("/proc/self/cwd/last.pt"),
            lambda: os.truncate("/proc/self/cwd/last.pt", 0),
            lambda: os.rename("/proc/self/cwd/old", "/proc/self/cwd/older"),
        ):
            try: change()
            except OSError: print("refused")
        os.fchmod(file, 0o600); os.utime(file); os.chmod("/proc/self/cwd/last.pt", 0o600)
        """
    before = contents(run)
    assert isolated(run, code, forbidden).output.split() == ["refused"] * 5
    assert contents(run) == before


@pytest.mark.parametrize("forbidden", ["unshare,landlock", "ptrace"])
def test_without_isolation_the_script_is_not_started(tmp_path, forbidden):
    (tmp_path / "a.py").write_text("print('started')")
    done = python(tmp_path, CONTAINER, forbidden, "-m", "memprof", "simulate", "--gpu=L4", "a.py")
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (2, "", ["a.py"])
    assert "--allow-writes" in done.stderr and "not started" in done.stderr


def test_allow_writes_runs_anywhere_and_writes(tmp_path):
    code = "import torch; torch.save(torch.ones(3, device='cuda'), 'ones.pt')"
    (tmp_path / "a.py").write_text(code)
    command = "-m", "memprof", "simulate", "--gpu=L4", "--allow-writes", "a.py"
    done = python(tmp_path, CONTAINER, "unshare,landlock,ptrace", *command)
    assert done.returncode == 0 and "would have changed" not in done.stdout
    assert sorted(os.listdir(tmp_path)) == ["a.py", "ones.pt", "simulated.memprof"]


def _make_tree(folder, choose, depth=0):
    folder.mkdir(parents=True)
    for name in "abc":
        kind = choose.choice(["file", "file", "link", "nothing"] + ["folder"] * (4 - 2 * depth))
        if kind == "folder":
            _make_tree(folder / name, choose, depth + 1)
        elif kind == "link":
            (folder / name).symlink_to(choose.choice(["a", "b", "c/a"]))
        elif kind == "file":
            (folder / name).write_text(f"real {choose.random()}")


def test_random_calls_give_what_the_real_file_system_gives(tmp_path):
    for seed in range(150):
        _make_tree(tmp_path / "isolated" / str(seed), random.Random(seed))
    shutil.copytree(tmp_path / "isolated", tmp_path / "real", symlinks=True)
    program, before = PROGRAMS / "simulate" / "random_calls.py", contents(tmp_path / "isolated")
    real, found = python(tmp_path / "real", program), isolated(tmp_path / "isolated", program)
    assert real.returncode == 0 and found.output.splitlines() == real.stdout.splitlines()
    assert contents(tmp_path / "isolated") == before
    old, new = (
        {path for path, (content, *_) in each.items() if content is not False}
        for each in (before, contents(tmp_path / "real"))
    )
    created, _, removed = found.changes
    assert (created, removed) == (len(new - old), len(old - new))


def test_zeros_take_no_disk_space_and_read_back(tmp_path):
    code = """
        import numpy, safetensors.numpy, shutil
        weights = numpy.zeros(64 << 20, "u1")
        weights[[0, 5_000_000, -1]] = 1, 2, 3
        numpy.save("a.npy", weights)
        safetensors.numpy.save_file({"w": weights}, "b.safetensors")
        with open("c.bin", "wb") as file:
            file.write(b"9" * 3_000_000); file.seek(0); file.write(weights)
        shutil.copy("a.npy", "d.npy")
        read = numpy.load("a.npy"), numpy.load("d.npy"), numpy.fromfile("c.bin", "u1")
        assert all((each == weights).all() for each in read)
        assert (safetensors.numpy.load_file("b.safetensors")["w"] == weights).all()
        """
    found = isolated(tmp_path, code)
    assert found.changes == [4, 0, 0] and found.disk < 16 * MIB


def test_reading_zeros_back_takes_no_memory(tmp_path):
    code = """
        import numpy, re
        weights = numpy.zeros(1 << 29, "u1")
        weights[[5, 1 << 27, -1]] = 1, 2, 3
        weights.tofile("a.bin")
        read = numpy.fromfile("a.bin", "u1")
        print(*read.nonzero()[0], re.findall("VmHWM:(.*)kB", open("/proc/self/status").read())[0])
        used = bytearray(b"9" * (1 << 23))
        open("a.bin", "rb").readinto(used)
        assert sum(used) == 1
        """
    *places, resident = map(int, isolated(tmp_path, code).output.split())
    assert places == [5, 1 << 27, (1 << 29) - 1] and resident * 1024 < 256 * MIB


def test_workers_share_memory_and_talk_to_each_other(tmp_path):
    code = """
        import multiprocessing, socket, tempfile
        from multiprocessing.shared_memory import SharedMemory
        def fill(name): (own := SharedMemory(name)).buf[0] = 7
        memory = SharedMemory(create=True, size=8)
        with multiprocessing.get_context("fork").Pool(2) as pool: pool.map(fill, [memory.name])
        with multiprocessing.Manager() as manager: shared = list(manager.list([memory.buf[0]]))
        memory.unlink()
        server = socket.create_server(("127.0.0.1", 0))
        socket.create_connection(server.getsockname()).sendall(b"own")
        print(shared, server.accept()[0].recv(9), tempfile.TemporaryFile().write(b"12"))
        """
    found = isolated(tmp_path, code)
    assert (found.output, found.withheld) == ("[7] b'own' 2\n", False)


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_leaves_no_scratch_files_and_no_processes(tmp_path, ending):
    code = """import os, subprocess, time
open("big", "w").write("x" * 999)
print(os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
time.sleep(600)"""
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(
        [sys.executable, ISOLATED, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in (1, 2)],
    ) as process:
        assert len(process.stdout.readline().split()) == 2 and list(scratch.rglob("big"))
        process.send_signal(signal.Signals[ending])
        process.communicate(timeout=120)  # every process that holds the pipe has ended
    deadline = time.monotonic() + 120 * (ending == "SIGKILL")
    while os.listdir(scratch) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert os.listdir(tmp_path) == ["scratch"] and not os.listdir(scratch)
