PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Pinned for development only. The package itself accepts a wide range.
TORCH := torch==2.13.0

# The daemon's workers run at niceness 10, and would get little time beside tests that ran at 0.
PYTEST := nice -n 9 $(BIN)/pytest
# pip compiles nothing, since few of its modules are ever imported. Those few are compiled once, when they are.
INSTALL := $(BIN)/pip install --quiet --no-compile $(TORCH)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-host test-guest quick lint manual demo bench clean

test: test-host test-guest  ## Every test, those with real trainers too

test-host: $(VENV)/.trainers
	$(PYTEST) -n 2 --dist worksteal -m "not guest"

test-guest: $(VENV)/.trainers
	$(PYTEST) -m guest tests/service

quick: $(VENV)/.dev  ## The tests for everyday use
	$(PYTEST) -n 2 --dist worksteal -m "not slow and not thorough" --hypothesis-profile quick

lint: $(VENV)/.trainers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

manual: $(VENV)/.trainers  ## Write the real output into the manual's transcripts
	CKPTD_REWRITE_MANUAL=1 $(PYTEST) tests/manual

demo: $(VENV)/.dev  ## Train a small network under `ckptd run`
	$(BIN)/python examples/demo.py

bench: $(VENV)/.trainers
	$(BIN)/python benchmarks/averaging.py
	$(BIN)/python benchmarks/averaging_cost.py
	$(BIN)/python benchmarks/sharded.py
	$(BIN)/python benchmarks/merging.py
	$(BIN)/python -m benchmarks.scores
	$(BIN)/python benchmarks/watching.py
	$(BIN)/python benchmarks/watching_speed.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/disk.py

$(VENV)/.dev: pyproject.toml ckptd/averaging/kernel.c
	$(PYTHON) -m venv $(VENV)
	$(INSTALL)
	$(INSTALL) -e ".[dev,plot]"
	touch $@

$(VENV)/.trainers: $(VENV)/.dev
	$(INSTALL) -e ".[keras,orbax,plot,trainers]"
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(VENV)/apart -r tests/formats/apart.txt
	touch $@

clean:
	rm -rf $(VENV) build dist
