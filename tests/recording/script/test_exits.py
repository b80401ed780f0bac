import runpy

import pytest

from memprof.recording.script.exits import failure_name, skips_a_loop


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (SystemExit(), None),
        (SystemExit(0), None),
        (SystemExit(False), None),
        (SystemExit(3), "exit status 3"),
        (SystemExit(""), "exit status 1"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
    ],
)
def test_only_status_zero_is_no_failure(error, name):
    assert failure_name(error) == name


@pytest.mark.parametrize(
    ("source", "skips"),
    [
        ("for _ in 'ab':\n stop()", True),
        ("while True:\n if True: stop()", True),
        ("stop()\nfor _ in 'ab': pass", True),
        ("def main():\n for _ in 'ab': stop()\nmain()", True),
        ("for _ in 'ab': pass\nstop()", False),
        ("for _ in 'ab': pass\nelse: stop()", False),
        ("def main():\n for _ in 'ab': pass\nstop(main())", False),
        ("def main(): stop()\nmain()\ndef other():\n for _ in 'ab': pass", False),
    ],
)
def test_an_exit_that_leaves_a_loop_undone(tmp_path, source, skips):
    path = tmp_path / "train.py"
    path.write_text(f"from sys import exit as stop\n{source}")
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(path))
    assert skips_a_loop(caught.value) == skips
