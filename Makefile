PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Pinned for development only. The package itself accepts a wide range.
TORCH := torch==2.13.0

.PHONY: test quick lint demo bench clean

test: $(VENV)/.trainers  ## Every test, those with real trainers too
	$(BIN)/pytest -n 2 --dist worksteal -m "not guest"
	$(BIN)/pytest -n 2 --dist loadfile -m guest tests/service

quick: $(VENV)/.dev  ## The tests for everyday use
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

lint: $(VENV)/.trainers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.dev  ## Train a small network under the daemon
	$(BIN)/python examples/demo.py

bench: $(VENV)/.trainers
	$(BIN)/python benchmarks/averaging.py
	$(BIN)/python benchmarks/watching.py

$(VENV)/.dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) -e ".[dev,plot]"
	touch $@

$(VENV)/.trainers: $(VENV)/.dev
	$(BIN)/pip install --quiet $(TORCH) -e ".[keras,plot,trainers]"
	touch $@

clean:
	rm -rf $(VENV) build dist
