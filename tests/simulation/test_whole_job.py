"""The verdict covers the whole job. Each expected step is worked out from the script by hand."""

import pytest

import memprof
from memprof.simulation.result_files import ResultFiles
from tests.support import GIB, MIB
from tests.support.jobs import simulate_job

LATE = {
    "after the loop": (100_000, "for i in range(100_000): step()\nevaluate()"),
    "every n steps": (
        30_001,
        """
        for i in range(100_000):
            step()
            if i % 100 == 0: print(i)
            if i and i % 30_000 == 0: evaluate()
        """,
    ),
    "nested and delayed": (
        36_000,
        """
        def every(n, steps): return n % steps == 0
        def main():
            n = 0
            while n < 100_000:
                step(); n = n + 1
                if every(n, 100):
                    if every(n, 4000) and n >= 35_500: evaluate()
        main()
        """,
    ),
    "a counter across epochs": (
        77_777,
        """
        class Run:
            def __init__(self): self.state = {"done": 0}; self.steps = 0
            def epoch(self, loader):
                for _ in loader:
                    step(); self.steps += 1
                    if self.steps == 77_777: evaluate()
        run, loader = Run(), DataLoader(torch.zeros(500, 2))
        for epoch in range(1000): run.epoch(loader)
        """,
    ),
    "a milestone": (
        7001,
        """
        for i in range(9000):
            step()
            if i in (50, 600, 7000): evaluate(8 if i < 7000 else HUGE)
        """,
    ),
    "a scheduler's count": (
        40_000,
        """
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10**9)
        for _ in range(50_000):
            step(); scheduler.step()
            if scheduler.last_epoch % 40_000 == 0: evaluate()
        """,
    ),
    "by the clock": (
        pytest.approx(1780, abs=30),
        """
        last = time.time()
        for _ in range(50_000):
            step()
            if time.time() - last > 1800: evaluate(); last = time.time()
        """,
    ),
    "while accumulating": (
        1500,
        """
        done = 0
        for i, x in enumerate(DataLoader(torch.zeros(8000, 16))):
            model(x.cuda()).sum().backward()
            if (i + 1) % 4 == 0:
                optimizer.step(); optimizer.zero_grad(); done += 1
                if done % 1500 == 0: evaluate()
        """,
    ),
    "a long batch in a loader": (
        900,
        """
        rows = [HUGE if i == 900 else 64 for i in range(1000)]
        batches = iter(DataLoader(rows, collate_fn=lambda n: {"x": torch.empty(n[0], 16)}))
        for _ in range(1000): step(len(next(batches).pop("x")))
        """,
    ),
    "a long batch without a loader": (
        1234,
        """
        rows = [HUGE if i == 1234 else 64 for i in range(2000)]
        for i in range(2000):
            try: step(rows[i])
            except: sys.exit("this must not be reached")
        """,
    ),
    "a long micro-batch": (
        700,
        """
        rows = iter([HUGE if i == 700 * 3 + 1 else 64 for i in range(3000)])
        for i in range(1000):
            for _ in range(3): model(batch(next(rows))).sum().backward()
            optimizer.step(); optimizer.zero_grad()
        """,
    ),
    "a long batch while accumulating": (
        100,
        """
        rows = [HUGE if i == 402 else 64 for i in range(1000)]
        for i, x in enumerate(DataLoader(rows, collate_fn=lambda n: torch.empty(n[0], 16))):
            model(x.cuda()).sum().backward()
            if i % 4 == 3: optimizer.step(); optimizer.zero_grad()
        """,
    ),
    "in an endless loop": (
        250_000,
        """
        for i in itertools.count(1):
            step()
            if i % 250_000 == 0: evaluate()
        """,
    ),
    "in the last fold": (
        250,
        """
        for rows in [8, 8, 8, 8, 8, HUGE, 8]:
            for _ in range(50): step(rows)
        """,
    ),
}


@pytest.mark.parametrize(("step", "code"), LATE.values(), ids=LATE)
def test_what_comes_late_is_reached(tmp_path, step, code):
    verdict = simulate_job(tmp_path, code)
    assert not verdict.fits and verdict.allocated > 32 * GIB
    assert verdict.shortfall.step == step


