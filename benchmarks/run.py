"""`memprof run` beside plain Python, for the whole process. Linux only.

python -m benchmarks.run [SCRIPT ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.common import MIB

SCRIPTS = Path(__file__).with_name("scripts")
# On a busy machine, threads that wait for each other take most of the CPU time.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}


def cost(*command):
    """CPU seconds, peak resident bytes, and the first line printed."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=ENVIRONMENT,
            stdout=output,
            stderr=subprocess.DEVNULL,
        )
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            raise SystemExit(f"{command} exited with {child.returncode}")
        output.seek(0)
        return used.ru_utime + used.ru_stime, used.ru_maxrss * 1024, output.readline()


def beside_python(script, *arguments, repeats=5):
    """The fastest run, plain and under memprof, and the median ratio of a pair's times. Load on
    the machine only adds time, and can add a third to either run of a pair."""
    command = str(Path(script).absolute()), *arguments
    pairs = [(cost(*command), cost("-m", "memprof", "run", *command)) for _ in range(repeats)]
    plain, own = (min(runs) for runs in zip(*pairs, strict=True))
    return plain, own, median(own[0] / plain[0] for plain, own in pairs)


def main():
    names = "preprocessing.py", "generation.py", "postprocessing.py", "late_import.py"
    for script in sys.argv[1:] or [SCRIPTS / name for name in names]:
        (seconds, size, _), (own_seconds, own_size, _), ratio = beside_python(script)
        print(
            f"{Path(script).name:18} {own_seconds:5.1f} s against {seconds:5.1f} s, "
            f"{own_seconds / seconds:.2f}x (median {ratio:.2f}x); "
            f"{own_size / MIB:.0f} MiB against {size / MIB:.0f}, {own_size / size:.2f}x"
        )
    for layers, steps in ((1, 2_000), (1, 50_000), (100, 500)) * (not sys.argv[1:]):
        plain, own, _ = beside_python(SCRIPTS / "steps.py", str(layers), str(steps), repeats=3)
        print(
            f"{steps:6} steps of {layers:3} layers: {float(own[2]):.0f} µs each against "
            f"{float(plain[2]):.0f}; {(own[1] - plain[1]) / MIB:.0f} MiB more"
        )


if __name__ == "__main__":
    main()
