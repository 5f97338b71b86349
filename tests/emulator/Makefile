# The top Makefile runs this. README.md says what each target checks.
PYTHON ?= python3
BUILD ?= ../../build/emulator
HEADERS ?=
PLUGIN ?=
JOBS ?= $(shell nproc)
PYTEST_ARGS ?= -n 3 --dist worksteal -m "cuda or (kernels and not (xla_collectives or large))"

ROOT := $(abspath ../..)
OUT := $(abspath $(BUILD))
INTERPRETER := $(abspath $(shell command -v $(PYTHON)))
# CMake and Ninja may be installed beside Python.
export PATH := $(dir $(INTERPRETER)):$(PATH)
export CMAKE_GENERATOR ?= $(if $(shell PATH="$(PATH)" command -v ninja),Ninja,Unix Makefiles)
export JAXREDUCE_WORKSPACE_BYTES ?= 2097152
RUN := timeout 300
SANITIZED_PROTOCOLS := epochs_wrap host_memory pairwise first_call_with_a_late_rank peer_in_a_later_run \
  gathers_keep_every_bit one_rank_cannot_lend late_rank_touches_nothing two_calls_at_once barrier_traps \
  fused_sum_with_a_late_rank peer_misses_a_fused_sum
DEADLOCKS := library_after_a_sum graph_of_a_loops_body another_group_still_loads \
  library_between_graphs another_thread_loads another_program_follows

# $(call build,FOLDER,SANITIZERS,TARGETS)
build = export PYTHONPATH=$(HEADERS) \
  && cmake -S . -B $(OUT)/$1 --log-level=WARNING $(if $2,-DSANITIZE=$2,-DPython_EXECUTABLE=$(INTERPRETER)) \
  && cmake --build $(OUT)/$1 -j $(JOBS) --target $3
BOTH := address,undefined

.PHONY: all programs module address-programs thread-programs \
  native python fusing mutants sanitizers address thread

all: native python fusing mutants sanitizers
sanitizers: address thread
programs: module address-programs thread-programs

module:
	$(call build,plain,,all)

native: module
	$(RUN) $(OUT)/plain/self_test
	$(RUN) $(OUT)/plain/communicators
	EMULATOR_DRIVER_LOCK=1 JAXREDUCE_TIMEOUT=30 $(RUN) $(OUT)/plain/launch_guard
	EMULATOR_SMS=16 $(RUN) $(OUT)/plain/protocols
	EMULATOR_ALIGNMENT=16 EMULATOR_SMS=16 $(RUN) $(OUT)/plain/bounds
	EMULATOR_ALIGNMENT=16 EMULATOR_SMS=16 EMULATOR_ARCHITECTURE=90 \
	  $(RUN) $(OUT)/plain/bounds collective_matmuls

# XLA's own code is not under test here, and optimizing it takes longer than running it.
PYTEST = JAX_PLATFORMS=cpu JAX_DISABLE_MOST_OPTIMIZATIONS=1 JAXREDUCE_EMULATOR=$(OUT)/plain \
  $(INTERPRETER) -m pytest

python: module
	cd $(ROOT) && $(PYTEST) $(PYTEST_ARGS)

fusing: module
	cd $(ROOT) && EMULATOR_ARCHITECTURE=90 PYTHONPATH=$(PLUGIN) $(PYTEST) -n 2 --dist worksteal \
	  tests/passes/hlo/test_fusing.py tests/passes/hlo/test_fusing_mutants.py tests/passes/hlo/test_small_sums*.py

mutants: module
	$(RUN) $(OUT)/plain/bounds --overrun 2>&1 | grep 'wrote past the end'
	$(RUN) $(OUT)/plain/simple_without_sync staged_calls_in_a_row | grep 'no wrong value'
	$(RUN) $(OUT)/plain/pause_of_one_barrier pairwise | grep 'no wrong value'
	$(RUN) $(OUT)/plain/without_low_bits gathers_keep_every_bit | grep 'the same bits'
	$(RUN) $(OUT)/plain/without_low_bits float64_sums_keep_every_bit | grep 'the same bits'
	$(RUN) $(OUT)/plain/direct_without_waiting direct_calls_in_a_row | grep 'no wrong value'
	$(RUN) $(OUT)/plain/direct_without_abort late_rank_touches_nothing | grep 'no write after'
	$(RUN) $(OUT)/plain/terms_without_sync fused_sums_in_a_row | grep 'no wrong value'
	$(RUN) $(OUT)/plain/reduction_without_sync fused_sums_in_a_row | grep 'no wrong value'
	$(RUN) $(OUT)/plain/host_without_wait job_waits_for_a_slow_slice | grep 'expected a finished'
	for test in $(DEADLOCKS); do EMULATOR_DRIVER_LOCK=1 JAXREDUCE_TIMEOUT=0.5 \
	  $(RUN) $(OUT)/plain/without_guard $$test | grep 'did not arrive' || exit; done

address-programs:
	$(call build,address,$(BOTH),host communicators protocols)

thread-programs:
	$(call build,thread,thread,host communicators protocols)

address: address-programs
	$(RUN) $(OUT)/address/host
	$(RUN) $(OUT)/address/communicators
	$(RUN) $(OUT)/address/protocols $(SANITIZED_PROTOCOLS)

# With 4 SMs a rank has one block. Two could both store a sum where chunks overlap, by design.
thread: thread-programs
	$(RUN) $(OUT)/thread/host
	EMULATOR_SMS=4 $(RUN) $(OUT)/thread/communicators
	EMULATOR_SMS=4 $(RUN) $(OUT)/thread/protocols $(SANITIZED_PROTOCOLS)
