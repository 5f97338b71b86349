cmake_minimum_required(VERSION 3.26)
project(jaxreduce_emulator LANGUAGES CXX)

set(SANITIZE "" CACHE STRING "For -fsanitize: address,undefined or thread")

cmake_path(SET ROOT NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
set(TRANSLATED "${PROJECT_BINARY_DIR}/translated")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
add_compile_options(-O1 -g1 -Wall -Werror=switch -Wno-unknown-pragmas -ffp-contract=off -fno-trapping-math
  -fno-strict-aliasing -fno-sanitize-recover=all -fno-semantic-interposition)
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -O0)  # optimizing takes longer than the tests run
  add_link_options(-fsanitize=${SANITIZE})
endif()
# The sanitizers keep a second stack for each thread, which fibers would scramble.
add_compile_options(--param=asan-use-after-return=0)
set(ON_FIBERS --param=tsan-instrument-func-entry-exit=0 -Wno-tsan)
find_package(Threads REQUIRED)

# It has the driver's name, so that cpp/platform/runtime.cc finds it already loaded.
file(GLOB sources CONFIGURE_DEPENDS runtime/*.cc)
add_library(cuda SHARED ${sources})
set_target_properties(cuda PROPERTIES SOVERSION 1 UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(cuda PUBLIC include "${TRANSLATED}/cpp" "${ROOT}cpp")
target_compile_options(cuda PRIVATE -O2 ${ON_FIBERS})
target_link_libraries(cuda PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(cuda INTERFACE -fsanitize=alignment)

# Every CUDA source has a copy in plain C++ under TRANSLATED.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${ROOT}" "${ROOT}cpp/*.cu" "${ROOT}cpp/*.cuh"
  "${ROOT}tests/native/*.cu" "${ROOT}tests/emulator/*.cu")
list(FILTER sources EXCLUDE REGEX "/sm90/")
foreach(source IN LISTS sources)
  set(copy "${TRANSLATED}/${source}")
  cmake_path(GET copy PARENT_PATH folder)
  file(MAKE_DIRECTORY "${folder}")
  add_custom_command(OUTPUT "${copy}" DEPENDS "${ROOT}${source}" translate.sed VERBATIM
    COMMAND sed -Ez -f "${PROJECT_SOURCE_DIR}/translate.sed" "${ROOT}${source}" > "${copy}")
  list(APPEND copies "${copy}")
endforeach()
add_custom_target(translate DEPENDS ${copies})
add_dependencies(cuda translate)
list(FILTER copies INCLUDE REGEX "\\.cu$")
set(like_nvcc -include emulator/nvcc.h -fsanitize=alignment ${ON_FIBERS})
set_source_files_properties(${copies} PROPERTIES LANGUAGE CXX)

# Parsing headers takes longer than compiling most files, so each library is one unit.
function(add_unity_library name)
  add_library(${name} STATIC ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${name} PUBLIC cuda)
endfunction()
list(FILTER copies INCLUDE REGEX "/translated/(cpp|tests/native)/")
if(SANITIZE)  # their programs launch only collectives and fused sums
  list(FILTER copies EXCLUDE REGEX "/gpu/quantize/|/(all_reduce_rms_norm|sliced|async_input|arrays)\\.cu$")
endif()
add_unity_library(kernels ${copies})
target_compile_options(kernels PRIVATE ${like_nvcc})
target_include_directories(kernels PUBLIC "${ROOT}tests/native")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${ROOT}cpp/*.cc")
list(FILTER sources EXCLUDE REGEX "/(platform/graph_memory|platform/reach|platform/tensor_map|gemm/unavailable)\\.cc$")
add_unity_library(product ${sources} stand_ins.cc gemm.cc)
target_link_libraries(product PUBLIC kernels)
target_link_libraries(kernels PUBLIC product)

function(add_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE product)
endfunction()
add_library(protocol_tests OBJECT "${ROOT}tests/native/protocols.cc")
target_link_libraries(protocol_tests PRIVATE product)
add_program(protocols $<TARGET_OBJECTS:protocol_tests>)
add_program(host "${ROOT}tests/native/host.cc")
add_program(communicators communicators.cc)
add_program(launch_guard launch_guard.cc)

if(SANITIZE)
  return()
endif()

add_program(bounds "${ROOT}tests/native/bounds.cc")
target_compile_options(bounds PRIVATE -O0)
add_program(self_test "${TRANSLATED}/tests/emulator/self_test.cu")
target_compile_options(self_test PRIVATE ${like_nvcc})

# A program whose own sources see `header` after an edit by sed. They replace the product's objects.
function(add_mutant name header edit)
  set(mutated "${PROJECT_BINARY_DIR}/mutated/${name}/${header}")
  cmake_path(GET mutated PARENT_PATH folder)
  file(MAKE_DIRECTORY "${folder}")
  add_custom_command(OUTPUT "${mutated}" DEPENDS "${ROOT}cpp/${header}" translate.sed VERBATIM
    COMMAND sed "${edit}" "${ROOT}cpp/${header}"
      | sed -Ez -f "${PROJECT_SOURCE_DIR}/translate.sed" > "${mutated}")
  add_program(${name} "${mutated}" ${ARGN})
  target_include_directories(${name} BEFORE PRIVATE "${PROJECT_BINARY_DIR}/mutated/${name}")
endfunction()
function(add_protocol_mutant name protocol edit)
  add_mutant(${name} gpu/protocol/${protocol}.cuh "${edit}" $<TARGET_OBJECTS:protocol_tests>
    "${TRANSLATED}/tests/emulator/mutated_kernels.cu")
  target_compile_options(${name} PRIVATE ${like_nvcc} -O0)
endfunction()
add_protocol_mutant(simple_without_sync simple "/bool Exchange/,/}/s/channel_.Sync()//")
add_protocol_mutant(pause_of_one_barrier simple "s/Exchange() && Exchange()/Exchange()/")
add_protocol_mutant(without_low_bits low_latency "s/|= low_bits.z/|= 0/")
add_protocol_mutant(direct_without_waiting direct "s/ok = AwaitLeaving(channel_.Peer())/{}/")
add_protocol_mutant(direct_without_abort direct "s/if (aborted)/if (false)/")
# The library's one object defines LaunchFusedSum too, and the linker takes the first.
function(add_fused_mutant name file edit)
  add_mutant(${name} gpu/fused/${file} "${edit}" $<TARGET_OBJECTS:protocol_tests> ${ARGN})
  target_compile_options(${name} PRIVATE ${like_nvcc} -O0)
  target_link_options(${name} PRIVATE LINKER:--allow-multiple-definition)
endfunction()
add_fused_mutant(terms_without_sync fused_sum.cu "s/__syncthreads()//")
set_source_files_properties("${PROJECT_BINARY_DIR}/mutated/terms_without_sync/gpu/fused/fused_sum.cu"
  PROPERTIES LANGUAGE CXX)
add_fused_mutant(reduction_without_sync row_machine.cuh "s/SyncWarps(.*);//"
  "${TRANSLATED}/cpp/gpu/fused/fused_sum.cu")
add_mutant(without_guard gpu/collectives/launch_guard.h
  "s/needed_ = devices_.size() > 1/needed_ = false/" launch_guard.cc)
add_mutant(host_without_wait cpu/job.h "s/unfinished_.wait()//" "${ROOT}tests/native/host.cc")

include("${ROOT}cmake/python.cmake")
find_python_package(NVTX_DIR nvidia.nvtx)
include_directories(SYSTEM "${NVTX_DIR}/include")
add_library(nvtx_recorder MODULE "${ROOT}tests/native/nvtx_recorder.cc")

file(GLOB sources CONFIGURE_DEPENDS "${ROOT}ffi/gpu/*.cc")
nanobind_add_module(_cuda NOMINSIZE NOSTRIP NB_DOMAIN jaxreduce_emulator ${sources})
target_include_directories(_cuda SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_include_directories(_cuda PRIVATE "${ROOT}")
target_compile_options(_cuda PRIVATE -O0)  # it only decodes, and XLA's templates are slow to optimize
target_link_libraries(_cuda PRIVATE product)
set_target_properties(_cuda nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(nanobind-static PRIVATE -O0)
