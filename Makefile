# Each target sets up what it needs: .venv, the CMake folder, and the library in tf_ops/.

PYTHON ?= python3
JOBS ?= $(shell nproc)
MANYCLASS_CUDA ?= AUTO
MANYCLASS_WERROR ?= OFF
# sm_75 and its PTX, which newer GPUs compile when they load it. `pip install .` builds them all.
CUDAARCHS ?= 75

export NINJA_STATUS := Compiling %f of %t, %e s so far: $(empty)

BUILD := build/cmake
PYTEST := .venv/bin/python -m pytest -n $(JOBS) --maxprocesses=4 --dist=worksteal
EMULATED_TESTS := tests/ops tests/keras/training/test_xla.py tests/keras/tables/test_embedding.py
NATIVE_SOURCES = $(shell find cc tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
CMAKE_OPTIONS := -DMANYCLASS_CUDA=$(MANYCLASS_CUDA) -DMANYCLASS_WERROR=$(MANYCLASS_WERROR) \
  -DMANYCLASS_EMULATE_CUDA=ON "-DCMAKE_CUDA_ARCHITECTURES=$(CUDAARCHS)"

# Builds the mock GPU and runs a command on it. Only a build with CUDA has that target.
on_the_mock = if grep -q manyclass_mock $(BUILD)/build.ninja; then \
  .venv/bin/cmake --build $(BUILD) --parallel $(JOBS) --target manyclass_mock && \
  $(BUILD)/mock/run $(1); else echo 'Skipped: the mock GPU needs nvcc.'; fi

.PHONY: help library demo test test-host test-emulated test-gpu test-card test-slow test-install \
  bench docs lint format clean FORCE
.NOTPARALLEL:

help:  ## List the targets.
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

library: $(BUILD)/configured  ## Build the native library and install it in tf_ops/.
	.venv/bin/cmake --build $(BUILD) --parallel $(JOBS)
	.venv/bin/cmake --install $(BUILD) --prefix .

demo: library .venv/group-examples  ## Train Partial FC on glyphs. Options go in ARGS.
	.venv/bin/python examples/identities.py $(ARGS)

test: test-host test-emulated test-gpu test-card  ## Run the next four targets.

test-host: library .venv/group-test .venv-gpu/installed  ## Run the CPU tests, but no slow one.
	$(PYTEST) --ignore=tests/gpu $(ARGS)

test-emulated: $(BUILD)/configured .venv/group-test  ## Run the op and XLA tests on emulated CUDA.
	.venv/bin/cmake --build $(BUILD) --parallel $(JOBS) --target manyclass_emulated
	MANYCLASS_LIBRARY_DIR="$(CURDIR)/$(BUILD)/emulated" \
	  $(PYTEST) -m 'not large and not slow' $(EMULATED_TESTS)

test-gpu: library .venv/group-test  ## Run TensorFlow's GPU runtime on a mock driver. Needs nvcc.
	$(call on_the_mock,$(PYTEST) --gpu tests/gpu $(ARGS))

test-card: library .venv/group-test  ## Run the op tests on a real GPU, if there is one.
	if nvidia-smi -L 2>/dev/null; then $(PYTEST) --gpu tests/ops $(ARGS); \
	  else echo 'Skipped: nvidia-smi finds no GPU.'; fi

test-slow: library .venv/group-test .venv-gpu/installed  ## Run the long tests, and more combinations.
	.venv/bin/python -m pytest -m 'slow and not large' --ignore=tests/gpu $(ARGS)
	@# TensorFlow keeps the memory that it has freed, so the large tests get their own process.
	.venv/bin/python -m pytest -m 'slow and large' --ignore=tests/gpu $(ARGS)
	$(call on_the_mock,$(PYTEST) -m slow --gpu tests/gpu $(ARGS))

test-install: .venv/group-test  ## Try one wheel beside each TensorFlow and Keras, and a git URL.
	.venv/bin/python tests/install/check.py $(ARGS)

bench: library .venv/group-examples .venv-peers/installed  ## Time the ops beside their peers.
	.venv/bin/python -m benchmarks $(ARGS)

docs: .venv/group-docs  ## Build the manual as a site in build/site, and check its links.
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build
	@echo 'To read it with search, run: .venv/bin/mkdocs serve'

lint: .venv/group-lint  ## Check style and types.
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	@.venv/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/group-lint  ## Format all sources in place.
	.venv/bin/ruff format .
	@.venv/bin/clang-format -i $(NATIVE_SOURCES)

clean:  ## Remove what was built, but keep the environments.
	rm -rf build dist tf_ops/_native

# The .pth file makes the checkout importable. Dependency groups need pip 25.1.
.venv/created:
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet 'pip>=25.1'
	pwd > "$$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/manyclass.pth"
	touch $@

.venv/group-%: pyproject.toml .venv/created
	@echo 'Installing the packages for: $*. The first time, that takes a minute or two.'
	.venv/bin/python -m pip install --quiet --group $*
	touch $@

.venv-peers/installed: benchmarks/requirements-peers.txt
	test -x .venv-peers/bin/pip || $(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet -r $<
	touch $@

# TensorFlow imports JAX wherever it finds it, so JAX gets an environment of its own.
.venv-gpu/installed: pyproject.toml .venv/created
	test -x .venv-gpu/bin/python || $(PYTHON) -m venv --without-pip .venv-gpu
	.venv/bin/python -m pip --python .venv-gpu/bin/python install --quiet --no-compile --group gpu
	touch $@

# This file changes only when the options do.
$(BUILD)/options: FORCE
	@mkdir -p $(@D)
	@echo '$(CMAKE_OPTIONS)' | cmp -s - $@ || echo '$(CMAKE_OPTIONS)' > $@

# NVIDIA's wheels stand in for a missing nvcc, unless nothing here could run its code.
$(BUILD)/configured: $(BUILD)/options .venv/group-build
	if [ $(MANYCLASS_CUDA) = ON ] || command -v nvidia-smi >/dev/null; then \
	  MANYCLASS_CUDA=$(MANYCLASS_CUDA) .venv/bin/python cc/nvcc.py wheels \
	    | xargs -r .venv/bin/python -m pip install --quiet; fi
	.venv/bin/cmake -S cc -B $(BUILD) -G Ninja "-DCMAKE_MAKE_PROGRAM=$(CURDIR)/.venv/bin/ninja" \
	  "-DPython_EXECUTABLE=$(CURDIR)/.venv/bin/python" $(CMAKE_OPTIONS)
	touch $@
