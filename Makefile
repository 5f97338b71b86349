# Every target sets up what it needs, in $(VENV). It takes Python 3.11 or later and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
PYTEST_FLAGS ?= -m "not large"
# A release of jax for the tests in place of the environment's, such as 0.11.2 or `latest`.
RELEASE ?=

BIN := $(VENV)/bin
# JAX's CUDA plugin, in the version that the driver supports, if there is a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
EXTRAS := test$(CUDA:%=,cuda%)
GPUS := $(shell nvidia-smi -L 2>/dev/null | wc -l)
KERNELS := $(lastword AUTO $(patsubst -Ccmake.define.JAXREDUCE_CUDA=%,%, \
  $(filter -Ccmake.define.JAXREDUCE_CUDA=%,$(PIP_FLAGS))))
# One GPU is shown to JAX as eight devices, if there will be CUDA kernels to run on them.
ON_DEVICES := $(and $(filter 1,$(GPUS)),$(filter-out OFF,$(KERNELS)),tests/split_gpu/run.sh 8)
SOURCES := CMakeLists.txt pyproject.toml $(wildcard build_support/*.py) \
  $(shell find cmake cpp ffi -type f)
NATIVE_SOURCES = $(shell find cpp ffi tests benchmarks -regex '.*\.\(h\|c\|cc\|cu\|cuh\)')
PEERS := $(abspath $(VENV))/peers
OTHER_JAX := $(RELEASE:%=$(abspath $(VENV))/jax-%)
PLUGIN := $(abspath $(VENV))/plugin$(RELEASE:%=-%)

# Python compiles the few modules that the tests import, which is faster than compiling all of them.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
export PRINT_BUILD_REQUIREMENTS := import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")
# Without isolation the headers keep their paths, so a rebuild compiles only what has changed.
WITH_HEADERS := PYTHONPATH=$(abspath $(VENV))/headers:$(abspath $(VENV))/nvcc \
  PATH="$(abspath $(BIN)):$$PATH"
# $(call fetch_nvcc,MODE) gets the compiler that pip would get for an isolated build, if any.
fetch_nvcc = test -d $(VENV)/nvcc || $(BIN)/python build_support/nvcc.py requirements --mode $1 \
  | xargs --no-run-if-empty $(PIP) --no-deps --target $(VENV)/nvcc
INSTALL = $(WITH_HEADERS) $(PIP) --no-deps --no-build-isolation \
  -Cbuild-dir=$(VENV)/build $(PIP_FLAGS) --editable .
WITH_GPU_PROGRAMS := -Ccmake.define.JAXREDUCE_CUDA=ON -Ccmake.define.JAXREDUCE_NATIVE_TESTS=ON
# Some tests spend their time waiting for a timeout, so there is one more worker than cores.
PYTEST := JAX_PLATFORMS=cpu $(BIN)/pytest -n $(shell n=$$(nproc); echo $$((n < 8 ? n + 1 : 8))) --dist worksteal

.PHONY: demo quick test test-gpu test-for-gpus test-emulator stress endurance dist wheel bench \
  bench-gpu gpu-programs lint format dependencies clean

demo: $(VENV)/installed
	$(ON_DEVICES) $(BIN)/python examples/train.py --compare

# It has an environment of its own, which needs no CUDA build.
quick:
	$(MAKE) lint test VENV=$(VENV)-quick EXTRAS=test PIP_FLAGS=-Ccmake.define.JAXREDUCE_CUDA=OFF \
	  PYTEST_FLAGS='-m "not (large or slow or xla_collectives)"'

test: $(VENV)/installed $(OTHER_JAX)
	$(OTHER_JAX:%=PYTHONPATH=%) $(PYTEST) $(PYTEST_FLAGS)

test-gpu: $(VENV)/gpu-tests
	$(ON_DEVICES) $(BIN)/pytest --gpu

# What XLA and the pass make of GPU programs, on a machine that has no GPU.
test-for-gpus: $(VENV)/installed $(PLUGIN)
	PYTHONPATH=$(PLUGIN)$(OTHER_JAX:%=:%) $(PYTEST) -m for_gpus

# The CUDA code on the CPU, and the host code under sanitizers.
test-emulator: $(VENV)/installed $(if $(filter all fusing,$(or $(EMULATOR_TARGETS),all)),$(PLUGIN))
	$(MAKE) -C tests/emulator PYTHON=$(abspath $(BIN))/python BUILD=$(abspath $(VENV))/emulator \
	  HEADERS=$(abspath $(VENV))/headers PLUGIN=$(PLUGIN) $(EMULATOR_TARGETS)

endurance: $(VENV)/gpu-tests
	$(VENV)/build/tests/native/endurance

stress: $(VENV)/installed
	PYTHONPATH=tests:tests/support $(ON_DEVICES) $(BIN)/python tests/support/stress.py $(STRESS_FLAGS)

dist: $(VENV)/dependencies
	$(BIN)/python -m build

wheel:
	$(MAKE) -f build_support/wheel.mk PYTHON=$(PYTHON) VENV=$(VENV)-wheel

bench: $(VENV)/installed $(PLUGIN)
	for name in cpu fp8 swap_psum; do JAX_PLATFORMS=cpu $(BIN)/python benchmarks/$$name.py || exit; done
	PYTHONPATH=$(PLUGIN) $(BIN)/python benchmarks/exposure.py
	PYTHONPATH=$(PLUGIN) $(BIN)/python benchmarks/large_meshes.py
	JAX_PLATFORMS=cpu PYTHONPATH=examples $(BIN)/python benchmarks/cluster_loss.py

bench-gpu: $(VENV)/gpu-programs
	$(BIN)/python benchmarks/real_models.py $(if $(filter 1,$(GPUS)),--split)
	JAXREDUCE_TRANSPORT=host $(BIN)/python benchmarks/real_models.py --native tp:2 prefill-70b:2 \
	  $(if $(filter 1,$(GPUS)),--split)
	NCCL_MAX_CTAS=8 $(BIN)/python benchmarks/clusters.py $(if $(filter 1,$(GPUS)),--split)
	for name in all_reduce exchanges fused_norm; do \
	  $(BIN)/python benchmarks/plans.py | $(VENV)/build/benchmarks/$$name || exit; \
	done
	$(VENV)/build/benchmarks/compression
	$(VENV)/build/benchmarks/overlap
	$(BIN)/python benchmarks/fp8.py
	$(BIN)/python benchmarks/skinny_matmul.py
	$(ON_DEVICES) $(BIN)/python benchmarks/norm.py
	NVLINK=1 tests/split_gpu/run.sh 2 $(BIN)/python benchmarks/small_sums.py
	NVLINK=1 tests/split_gpu/run.sh 4 $(BIN)/python benchmarks/small_sums.py 64
	NVLINK=1 tests/split_gpu/run.sh 4 $(BIN)/python benchmarks/science.py
	for ranks in 2 4 8; do \
	  tests/split_gpu/run.sh $$ranks $(BIN)/python benchmarks/through_jax.py || exit; \
	  tests/split_gpu/run.sh $$ranks $(BIN)/python benchmarks/host_link.py || exit; \
	done
	for ranks in 2 4; do for name in nccl experts fp8_matmul; do \
	  NCCL_MAX_CTAS=32 tests/split_gpu/run.sh $$ranks $(BIN)/python benchmarks/$$name.py || exit; \
	done; done
	@echo "With PyTorch on the GPU installed, also run benchmarks/matmul.py and benchmarks/ragged_dot.py."

# Compiles all the CUDA code, which needs no GPU.
gpu-programs: $(VENV)/gpu-programs

lint: $(VENV)/dependencies
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/dependencies
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)
	PYTHONPATH=. $(BIN)/python docs/reference/make_api.py

dependencies: $(VENV)/dependencies

clean:
	rm -rf .venv .venv-* build dist

# NCCL 2.30 is the first that runs on a split GPU.
$(VENV)/dependencies: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
	$(PIP) --group build --group lint
	printf '%s\n' '$(JAX)' $(CUDA:%='nvidia-nccl-cu%>=2.30') > $(VENV)/constraints
	$(PIP) --no-build-isolation --only-deps --constraint $(VENV)/constraints ".[$(EXTRAS)]"
	$(BIN)/python -c '$(PRINT_BUILD_REQUIREMENTS)' > $(VENV)/build-requirements
	$(PIP) --no-deps --upgrade --target $(VENV)/headers --requirement $(VENV)/build-requirements
	touch $@

$(VENV)/installed: $(SOURCES) $(VENV)/dependencies
	@echo "Building jaxreduce. With CUDA kernels, this takes a few minutes."
	$(call fetch_nvcc,$(KERNELS))
	$(INSTALL)
	touch $@

$(VENV)/gpu-tests: $(SOURCES) $(wildcard tests/native/*.c* tests/native/*.h) $(VENV)/dependencies
	$(call fetch_nvcc,ON)
	$(INSTALL) $(WITH_GPU_PROGRAMS)
	touch $@ $(VENV)/installed

$(VENV)/gpu-programs: $(SOURCES) $(wildcard tests/native/*.c* tests/native/*.h benchmarks/*.c* benchmarks/*.h) $(PEERS)
	$(call fetch_nvcc,ON)
	$(INSTALL) $(WITH_GPU_PROGRAMS) -Ccmake.define.JAXREDUCE_PEERS=$(PEERS)
	touch $@ $(VENV)/gpu-tests $(VENV)/installed

$(abspath $(VENV))/jax-%: $(VENV)/dependencies
	$(PIP) --no-deps --upgrade --target $@ $(if $(filter latest,$*),jax jaxlib,jax==$* jaxlib==$*)
	touch $@

# JAX's compiler for GPUs, without the CUDA libraries.
$(PLUGIN): $(VENV)/dependencies $(OTHER_JAX)
	version=$$(PYTHONPATH=$(OTHER_JAX) $(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	  $(PIP) --no-deps --upgrade --target $@ jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version
	touch $@

# Only the headers of vLLM's and TensorRT-LLM's kernels are used.
$(PEERS): | $(VENV)/dependencies
	$(PIP) --no-deps --target $@ flashinfer-python==0.7.8
