# Each target sets up what it needs in .venv. Only Python 3.11+ and a C++ compiler must be there already.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PINS ?= -c constraints.txt
ONLY ?=
TORCH ?= 2.9.1
SYSTEM := $(if $(filter Windows_NT,$(OS)),Windows,$(shell uname -s))

# Without cached bytecode, each of the tests' and notebooks' processes would compile devsafe again.
unexport PYTHONDONTWRITEBYTECODE

# Before anything is installed. The first goal is the default.
ON_THE_SIMULATOR := run-all lab notebooks test test-host test-device test-feature wheel-check bench opinfo stacks notebook-variants gpu-rehearsal verl-check sglang-check
ifneq ($(SYSTEM),Linux)
ifneq ($(filter $(ON_THE_SIMULATOR),$(or $(MAKECMDGOALS),run-all)),)
$(info This runs on the GPU simulator, which needs Linux. The library itself works here: `pip install .` and `make test-library`.)
ifeq ($(SYSTEM),Darwin)
$(info On a Mac, use a Linux container or virtual machine, such as:)
$(info docker run --rm -it --shm-size 4g -v "$(CURDIR)":/src -w /src python:3.11 make run-all VENV=/tmp/venv)
else
$(info On Windows, run `wsl --install`. In that Linux, install make, g++ and python3-venv, clone again and run the same command.)
endif
$(info The notebooks in notebooks/ hold their outputs, so you can also just read them.)
$(error Linux is needed)
endif
endif

.PHONY: run-all test test-host test-device test-feature test-library test-torch test-wine lab site lint notebooks wheel-check bench chaos opinfo stacks gpu-check gpu-rehearsal clean

run-all: $(VENV)/.notebooks  ## execute the notebooks into build/notebooks; ONLY=04 picks one
	$(BIN)/devsafe run-all $(addprefix --only ,$(ONLY))

# tests/device runs in one process: workers would share the GPUs, whose free memory some tests measure.
test: $(VENV)/.dev
	$(BIN)/python -m devsafe.sim.build
	$(MAKE) --no-print-directory -j2 --output-sync test-host test-device

# One worker more than CI's cores, since tests spend part of their time waiting for other processes.
test-host: $(VENV)/.dev
	$(BIN)/pytest -q -n 3 --dist loadgroup --no-loadscope-reorder

test-device: $(VENV)/.dev
	$(BIN)/pytest -q tests/device --devsafe-sim=cuda:4

FEATURE_TESTS = $(if $(FEATURE),$(wildcard $(addsuffix /$(FEATURE),tests tests/library tests/sim tests/device)))
FEATURE_ON_DEVICE = $(filter tests/device%,$(FEATURE_TESTS))
FEATURE_ON_HOST = $(filter-out tests/device%,$(FEATURE_TESTS))
test-feature: $(VENV)/.dev  ## FEATURE=weights runs every folder of that name under tests/
	$(if $(FEATURE_TESTS),,$(error Set FEATURE to the name of a folder in tests/ or tests/sim/, such as FEATURE=weights))
	$(if $(FEATURE_ON_HOST),$(BIN)/pytest -q -n 2 --dist loadgroup $(FEATURE_ON_HOST))
	$(if $(FEATURE_ON_DEVICE),$(BIN)/pytest -q $(FEATURE_ON_DEVICE) --devsafe-sim=cuda:4)

test-library: $(VENV)/.test  ## the tests that need no compiler and no Linux
	$(BIN)/pytest -q tests/library

# Each torch gets an environment of its own, with the newest packages that accept it.
TORCH_ENV := build/torch-$(TORCH)
TORCH_TESTS ?= tests/library tests/sanitizer
test-torch: $(TORCH_ENV)/.installed  ## TORCH=2.16.0 picks the release; TORCH_TESTS= gives pytest's arguments
	$(TORCH_ENV)/bin/pytest -q $(TORCH_TESTS)

