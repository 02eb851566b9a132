PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venv-peers
CSRC := $(shell find csrc -type f)
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(CSRC)

.PHONY: run test lint docs wheel test-peers bench-peers gpu-check gpu-tune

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

docs: $(VENV)/with-dev
	$(BIN)/mkdocs build --strict --quiet

# For this Python, with the CUDA module. It uses the OpenMP runtime that torch has loaded: a second
# one would run a second pool of threads.
wheel:
	$(PYTHON) -m venv --clear build/wheel
	build/wheel/bin/pip install build auditwheel patchelf
	FASTHEADS_CUDA=1 build/wheel/bin/python -m build --outdir build/wheel/plain
	PATH="$(abspath build/wheel/bin):$$PATH" auditwheel repair --exclude libgomp.so.1 \
		--wheel-dir dist build/wheel/plain/*.whl

test-peers: $(PEERS)/with-fastheads
	$(PEERS)/bin/pytest -q tests/peers

bench-peers: $(PEERS)/with-fastheads
	$(PEERS)/bin/python bench/mmdet_speed.py bench/results/cpu-mmdet.json

# These two use $(PYTHON) as it is, and install nothing.
gpu-check:
	$(PYTHON) bench/gpu_check.py $(OPTIONS)

gpu-tune:
	$(PYTHON) bench/gpu_check.py --tune --json gpu-tune.json

$(VENV)/with-%: $(BUILD_INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[$*]"
	touch $@

# mmcv compiles against one torch, for about a quarter of an hour. `===` rules out a CPU-only
# torch, beside which PyPI's torchvision does not load.
$(PEERS)/with-mmdet:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install "torch===2.13.0" torchvision==0.28.0 "setuptools<80" wheel ninja numpy pytest timm
	PATH="$(abspath $(PEERS))/bin:$$PATH" MMCV_WITH_OPS=1 pip install --no-build-isolation mmcv==2.1.0
	$(PEERS)/bin/pip install mmdet==3.3.0
	touch $@

$(PEERS)/with-fastheads: $(PEERS)/with-mmdet $(BUILD_INPUTS)
	$(PEERS)/bin/pip install --no-deps -e .
	touch $@
