PYTHON ?= python3

.PHONY: demo test thorough lint notebooks benchmarks clean

# Analyses recorded samples. Its environment has no torch.
demo: .venv-demo/.ready
	mkdir -p demo
	.venv-demo/bin/memprof summary data/transformer.memprof > demo/summary.txt
	.venv-demo/bin/memprof plot data/transformer.memprof -o demo/memory.png
	.venv-demo/bin/memprof plot data/transformer.memprof -o demo/report.html
	.venv-demo/bin/memprof summary data/finetune-l4.memprof > demo/simulated.txt
	@cat demo/summary.txt; echo; head -n 2 demo/simulated.txt
	@echo; echo "Wrote demo/summary.txt, demo/simulated.txt, demo/memory.png and demo/report.html"

# Many tests start a process, and some environments forbid those to cache their bytecode.
test: .venv/.ready
	.venv/bin/python -m compileall -q memprof
	.venv/bin/pytest -q -n 2 --dist loadgroup -m "not thorough"

# Slow variants of what `test` covers, which would take it past a quarter of an hour.
thorough: .venv/.ready
	.venv/bin/pytest -q -n 2 -m thorough

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict memprof
	.venv/bin/lint-imports

# Runs the notebooks again and keeps their output.
notebooks: .venv/.ready
	.venv/bin/python -m tests.test_notebooks

benchmarks: .venv/.ready
	for name in speed recording run files older_weights ranks what_if what_if.search simulate; do .venv/bin/python -m benchmarks.$$name || exit; done

.venv-demo/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@

clean:
	rm -rf .venv .venv-demo demo build dist *.egg-info
