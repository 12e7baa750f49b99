# `make bench` and `make test` build .venv first. They need Python 3.11-3.13 and make.
PYTHON ?= python3
# gpu: the official vLLM. cpu: the CPU build.
FLAVOUR ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu || echo cpu)
BIN := .venv/bin
STAMP := $(shell date +%Y%m%d-%H%M%S)
INSTALLED := .venv/.installed-$(FLAVOUR)

.PHONY: bench install test test-extended test-fast test-gpu test-latest test-base lint docs perf-gate constraints check-pins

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

# Tests wait for much of their time, so more of them run at once than 2 cores would suggest. The timing tests run alone.
# The markers are explained in pyproject.toml.
SEVERAL := --numprocesses 3 --dist worksteal
BY_ENGINE := --dist loadgroup --no-loadscope-reorder
USUAL := not extended and not gpu
test: $(INSTALLED)
	$(BIN)/pytest -m "not timing and not engine and not simulated and $(USUAL)" $(SEVERAL) $(ARGS)
	$(BIN)/pytest -m "timing and not simulated and $(USUAL)" $(ARGS)
	$(BIN)/pytest -m "engine and not timing and not simulated and $(USUAL)" --numprocesses 3 $(BY_ENGINE) $(ARGS)
	$(BIN)/pytest -m "simulated and $(USUAL)" --numprocesses 2 $(BY_ENGINE) $(ARGS)

test-extended: $(INSTALLED)
	$(BIN)/pytest -m "extended and not gpu" --numprocesses 2 $(BY_ENGINE) $(ARGS)

FAST := not engine and not slow and not simulated and $(USUAL)
define fast_tests
$(1)/pytest -m "not timing and $(FAST)" $(SEVERAL) $(ARGS)
$(1)/pytest -m "timing and $(FAST)" $(ARGS)
endef
test-fast: $(INSTALLED)
	$(call fast_tests,$(BIN))

# The fast tests with no extras installed, on the newest supported Python.
NEWEST_PYTHON ?= python3.13
test-base: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-base
	$(BIN)/uv pip install --quiet --python .venv-base --compile-bytecode --constraints constraints/gpu.txt --group test --editable .
	.venv-base/bin/python -m compileall -q llm_bench
	$(call fast_tests,.venv-base/bin)

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu $(ARGS)

# The newest official vLLM, on the simulated device.
test-latest: .venv-latest/.installed
	.venv-latest/bin/pytest -m simulated --numprocesses 2 $(BY_ENGINE) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(INSTALLED)
	$(BIN)/python scripts/metric_reference.py > docs/metric-reference.md
	$(BIN)/python scripts/finding_reference.py > docs/findings.md
	$(BIN)/python scripts/format_reference.py > docs/formats.md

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