def test_skipping_leaves_counters_and_lists_as_a_whole_run_would(tmp_path):
    code = """
        def train():
            seen, losses, totals = 0, [], {"tokens": 0}
            for epoch in range(40):
                for x in DataLoader(torch.zeros(300, 2), batch_size=3):
                    step(); seen += len(x); losses.append(1.0); totals["tokens"] += 7
                if epoch == 99: evaluate()
            return seen, len(losses), totals["tokens"]
        assert train() == (12_000, 4000, 28_000)
        """
    verdict = simulate_job(tmp_path, code)
    assert verdict.fits and verdict.not_reached == ()
    assert verdict.extent.startswith("all 4,000 steps (") and verdict.allocated < 64 * MIB


@pytest.mark.parametrize(
    ("keeping", "per_step"),
    [
        ("kept.append(step(32))", MIB),
        ("kept.append(step(32)); last = step(random.randint(1, 999))", MIB / 2),
        ("output = step(3200)\n    if i % 100 == 0: kept.append(output)", MIB),
    ],
    ids=["steadily", "among batches that vary", "now and then"],
)
def test_a_slow_leak_fills_the_card_at_its_step(tmp_path, keeping, per_step):
    verdict = simulate_job(tmp_path, f"kept = []\nfor i in range(100_000):\n    {keeping}")
    assert not verdict.fits
    assert verdict.shortfall.step == pytest.approx(verdict.usable / per_step, rel=0.02)


@pytest.mark.parametrize(
    ("code", "most"),
    [
        ("kept = []\nfor i in range(9000): kept.append(step(32))", 9000),
        ("kept = deque(maxlen=5000)\nfor i in range(10**6): kept.append(step(32))", 5000),
        (
            "for epoch in range(500):\n    kept = []\n"
            "    for i in range(3000): kept.append(step(32))",
            3000,
        ),
        (
            "class Replay:\n    def __init__(self): self.rows, self.at = [], 0\n"
            "    def push(self, row):\n"
            "        if len(self.rows) < 9000: self.rows.append(None)\n"
            "        self.rows[self.at] = row; self.at = (self.at + 1) % 9000\n"
            "replay = Replay()\nfor i in range(10**5): replay.push(batch(1 << 14)); step(8)",
            9000,
        ),
    ],
    ids=["the job ends first", "a bounded buffer", "cleared each epoch", "a ring buffer"],
)
def test_growth_that_stops_in_time_fits(tmp_path, code, most):
    verdict = simulate_job(tmp_path, code)
    assert verdict.fits and verdict.allocated == pytest.approx(most * MIB, rel=0.02)
    assert memprof.load(tmp_path / "result.memprof").peak().bytes > most * MIB / 1.5


@pytest.mark.parametrize(
    ("every", "kept", "size"), [(500, "evaluate(3200)", 100 * MIB), (50, "output", 10 * MIB)]
)
def test_a_periodic_leak_counts_in_every_epoch(tmp_path, every, kept, size):
    code = f"""
        kept, done, loader = [], 0, DataLoader(torch.zeros(1000, 2))
        for epoch in range(100):
            for _ in loader:
                output = step(320)
                if done % {every} == 0: kept.append({kept})
                done += 1
        """
    verdict = simulate_job(tmp_path, code)
    assert verdict.extent.startswith("all 100,000 steps")
    assert verdict.allocated == pytest.approx(100_000 / every * size, rel=0.02)


def test_a_tensor_that_is_joined_in_each_step_needs_twice_its_final_size(tmp_path):
    code = """
        joined = evaluate(1)
        for _ in DataLoader(torch.zeros(300, 2)): joined = torch.cat([joined, evaluate(3217)])
        """
    verdict = simulate_job(tmp_path, code, trains=False)
    assert verdict.allocated == pytest.approx(2 * 300 * 3217 * 8192 * 4, rel=0.02)


def test_an_input_that_grows_is_followed_to_its_limit(tmp_path):
    code = """
        tokens = batch(1)
        for _ in range(1000):
            context = tokens if tokens.size(0) <= 100 else tokens[-100:]
            with torch.no_grad(): model(context.repeat(1000, 1))
            tokens = torch.cat([tokens, batch(1)])
        """
    verdict = simulate_job(tmp_path, code, trains=False)
    assert verdict.allocated == pytest.approx(100 * 1000 * 8192 * 4, rel=0.02)
    assert not verdict.not_reached


