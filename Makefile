PYTHON ?= python3

.PHONY: demo test lint

demo: .venv/.installed
	.venv/bin/maskwright demo --out runs/demo --overwrite

test: .venv/.installed
	.venv/bin/pytest -q -n 2

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -e ".[dev]"
	touch $@
