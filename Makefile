PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
WORKERS ?= 2

.PHONY: demo test lint docs install warm

demo: $(VENV)/.runtime  ## Compares the solvers on MLPerf DLRM, and trains the plan's scaled-down twin for a few steps
	$(BIN)/optplan compare --example mlperf-dlrm --time-limit 5 -o $(VENV)/demo-plan.json
	@printf '\nThose times are modelled for eight GPUs. Now the best plan trains here, cut down to two CPU ranks.\n\n'
	$(BIN)/optplan bench --plan $(VENV)/demo-plan.json

# Idle threads must sleep, or they spin on the core that the other worker needs.
test: install warm
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(PYTEST_FLAGS)

warm: $(VENV)/.runtime  ## Fills numba's cache, so that the search is compiled once and not by each worker
	$(BIN)/python -c 'from optplan.solvers.warm_up import warm_up; warm_up("greedy")'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install  ## Builds the manual into site/, and fails on a broken link
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

install: $(VENV)/.development

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable ".[cpu]"
	touch $@

# TorchRec requires the CUDA build of FBGEMM, which would overwrite the CPU one, so its needs are listed by hand.
$(VENV)/.development: $(VENV)/.runtime
	$(PIP) --editable ".[cpu,dev,docs,notebooks]" tensordict torchmetrics==1.0.3 tqdm pyre-extensions
	$(PIP) --no-deps torchrec==1.8.0
	touch $@