@pytest.mark.parametrize(
    ("tokens", "is_reached"), [(120, True), pytest.param(10**8, False, marks=pytest.mark.thorough)]
)
def test_an_input_that_grows_to_the_end_is_followed_if_there_is_time(tmp_path, tokens, is_reached):
    code = f"""
        tokens = batch(1)
        for _ in range({tokens}):
            with torch.no_grad(): model(tokens.repeat(40, 1))
            tokens = torch.cat([tokens, batch(1)])
        """
    verdict = simulate_job(tmp_path, code, trains=False)
    assert (verdict.allocated == pytest.approx(tokens * 40 * 8192 * 4, abs=10 * MIB)) == is_reached
    assert any("longer inputs" in each for each in verdict.not_reached) != is_reached


def test_a_script_without_threads_is_not_said_to_have_any(tmp_path):
    simulate_job(tmp_path, "for _ in range(20): evaluate(8)", trains=False)
    profile = memprof.load(ResultFiles(str(tmp_path)).result)
    assert profile.notes and not any("thread" in note for note in profile.notes)


@pytest.mark.parametrize("swaps", [False, True])
def test_the_peak_of_a_long_load_has_its_size_and_its_holder(tmp_path, swaps):
    """Scans become rare as their cost adds up, but never keep naming what has been freed."""
    code = f"""
        small = [batch(1) for _ in range(2000)]
        loaded = [None] * 100
        for at in range(100): loaded[at] = batch(1 << 20)
        if {swaps}:
            del loaded; merged = [None] * 110
            for at in range(110): merged[at] = batch(1 << 20)
        loaded = merged = None
        for _ in range(4): evaluate(8)
        """
    verdict = simulate_job(tmp_path, code, trains=False)
    profile = memprof.load(ResultFiles(str(tmp_path)).result)
    assert profile.peak().bytes == pytest.approx(verdict.allocated, rel=1 / 50)
    held = profile.peak().by("holder")
    assert held["merged[*]" if swaps else "loaded[*]"] > verdict.allocated * 15 / 16


def test_a_checkpoint_in_a_buffer_is_small_and_loads_at_its_size(tmp_path):
    code = """
        import io
        weight, buffer = torch.empty(1 << 28, device="cuda"), io.BytesIO()
        torch.save({"a": weight, "tied": weight.detach(), "n": torch.arange(3).cuda()}, buffer)
        assert buffer.tell() < 1 << 16
        buffer.seek(0); on_host = torch.load(buffer, map_location="cpu")
        assert on_host["a"].shape == weight.shape and on_host["n"].tolist() == [0, 1, 2]
        buffer.seek(0); again = torch.load(buffer)
        """
    verdict = simulate_job(tmp_path, code, trains=False)
    assert verdict.allocated == pytest.approx(2 * GIB, rel=0.01) and not verdict.not_reached


@pytest.mark.thorough
def test_results_of_a_long_evaluation_are_joined_at_their_full_size(tmp_path):
    code = """
        results = []
        for _ in range(3000): results.append(evaluate(128))
        torch.cat(results)
        """
    verdict = simulate_job(tmp_path, code, trains=False)
    assert verdict.allocated == pytest.approx(2 * 3000 * 4 * MIB, rel=0.01) and not verdict.fits


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("for epoch in range(10, 10): step()\nevaluate(8)", "resumes a finished run"),
        ("try:\n    open('data.bin'); step()\nexcept OSError: pass", "caught FileNotFoundError"),
        ("try:\n    step(); 1 / 0; step()\nexcept Exception: pass", "caught ZeroDivisionError"),
        ("for i in range(9000): step()\n{}['best']", "--time-limit 0"),
        (
            "for i in range(9):\n    try: model(batch()).view(7).sum().backward()\n"
            "    except Exception: pass\n    optimizer.step()",
            "caught RuntimeError",
        ),
    ],
)
def test_a_script_that_ends_too_soon_has_no_verdict(tmp_path, code, said):
    assert said in simulate_job(tmp_path, code)


