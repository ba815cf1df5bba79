PYTHON ?= python3
BIN := .venv/bin
TESTS ?= not slow
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: setup tools demo stack bench lint test test-all test-local test-cluster test-gpu lock

setup: .venv/.installed

.venv/.installed: requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cmi needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

tools: .tools/.installed

.tools/.installed:
	@command -v micromamba >/dev/null || { echo "The stack's servers come from conda-forge. Install micromamba, or run make test-local."; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge seaweedfs=4 postgresql docker-compose
	touch $@

demo: setup
	$(BIN)/cmi run

stack: setup tools
	$(BIN)/python -m infra.stack

bench: setup
	$(BIN)/python -m benchmarks.speed

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Side by side, since the cluster's tests spend much of their time waiting.
test:
	$(MAKE) --jobs=2 --output-sync setup tools
	$(MAKE) --jobs=2 --output-sync --keep-going test-local test-cluster lint

test-all:
	$(MAKE) test TESTS=

test-local: setup
	$(BIN)/pytest -m "$(TESTS)"

test-cluster: setup tools
	$(BIN)/python -m infra.stack -- pytest -m "$(TESTS)" tests/cluster

# Needs no Ray. `make test-gpu BIN=DIR` uses the Python of another environment.
test-gpu:
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no GPU.")'
	$(BIN)/python -m pytest tests/cmi/training/test_gpu.py
	$(BIN)/python -m benchmarks.gpu_step

# Needs uv. Keeps the pins that still fit pyproject.toml.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml -o requirements.lock
