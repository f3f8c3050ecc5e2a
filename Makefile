# Each target sets up what it needs in .venv. Only Python 3.11+ and a C++ compiler must be there already.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PINS ?= -c constraints.txt
ONLY ?=

.PHONY: run-all test test-library lab lint notebooks wheel-check bench chaos opinfo gpu-check clean

run-all: $(VENV)/.notebooks  ## execute the notebooks into build/notebooks; ONLY=04 picks one
	$(BIN)/devsafe run-all $(addprefix --only ,$(ONLY))

test: $(VENV)/.dev
	$(BIN)/python -m devsafe.sim.build
	$(BIN)/pytest -q -n 2 --dist loadfile
	$(BIN)/pytest -q -n 2 --dist loadfile tests/device --devsafe-sim=cuda:4

test-library: $(VENV)/.dev  ## the tests that need no compiler and no Linux
	$(BIN)/pytest -q tests/library

lab: $(VENV)/.notebooks
	$(BIN)/jupyter lab notebooks

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --follow-imports skip devsafe/_shared_memory.py
	$(BIN)/mypy --platform win32 --follow-imports skip devsafe/_shared_memory.py

notebooks: run-all  ## refresh the committed outputs and data/results
	PYTHONPATH=notebooks $(BIN)/python -m casebook.refresh $(ONLY)

wheel-check: $(VENV)/.notebooks  ## build the wheel and use it outside the checkout
	$(BIN)/python -m tests.product.wheel

bench: $(VENV)/.dev  ## rewrites data/benchmarks
	for name in weights move load simulator sanitizer; do $(BIN)/python -m benchmarks.$$name || exit; done

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.library.chaos --versions 10000 --faults 100

opinfo: $(VENV)/.dev  ## every operator of torch's database, simulated against the CPU
	$(BIN)/python -m tests.sim.opinfo --out data/opinfo.json

gpu-check:  ## on a real card, with the torch, safetensors and pytest of $(PYTHON); rewrites data/hardware
	$(PYTHON) -m benchmarks.gpu_check

clean:
	rm -rf build dist

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.notebooks $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install $(PINS) -e ".[$*]"
	touch $@ $(VENV)/.notebooks