def test_a_script_that_ends_before_it_makes_its_optimizer_has_no_verdict(tmp_path):
    code = "if True: sys.exit(0)\nmodel(batch()).sum().backward()"
    assert "before its training had run" in simulate_job(tmp_path, code, trains=False)


@pytest.mark.parametrize(
    ("code", "time_limit", "said"),
    [
        ("for i in range(9000): step()\nevaluate()", 0, "--time-limit 0"),
        ("for i in range(3): step()\ntime.sleep(500)\nevaluate()", 0.1, "--time-limit 0.1"),
        (
            "for i in range(9):\n    try: evaluate(8).view(7); evaluate()\n"
            "    except RuntimeError: pass\n    step()",
            300,
            "caught RuntimeError",
        ),
        ("for i in range(900): step()\nevaluate(8)\n{}['best']", 300, "failed with KeyError"),
        (
            "class Stream(IterableDataset):\n"
            "    def __iter__(self):\n"
            "        while True: yield torch.empty(random.randint(1, 99), 16)\n"
            "for x in DataLoader(Stream()): step(x.shape[1])",
            20,
            "whose sizes vary",
        ),
    ],
)
def test_what_is_not_reached_is_named(tmp_path, code, time_limit, said):
    verdict = simulate_job(tmp_path, code, time_limit)
    assert verdict.fits and said in " ".join(verdict.not_reached)


def test_a_loop_that_only_a_value_ends_is_left_for_what_follows(tmp_path):
    code = "while True:\n    if step().mean() < 0.5: break\nevaluate()"
    verdict = simulate_job(tmp_path, code)
    assert not verdict.fits and "goes on as it began" in verdict.extent


def test_a_slow_leak_in_an_endless_loop_is_followed_until_the_card_is_full(tmp_path):
    verdict = simulate_job(tmp_path, "kept = []\nwhile True: kept.append(step(32))")
    assert verdict.shortfall.step == pytest.approx(verdict.usable / MIB, rel=0.02)
    assert verdict.is_lower_bound and verdict.allocated == pytest.approx(verdict.usable, rel=0.01)


@pytest.mark.parametrize(
    ("kept", "in_each_step", "after_each_epoch", "most"),
    [
        ("[]", "if epoch >= 22 and i % 4 == 0: kept.append(output)", "pass", 18 * 100),
        ("[]", "kept.append(output)", "if epoch % 6 == 5: kept.clear()", 6 * 400),
        ("deque(maxlen=4000)", "kept.append(output)", "pass", 4000),
    ],
    ids=["from a late epoch on", "cleared every few epochs", "bounded beyond the card"],
)
def test_growth_across_epochs(tmp_path, kept, in_each_step, after_each_epoch, most):
    code = f"""
        kept = {kept}
        for epoch in range(40):
            for i in range(400):
                output = step(256)
                {in_each_step}
            {after_each_epoch}
        """
    assert simulate_job(tmp_path, code).allocated == pytest.approx(most * 8 * MIB, rel=0.05)


def test_a_tensor_that_grows_across_epochs_is_named_as_not_reached(tmp_path):
    code = """
        joined = evaluate(1)
        for epoch in range(8):
            for i in range(500): joined = torch.cat([joined, step(64)])
        """
    verdict = simulate_job(tmp_path, code)
    assert verdict.is_lower_bound and "a tensor that grows" in " ".join(verdict.not_reached)


def test_a_prediction_without_cudnns_workspaces_is_a_lower_bound(tmp_path):
    def simulated(size):
        (folder := tmp_path / str(size)).mkdir()
        code = f"""
            layers = [torch.nn.Conv2d(64, 64, 3, 1, 1) for _ in range(4)]
            model = torch.nn.Sequential(*layers).cuda()
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(4):
                model(torch.empty({size}, 64, 256, 256, device="cuda")).sum().backward()
                optimizer.step(); optimizer.zero_grad()
            """
        simulate_job(folder, code, trains=False)
        return memprof.load(ResultFiles(str(folder)).result)

    large, small = simulated(400), simulated(100)
    assert not large.verdict.fits and small.verdict.fits
    assert large.what_if(batch_scale=0.25).peak().bytes < small.peak().bytes
    assert "for a peak of at least" in repr(large.suggest())
    assert "at least" not in repr(small.suggest())
