PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test lint benchmarks

# Compares NeuralUCB with LinUCB. For a file of your own: make run ARGS="data.csv --label y"
ARGS ?= square
run: $(VENV)/.cli
	$(BIN)/neuralucb run --out results $(ARGS)

# Runs the tests. TESTS=--all adds the long runs, and the other cases where a test repeats for several agents.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --dist loadfile --no-loadscope-reorder $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs what `python -m benchmarks.speed`, `.regret` and `.paper` need.
benchmarks: $(VENV)/.benchmarks

$(VENV)/.cli $(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml
	@echo "Installing JAX and the other packages into $(VENV). This takes a minute or two, the first time only."
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
