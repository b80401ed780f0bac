import runpy

import pytest

from memprof.recording.script.exits import Progress, failure_name, skipped_work

EARLY = Progress(has_all_steps=False, has_all_updates=False, has_trained=True)
ONLY_PASSES = Progress(has_all_steps=True, has_all_updates=False, has_trained=False)
TRAINED = Progress(has_all_steps=True, has_all_updates=True, has_trained=True)
ALWAYS, NEVER, UNLESS_TRAINED = {EARLY, ONLY_PASSES, TRAINED}, set(), {EARLY, ONLY_PASSES}
PREAMBLE = """
import logging, sys, threading, torch
model = torch.nn.Linear(1, 1)
def stop(*_): sys.exit(0)
def step(): model(torch.ones(1)).backward()
def work():
 for _ in range(9): step()
@torch.no_grad()
def score(net, batches): return [net(each) for each in batches]
def report(): logging.getLogger().info("done"); print(", ".join("ab")); report()
class Job:
 def go(self): work()
"""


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


def exit_of(folder, source):
    path = folder / "train.py"
    path.write_text(PREAMBLE + source)
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(str(path))
    return caught.value


@pytest.mark.parametrize(
    ("source", "skips_when"),
    [
        ("stop()\nwork()", ALWAYS),
        ("def main():\n if True: stop()\n work()\nsys.exit(main())", ALWAYS),
        ("stop()\nscore(model, [])", ALWAYS),
        ("stop()\nmodel(torch.ones(1))", ALWAYS),
        ("stop()\nfrom elsewhere import launch\nlaunch()", ALWAYS),
        ("stop()\ntrainer.fit(model)", ALWAYS),
        ("stop()\nthreading.Thread(target=work).start()", ALWAYS),
        ("job = Job()\nstop()\njob.go()", ALWAYS),
        ("score(model, stop())", ALWAYS),
        ("if stop(): work()", ALWAYS),
        ("try: stop()\nexcept KeyError: pass\nelse: work()", ALWAYS),
        ("for _ in 'ab': stop()\nscore(model, [])", ALWAYS),
        ("def main(): {}[0]; work()\ntry: main()\nexcept KeyError: stop()", ALWAYS),
        ("stop()\ntorch.save(model.state_dict(), 'file')", UNLESS_TRAINED),
        ("for _ in 'ab':\n stop()\n step()", UNLESS_TRAINED),
        ("for _ in 'ab':\n if False: step()\n else: stop()", UNLESS_TRAINED),
        ("while True:\n if True: stop()\n model(torch.ones(1))", {EARLY}),
        ("def main():\n for _ in 'ab': stop()\nmain()", {EARLY}),
        ("[stop() for _ in 'ab']", {EARLY}),
        ("work()\nstop()", NEVER),
        ("for _ in 'ab': pass\nelse: stop()", NEVER),
        ("def main(): work()\nsys.exit(main())", NEVER),
        ("def main(): stop()\nmain()\ndef other(): work()", NEVER),
        ("if True: stop()\nelse: work()", NEVER),
        ("stop() if True else work()", NEVER),
        ("try: stop()\nexcept KeyError: work()", NEVER),
        ("def main():\n if True: stop(); return\n work()\nmain()", NEVER),
        ("def main():\n if True: return stop()\n work()\nmain()", NEVER),
        ("if True: stop()\nreport()\nfor each in 'ab': print(each)\nsys.exit(1)", NEVER),
    ],
)
def test_whether_an_exit_skips_work(tmp_path, source, skips_when):
    error = exit_of(tmp_path, source)
    assert {each for each in ALWAYS if skipped_work(error, each)} == skips_when


def test_an_exit_inside_a_trainer_that_has_not_trained(tmp_path, monkeypatch):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "some_trainer.py").write_text("def fit(callback):\n callback()")
    monkeypatch.syspath_prepend(library)
    error = exit_of(tmp_path, "import some_trainer\nsome_trainer.fit(stop)")
    assert skipped_work(error, ONLY_PASSES) == "some_trainer.py:2"
    assert skipped_work(error, TRAINED) is None
