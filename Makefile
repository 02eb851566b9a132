PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CSRC := $(shell find csrc -type f)
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(CSRC)

.PHONY: run test lint gpu-check gpu-tune

run: $(VENV)/with-bench
	$(BIN)/fastheads info
	$(BIN)/fastheads bench --quick --sample-image

# One process for each core, so one thread for each process.
test: $(VENV)/with-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/with-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CSRC) tests/emulator/*.h tests/emulator/*.cpp

# These two use $(PYTHON) as it is, and install nothing.
gpu-check:
	$(PYTHON) bench/gpu_check.py

gpu-tune:
	$(PYTHON) bench/gpu_check.py --tune --json gpu-tune.json

$(VENV)/with-%: $(BUILD_INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[$*]"
	touch $@
