PYTHON ?= python3
UV = .venv/bin/uv
SYNC = $(UV) sync --locked --inexact
PYTEST = pytest -q -n 2 --dist worksteal
# Else every process that a test starts would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-quick test-lowest test-spawn lint lock gpu-report scoreboard

demo: .venv/.core
	.venv/bin/maskwright demo --out runs/demo --overwrite

docs: .venv/.dev
	.venv/bin/mkdocs build

test: .venv/.dev
	.venv/bin/$(PYTEST)

test-quick: .venv/.dev
	.venv/bin/$(PYTEST) -m "not slow"

# Each dependency that pyproject.toml names is at its lower bound. The test tools then have to fit those.
test-lowest: $(UV)
	$(UV) venv --clear --python .venv/bin/python .venv-lowest
	$(UV) pip install --python .venv-lowest --resolution lowest-direct -e ".[click,geo,onnx,slides,volumes]"
	$(UV) pip freeze --python .venv-lowest --exclude-editable > .venv-lowest/lowest.txt
	$(UV) pip install --python .venv-lowest --constraints .venv-lowest/lowest.txt -e ".[dev]"
	.venv-lowest/bin/$(PYTEST) -m "not slow or lowest"

test-spawn: .venv/.dev
	MASKWRIGHT_TEST_START_METHOD=spawn .venv/bin/$(PYTEST)

gpu-report: .venv/.core
	$(UV) pip install --quiet --python .venv pytest hypothesis
	.venv/bin/python benchmarks/gpu.py

scoreboard: .venv/.dev
	.venv/bin/python benchmarks/scoreboard.py "$(DATA)" "$(COMMIT)"

lint: .venv/.dev node_modules/.package-lock.json
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	npm run --silent lint

lock: $(UV)
	$(UV) lock

$(UV):
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv==0.14.0

.venv/.core: pyproject.toml uv.lock | $(UV)
	$(SYNC)
	touch $@

.venv/.dev: pyproject.toml uv.lock | $(UV)
	$(SYNC) --extra dev
	touch $@

node_modules/.package-lock.json: package-lock.json
	npm ci
