# make -C tests/emulator PYTHON=... BUILD=... [TARGET]. README.md says what each target checks.
PYTHON ?= python3
BUILD ?= ../../build/emulator
JOBS ?= $(shell nproc)
PYTEST_ARGS ?= tests/ops/collectives/test_all_reduce.py tests/ops/collectives/test_gather_scatter.py tests/ops/collectives/test_compression.py \
  tests/ops/quantize/test_fp8.py tests/ops/rms_norm/test_rms_norm.py tests/runtime/test_process*.py tests/runtime/test_lifetimes.py \
  tests/runtime/test_stress.py tests/tools/test_explain.py tests/runtime/test_ordering.py \
  -m "not large" -k "not xla and not fallback and not beyond_eight and not thousand and not replays and not threads"

ROOT := $(abspath ../..)
OUT := $(abspath $(BUILD))
INTERPRETER := $(abspath $(shell command -v $(PYTHON)))
# CMake and Ninja may be installed beside Python.
export PATH := $(dir $(INTERPRETER)):$(PATH)
export CMAKE_GENERATOR ?= $(if $(shell PATH="$(PATH)" command -v ninja),Ninja,Unix Makefiles)
export JAXREDUCE_WORKSPACE_BYTES ?= 2097152
RUN := timeout 300
SANITIZED_PROTOCOLS := epochs_wrap host_memory first_call_with_a_late_rank peer_in_a_later_run \
  two_calls_at_once barrier_traps

# $(call build,FOLDER,SANITIZERS,TARGETS)
build = cmake -S . -B $(OUT)/$1 $(if $2,-DSANITIZE=$2,-DPython_EXECUTABLE=$(INTERPRETER)) \
  && cmake --build $(OUT)/$1 -j $(JOBS) --target $3
BOTH := address,undefined

.PHONY: all native module python mutants sanitizers address thread
.NOTPARALLEL:

all: native python mutants sanitizers
sanitizers: address thread

native:
	$(call build,plain,,self_test groups protocols)
	$(RUN) $(OUT)/plain/self_test
	$(RUN) $(OUT)/plain/groups
	EMULATOR_SMS=16 $(RUN) $(OUT)/plain/protocols

module:
	$(call build,plain,,_cuda)

python: module
	cd $(ROOT) && JAX_PLATFORMS=cpu JAXREDUCE_EMULATOR=$(OUT)/plain \
	  $(INTERPRETER) -m pytest $(PYTEST_ARGS)

mutants:
	$(call build,plain,,protocols_without_sync host_without_wait)
	EMULATOR_SMS=16 $(RUN) $(OUT)/plain/protocols_without_sync random_delays \
	  | grep 'expected no wrong value'
	$(RUN) $(OUT)/plain/host_without_wait job_waits_for_a_slow_slice | grep 'expected a finished'

address:
	$(call build,address,$(BOTH),host groups protocols)
	$(RUN) $(OUT)/address/host
	$(RUN) $(OUT)/address/groups
	$(RUN) $(OUT)/address/protocols $(SANITIZED_PROTOCOLS)

# With 4 SMs a rank has one block. Two could both store a sum where chunks overlap, by design.
thread:
	$(call build,thread,thread,host groups protocols)
	$(RUN) $(OUT)/thread/host
	EMULATOR_SMS=4 $(RUN) $(OUT)/thread/groups
	EMULATOR_SMS=4 $(RUN) $(OUT)/thread/protocols $(SANITIZED_PROTOCOLS)
