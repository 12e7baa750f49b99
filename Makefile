# `make bench` and `make test` build .venv first. They need Python 3.11-3.13 and make.
PYTHON ?= python3
# gpu: the official vLLM. cpu: the CPU build.
FLAVOUR ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu || echo cpu)
BIN := .venv/bin
STAMP := $(shell date +%Y%m%d-%H%M%S)
INSTALLED := .venv/.installed-$(FLAVOUR)

.PHONY: bench install test test-fast test-gpu test-latest test-base lint docs perf-gate constraints check-pins

# The machine is checked before anything is downloaded, unless PREFLIGHT=no.
PREFLIGHT ?= yes
bench:
ifneq ($(PREFLIGHT),no)
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -I llm_bench/host/preflight.py $(FLAVOUR) .venv \
		$(if $(filter file,$(origin FLAVOUR)),--detected)
endif
	@$(MAKE) --silent install
	$(BIN)/llm-bench --config-name quickstart output_dir=results/quickstart-$(STAMP) $(ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml scripts/install.sh $(wildcard constraints/*)
	sh scripts/install.sh $(PYTHON) .venv $(FLAVOUR)
	touch $@

.venv-latest/.installed: pyproject.toml scripts/install.sh constraints/gpu.txt
	sh scripts/install.sh $(PYTHON) .venv-latest gpu
	touch $@

# Starting an engine keeps one core busy, so two start at once. The tests that time a server run alone.
TWO_AT_ONCE := --numprocesses 2 --dist loadscope
test: $(INSTALLED)
	$(BIN)/pytest -m "not engine and not simulated and not gpu" $(ARGS)
	$(BIN)/pytest -m "engine and not simulated and not gpu" $(TWO_AT_ONCE) $(ARGS)
	$(BIN)/pytest -m simulated $(TWO_AT_ONCE)

FAST := "not engine and not slow and not simulated and not gpu"
test-fast: $(INSTALLED)
	$(BIN)/pytest -m $(FAST) --numprocesses 2 --dist loadfile $(ARGS)

# The fast tests with no extras installed, on the newest supported Python.
NEWEST_PYTHON ?= python3.13
test-base: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-base
	$(BIN)/uv pip install --quiet --python .venv-base --compile-bytecode --constraints constraints/gpu.txt --group test --editable .
	.venv-base/bin/pytest -m $(FAST) --numprocesses 2 --dist loadfile $(ARGS)

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu $(ARGS)

# The newest official vLLM, on the simulated device.
test-latest: .venv-latest/.installed
	.venv-latest/bin/pytest -m simulated $(TWO_AT_ONCE) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(INSTALLED)
	$(BIN)/python scripts/metric_reference.py > docs/metric-reference.md

# Measures the two values of GATE_KEY in turn, and fails unless the candidate passes. See docs/gate.md.
GATE_CONFIG ?= --config-dir examples --config-name perf_gate
GATE_KEY ?= backend.python
TOLERANCE ?= 5%
BUDGET_S ?= 600
# The most launches per side. By default only the budget limits them.
LAUNCHES ?=
GATE_DIR ?= results/perf-gate-$(STAMP)
CANDIDATE ?= $(BIN)/python
perf-gate: $(INSTALLED)
	$(if $(BASE),,$(error Set BASE to the base's value of $(GATE_KEY), as in: make perf-gate BASE=../base/.venv/bin/python))
	$(BIN)/llm-bench gate "$(GATE_KEY)=$(BASE),$(CANDIDATE)" $(GATE_CONFIG) --tolerance $(TOLERANCE) --budget-s $(BUDGET_S) \
		$(if $(LAUNCHES),"repeat=range($(LAUNCHES))") output_dir=$(GATE_DIR) $(ARGS)

constraints: $(INSTALLED)
	sh scripts/pin.sh

check-pins: $(INSTALLED)
	sh scripts/check_pins.sh
