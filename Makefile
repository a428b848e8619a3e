PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
TRITON := triton==3.7.1
# Without this index, pip on Linux fetches gigabytes of CUDA libraries.
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
ORACLES := tests/learned/oracles
NATIVE_SOURCES := CMakeLists.txt $(wildcard csrc/*/*)

.PHONY: install demo test test-replicas test-triton test-compile gpu-report test-gpu test-oracles test-real test-released test-wheel test-lowest lint

install: .venv/.built

demo: install
	$(BIN)/sooner run HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct \
		--temperature 0 --max-tokens 200 --show-guesses \
		"Write a Python function that merges two sorted lists, and explain how it works."

test: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist loadfile

# Ray runs in a network namespace that has only loopback. Needs Linux, and `ip` from iproute2.
test-replicas: .venv/.ray
	CUDA_VISIBLE_DEVICES= unshare -rn sh -c 'ip link set lo up && exec $(BIN)/pytest -q tests/replicas'

# The GPU back end without a GPU: run in Triton's interpreter, and compiled for four architectures.
test-triton: install build/older/.built
	$(BIN)/pip install -q '$(TRITON)'
	CUDA_VISIBLE_DEVICES= SOONER_OLDER_PACKAGES=build/older $(BIN)/pytest -q -n 2 --dist loadfile tests/gpu

# All specialisations for every architecture, of which test-triton takes a part.
test-compile: install
	$(BIN)/pip install -q '$(TRITON)'
	CUDA_VISIBLE_DEVICES= SOONER_COMPILE_ALL=1 $(BIN)/pytest -q -n 2 --dist loadfile tests/gpu/test_compiling*.py

# These two need only $(PYTHON) with PyTorch's CUDA build, and no network. They build into build/bare.
gpu-report:
	PYTHONPATH=benchmarks $(PYTHON) -m gpu_report $(FLAGS)

test-gpu:
	@$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no GPU; see docs/gpu.md")'
	PYTHONPATH=benchmarks $(PYTHON) -m gpu_report.native
	PYTHONPATH=build/bare/site HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q --continue-on-collection-errors tests/gpu $(FLAGS)

# Compares the learned drafters with the packages that write their files.
test-oracles: install build/oracles/.built
	SOONER_ORACLE_PYTHON=build/oracles/bin/python $(BIN)/pytest -q tests/learned/test_oracles.py tests/train -k "oracles or speculators"

# Real weights of a mixture of experts, against transformers.
test-real: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q tests/real

# The last release's examples, and what it stored.
test-released: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q tests/released

# The wheel is built from the sdist, and installed without extras into an environment of its own.
test-wheel: install build/wheel/.torch
	rm -rf dist
	$(BIN)/python -m build --quiet
	build/wheel/bin/pip uninstall -q -y sooner
	build/wheel/bin/pip install -q '$(TORCH)' dist/*.whl
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q tests/wheel -k "not installed_extras"

# The same tests, with each requirement at its lower bound.
test-lowest: install build/lowest/.built
	build/lowest/bin/pip install -q --only-binary=:all: --no-build-isolation --config-settings=build-dir=build/lowest/native \
		--config-settings=cmake.define.SOONER_VARIANTS=portable \
		-c build/lowest/bounds.txt '.[plot,transformers]'
	@grep '^torch==' build/lowest/bounds.txt
	CUDA_VISIBLE_DEVICES= SOONER_INSTALLED=build/lowest $(BIN)/pytest -q tests/wheel -k "not missing_extra"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/.torch build/oracles/.torch build/wheel/.torch:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --no-index --no-deps '$(TORCH)' 2>/dev/null \
		|| $(@D)/bin/pip install -q --no-deps --retries 1 --index-url $(TORCH_INDEX) '$(TORCH)' \
		|| $(@D)/bin/pip install -q --no-deps '$(TORCH)'
	touch $@

build/oracles/.built: build/oracles/.torch $(wildcard $(ORACLES)/*.txt)
	$(@D)/bin/pip install -q '$(TORCH)' -r $(ORACLES)/requirements.txt
	$(@D)/bin/pip install -q --no-deps -r $(ORACLES)/packages.txt
	touch $@

build/older/.built: tests/gpu/older.txt | install
	rm -rf $(@D)
	$(BIN)/pip install -q --no-deps --no-compile --target $(@D) -r $<
	touch $@

# Where the oldest PyTorch has no CPU build within reach, the usual one stands in. "+cpu" rules out a CUDA build.
build/lowest/.built: pyproject.toml tests/wheel/lowest.py | install
	$(PYTHON) -m venv --clear $(@D)
	$(BIN)/python tests/wheel/lowest.py > $(@D)/all.txt
	grep -v '^torch==' $(@D)/all.txt > $(@D)/bounds.txt
	$(@D)/bin/pip install -q --no-deps --retries 1 --index-url $(TORCH_INDEX) "$$(grep '^torch==' $(@D)/all.txt)+cpu" \
		|| $(@D)/bin/pip install -q --no-deps --no-index '$(TORCH)+cpu'
	$(@D)/bin/pip freeze | grep '^torch==' >> $(@D)/bounds.txt
	$(@D)/bin/pip install -q -c $(@D)/bounds.txt scikit-build-core nanobind cmake ninja
	touch $@

.venv/.built: .venv/.torch pyproject.toml $(NATIVE_SOURCES)
	$(BIN)/pip install -q '$(TORCH)' scikit-build-core nanobind cmake ninja
	$(BIN)/pip install -q --no-build-isolation --config-settings=build-dir=build/native -e '.[dev]'
	touch $@

.venv/.ray: .venv/.built
	$(BIN)/pip install -q --no-build-isolation --config-settings=build-dir=build/native -e '.[ray]'
	touch $@

include tests/native/native.mk
