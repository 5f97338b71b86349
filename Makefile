# Every target sets up what it needs, in $(VENV). It takes Python 3.11 or later and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
PYTEST_FLAGS ?= -m "not large"

BIN := $(VENV)/bin
# JAX's CUDA plugin, in the version that the driver supports, if there is a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
PLUGIN := $(if $(CUDA),"jax[cuda$(CUDA)]")
GPUS := $(shell nvidia-smi -L 2>/dev/null | wc -l)
# One GPU is shown to JAX as eight devices, if there will be CUDA kernels to run on them.
ON_DEVICES := $(and $(filter 1,$(GPUS)),$(shell command -v nvcc),tests/split_gpu/run.sh 8)
SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake cpp ffi -type f)
NATIVE_SOURCES = $(shell find cpp ffi tests benchmarks -regex '.*\.\(h\|c\|cc\|cu\|cuh\)')
INSTALL = $(BIN)/pip install --quiet -Cbuild-dir=$(VENV)/build $(PIP_FLAGS) "$(JAX)" $(PLUGIN)
WITH_GPU_PROGRAMS := -Ccmake.define.JAXREDUCE_CUDA=ON -Ccmake.define.JAXREDUCE_NATIVE_TESTS=ON
PEERS := $(abspath $(VENV))/peers

.PHONY: demo test test-gpu test-emulator stress dist bench bench-gpu gpu-programs lint format clean

demo: $(VENV)/installed
	$(ON_DEVICES) $(BIN)/python examples/train.py --compare

test: $(VENV)/installed
	JAX_PLATFORMS=cpu $(BIN)/pytest $(PYTEST_FLAGS)

test-gpu: $(VENV)/gpu-programs
	$(ON_DEVICES) $(BIN)/pytest --gpu

# The CUDA code on the CPU, and the host code under sanitizers.
test-emulator: $(VENV)/builders
	$(MAKE) -C tests/emulator PYTHON=$(abspath $(BIN))/python BUILD=$(abspath $(VENV))/emulator

stress: $(VENV)/installed
	PYTHONPATH=tests $(ON_DEVICES) $(BIN)/python tests/support/stress.py $(STRESS_FLAGS)

dist: $(VENV)/builders
	$(BIN)/python -m build

bench: $(VENV)/installed
	for name in cpu fp8 swap_psum; do JAX_PLATFORMS=cpu $(BIN)/python benchmarks/$$name.py || exit; done

bench-gpu: $(VENV)/gpu-benchmarks
	$(VENV)/build/benchmarks/all_reduce
	$(VENV)/build/benchmarks/compression
	$(VENV)/build/benchmarks/overlap
	$(VENV)/build/benchmarks/fused_norm
	$(BIN)/python benchmarks/fp8.py
	$(ON_DEVICES) $(BIN)/python benchmarks/norm.py
	for ranks in 2 4 8; do \
	  tests/split_gpu/run.sh $$ranks $(BIN)/python benchmarks/through_jax.py || exit; \
	done
	@echo "With PyTorch on the GPU installed, also run: $(BIN)/python benchmarks/matmul.py"

# Compiles all the CUDA code, which needs no GPU.
gpu-programs: $(VENV)/gpu-benchmarks

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/linters
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf .venv .venv-* build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	@echo "Building jaxreduce. With nvcc, this takes a few minutes."
	$(INSTALL) --editable ".[test]"
	touch $@

$(VENV)/linters: $(VENV)/installed
	$(BIN)/pip install --quiet --group lint
	touch $@

$(VENV)/builders: $(VENV)/installed
	$(BIN)/pip install --quiet --group build
	touch $@

$(VENV)/gpu-programs: $(VENV)/installed $(wildcard tests/native/*)
	$(INSTALL) $(WITH_GPU_PROGRAMS) --editable .
	touch $@

$(VENV)/gpu-benchmarks: $(VENV)/installed $(wildcard tests/native/* benchmarks/*.cu*) $(PEERS)
	$(INSTALL) $(WITH_GPU_PROGRAMS) -Ccmake.define.JAXREDUCE_PEERS=$(PEERS) --editable .
	touch $@

# Only the headers of vLLM's and TensorRT-LLM's kernels are used.
$(PEERS): | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ flashinfer-python==0.7.8
