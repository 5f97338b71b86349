# `make wheel` runs this. It builds a manylinux wheel with compilers from conda-forge.
MICROMAMBA ?= micromamba
JOBS ?= $(shell nproc)
# The last one also gets PTX, which later GPUs compile when they load it.
CUDAARCHS ?= 80-real;86-real;89-real;90-real;100-real;120

GLIBC := 2.17
# CUDA 12.8 is the first that knows sm_100 and sm_120.
PACKAGES := cuda-version=12.8 cuda-nvcc-impl gxx_impl_linux-64=13 sysroot_linux-64=$(GLIBC)

BIN := $(abspath $(VENV))/bin
COMPILERS := $(abspath $(VENV))/compilers
DRAFT := $(VENV)/draft
PIP := $(BIN)/pip install --quiet --no-compile

ifneq ($(shell uname -sm),Linux x86_64)
  $(error The wheel is built on Linux for x86-64. Elsewhere, use `pip wheel .`)
endif
ifeq ($(shell command -v $(MICROMAMBA)),)
  $(error $(MICROMAMBA) is not on the PATH. Install it, or name it with MICROMAMBA=/path/to/it)
endif

export PATH := $(BIN):$(PATH)
export CXX := $(COMPILERS)/bin/x86_64-conda-linux-gnu-g++
export CUDACXX := $(COMPILERS)/bin/nvcc
export CUDAHOSTCXX := $(CXX)
export CUDAFLAGS := --threads=$(JOBS)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# An active conda environment sets these, for its own compilers.
unexport CXXFLAGS LDFLAGS CMAKE_ARGS NVCC_PREPEND_FLAGS

# Old systems lack this compiler's libstdc++, so each module has a private copy.
LINK := -static-libstdc++ -Wl,--version-script=$(abspath build_support/exports.map)

# The compiler writes its own folder into the modules' rpath, so patchelf takes it out.
# CI has another compiler, so the checks of the compiled kernels run here too.
.PHONY: wheel
wheel: $(VENV)/tools $(COMPILERS)/installed
	rm -rf $(DRAFT)
	$(BIN)/python -m build --wheel --no-isolation --outdir $(DRAFT) -Cbuild-dir=$(VENV)/build \
	  -Ccmake.define.JAXREDUCE_CUDA=ON -Ccmake.define.CMAKE_CUDA_ARCHITECTURES='$(CUDAARCHS)' \
	  -Ccmake.define.CMAKE_MODULE_LINKER_FLAGS='$(LINK)'
	$(BIN)/wheel unpack --dest $(DRAFT)/files $(DRAFT)/*.whl
	$(BIN)/patchelf --remove-rpath $(DRAFT)/files/*/jaxreduce/_src/*.so
	$(BIN)/wheel pack --dest-dir $(DRAFT) $(DRAFT)/files/*
	$(BIN)/auditwheel repair --plat manylinux_$(subst .,_,$(GLIBC))_x86_64 \
	  --wheel-dir $(DRAFT)/repaired $(DRAFT)/*.whl
	$(PIP) --target $(DRAFT)/site $(DRAFT)/repaired/*.whl \
	  nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm pytest pytest-timeout
	PYTHONPATH=$(DRAFT)/site $(BIN)/python -P -m pytest --noconftest -m "not slow" tests/native/test_ptx.py
	mkdir -p dist && cp $(DRAFT)/repaired/*.whl dist

$(VENV)/tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
	$(BIN)/python -c "$$PRINT_BUILD_REQUIREMENTS" > $(VENV)/build-requirements
	$(PIP) --group wheel --requirement $(VENV)/build-requirements
	touch $@

$(COMPILERS)/installed: build_support/wheel.mk | $(VENV)/tools
	rm -rf $(COMPILERS)
	$(MICROMAMBA) create --quiet --yes --prefix $(COMPILERS) \
	  --override-channels --channel conda-forge $(PACKAGES)
	touch $@
