PYTHON ?= python3

.PHONY: demo docs test test-spawn lint test-gpu benchmark-gpu

demo: .venv/.installed
	.venv/bin/maskwright demo --out runs/demo --overwrite

docs: .venv/.installed
	.venv/bin/mkdocs build

test: .venv/.installed
	.venv/bin/pytest -q -n 2 --dist worksteal

test-spawn: .venv/.installed
	MASKWRIGHT_TEST_START_METHOD=spawn .venv/bin/pytest -q -n 2 --dist worksteal

test-gpu: .venv/.installed
	.venv/bin/pytest -q tests/kit/test_accelerator.py tests/training/test_gpu.py

benchmark-gpu: .venv/.installed
	.venv/bin/python benchmarks/accuracy.py "$(DATA)" --device cuda --minutes 1 --baseline-minutes 1 --seeds 1 --out runs/benchmark-gpu

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install $(PIP_FLAGS) -e ".[dev]"
	touch $@