$(TORCH_ENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(TORCH_ENV)
	$(TORCH_ENV)/bin/python -m pip install "torch==$(TORCH)" -e ".[test]"
	touch $@

WINE_TESTS ?= tests/library
test-wine: build/wine/.installed  ## on Windows' CPython and torch; docs/contributing.md lists what it needs
	bash tests/wine/python.sh -m pytest -q $(WINE_TESTS)

build/wine/.installed: pyproject.toml constraints.txt tests/wine/install.sh
	PYTHON=$(PYTHON) sh tests/wine/install.sh
	touch $@

lab: $(VENV)/.notebooks
	$(BIN)/python -m devsafe.sim.build
	$(BIN)/jupyter lab --notebook-dir . notebooks/00_start_here.ipynb

site: $(VENV)/.site  ## the manual and the notebooks as web pages, in build/site
	$(BIN)/python -m docs.website

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --follow-imports skip devsafe/_ipc
	$(BIN)/mypy --platform win32 --follow-imports skip devsafe/_ipc

notebooks: run-all  ## refresh the committed outputs and data/results
	PYTHONPATH=notebooks $(BIN)/python -m casebook.refresh $(ONLY)

wheel-check: $(VENV)/.notebooks  ## build the wheel and use it outside the checkout
	$(BIN)/python -m tests.project.wheel

bench: $(VENV)/.dev  ## rewrites data/benchmarks
	for name in weights sharded bus share fingerprint move load simulator sanitizer operators; do $(BIN)/python -m benchmarks.$$name || exit; done

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.library.weights.chaos --versions 10000 --faults 100

opinfo: $(VENV)/.dev  ## every operator of torch's database, simulated against the CPU
	$(BIN)/python -m tests.sim.simulator.opinfo --out data/opinfo.json

stacks: $(VENV)/.stacks  ## other projects' training stacks, simulated and checked
	$(BIN)/pytest -q tests/stacks/test_stacks.py

STAGES ?=
OUT ?= data/hardware
gpu-check:  ## on a real GPU, with the packages of $(PYTHON); STAGES="weights load" picks some, and OUT= the folder
	$(PYTHON) -m benchmarks.gpu_check --out "$(OUT)" $(STAGES)

gpu-rehearsal: $(VENV)/.dev  ## the same stages on the simulator, into build/gpu-rehearsal
	$(BIN)/python -m devsafe.sim.build
	$(BIN)/python -m benchmarks.gpu_check --rehearse --limit 900 --out build/gpu-rehearsal $(STAGES)

clean:
	rm -rf build dist

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.notebooks $(VENV)/.test $(VENV)/.site $(VENV)/.dev $(VENV)/.stacks: $(VENV)/.%: pyproject.toml constraints.txt $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install $(PINS) -e ".[$*]"
	touch $@ $(if $(filter dev,$*),$(VENV)/.notebooks $(VENV)/.site $(VENV)/.test)

VLLM ?= 0.35.0
VLLM_ENV := build/vllm
VLLM_PYTEST := $(VLLM_ENV)/bin/python -m pytest -q --timeout 600 --confcutdir tests/vllm tests/vllm
VLLM_OFFLINE := PYTHONPATH=$(CURDIR)/$(VLLM_ENV)-$(VLLM) VLLM_CACHE_ROOT=$(CURDIR)/$(VLLM_ENV)-cache sh tests/offline.sh

.PHONY: vllm-check
vllm-check: $(VLLM_ENV)/.installed $(VLLM_ENV)-$(VLLM)/vllm/version.py  ## on vLLM's wheel; VLLM=0.32.0 picks another
	$(VLLM_OFFLINE) $(VLLM_PYTEST)
	$(VLLM_OFFLINE) $(VLLM_PYTEST) --devsafe-sim=cuda:2

$(VLLM_ENV)/.installed: pyproject.toml tests/vllm/requirements.txt
	$(PYTHON) -m venv $(VLLM_ENV)
	$(VLLM_ENV)/bin/python -m pip install -r tests/vllm/requirements.txt -e .
	touch $@

# Each release has a folder of its own, so that they share one torch.
$(VLLM_ENV)-%/vllm/version.py: | $(VLLM_ENV)/.installed
	$(VLLM_ENV)/bin/python -m pip install --no-deps --target $(VLLM_ENV)-$* vllm==$*

# Each release is installed beside .venv, without its dependencies. The checkout comes first, as some bring a `tests`.
.PHONY: verl-check sglang-check
verl-check: $(VENV)/.dev build/verl/.installed  ## the checkpoint engine, in verl's own trainer and workers
	PYTHONPATH=$(CURDIR):$(CURDIR)/build/verl sh tests/offline.sh $(BIN)/pytest -q tests/verl

sglang-check: $(VENV)/.dev build/sglang/.installed  ## the weight loader, through SGLang's own updater
	PYTHONPATH=$(CURDIR):$(CURDIR)/build/sglang sh tests/offline.sh $(BIN)/pytest -q tests/sglang --devsafe-sim=cuda:2

build/verl/.installed: examples/verl_requirements.txt | $(VENV)/.dev
	$(BIN)/python -m pip install --no-deps --upgrade --target $(@D) verl==0.9.1 -r $<
	touch $@

build/sglang/.installed: tests/sglang/requirements.txt | $(VENV)/.dev
	$(BIN)/python -m pip install --no-deps --upgrade --target $(@D) -r $<
	touch $@

.PHONY: notebook-variants
notebook-variants: $(VENV)/.notebooks  ## whole notebooks with other parameters, and their hardware path on a simulated GPU
	$(BIN)/devsafe run-all build/variants --only 01 --only 02 --only 03 -p platform container -p receiver_mask 3,2,1,0 -p path native
	$(BIN)/devsafe run-all build/variants --only 01 --only 02 --only 03 -p platform mac -p peer_access false -p device cuda:2
	$(BIN)/devsafe run-all build/variants --only 01 --only 02 -p release 0.14.0 -p workers 2 -p sglang_release 0.4.4.post3 -p receiver_mask 1
	$(BIN)/devsafe run-all build/variants --only 04 --only 05 -p backend cuda -p seeds [1] -p card_mib 64
	$(BIN)/devsafe run-all build/variants --only 04 --only 05 -p release 0.10.0 -p steps 20 -p late_seed 1 -p noset false -p layers 2 -p card_mib 10
	$(BIN)/devsafe run-all build/variants --only 04 -p verl_release 0.6.0 -p steps 20 -p late_shares [0.0]
	$(BIN)/devsafe run-all build/variants --only 06 -p peer_access true -p late 0 -p steps 5 -p lr 0.02
	$(BIN)/devsafe sim --devices 1 --platform wsl2 -- $(BIN)/devsafe run-all build/variants --only 01 --only 03 -p hardware true
	$(BIN)/devsafe sim --devices 2 -- $(BIN)/devsafe run-all build/variants --only 04 --only 07 -p hardware true -p seeds [0] -p rounds 5
