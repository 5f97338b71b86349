cmake_minimum_required(VERSION 3.26)
project(jaxreduce LANGUAGES CXX)

set(JAXREDUCE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc is found)")
option(JAXREDUCE_NATIVE_TESTS "Build the CUDA programs in tests/native" OFF)
set(JAXREDUCE_PEERS "" CACHE PATH "An unpacked flashinfer wheel; builds the CUDA benchmarks")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# A fused multiply-add would make the bits depend on the compiler.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off;-fno-trapping-math>")

find_package(Threads REQUIRED)
include(cmake/python.cmake)

function(add_extension name library)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN jaxreduce ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${library})
  install(TARGETS ${name} LIBRARY DESTINATION jaxreduce/_src)
endfunction()

add_library(common STATIC cpp/runtime/devices.cc cpp/runtime/failure.cc cpp/runtime/settings.cc)
target_include_directories(common PUBLIC cpp)
target_link_libraries(common PUBLIC Threads::Threads)

add_library(cpu STATIC cpp/cpu/rendezvous.cc cpp/cpu/collectives.cc cpp/cpu/compressed.cc
  cpp/cpu/norm.cc cpp/cpu/quantize.cc cpp/cpu/sum.cc)
target_link_libraries(cpu PUBLIC common)
add_extension(_cpu cpu ffi/cpu/module.cc)

if(JAXREDUCE_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(JAXREDUCE_CUDA "${CMAKE_CUDA_COMPILER}")
endif()
if(NOT JAXREDUCE_CUDA)
  message(STATUS "jaxreduce: building without the CUDA kernels")
  return()
endif()

# Later GPUs compile the PTX for sm_90 when they first load it.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
# The toolkit from pip has no libcudart.so for CMake to find. We link only the static one.
find_library(CUDA_CUDART cudart_static PATHS "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib" NO_DEFAULT_PATH)
find_package(CUDAToolkit 12.3 REQUIRED)

find_python_package(CUTLASS_DIR cutlass_library)
add_library(sm90 STATIC cpp/gpu/gemm/sm90/gemm.cu)
set_target_properties(sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_include_directories(sm90 SYSTEM PRIVATE "${CUTLASS_DIR}/source/include")
target_compile_options(sm90 PRIVATE --expt-relaxed-constexpr)
target_link_libraries(sm90 PUBLIC common CUDA::cudart_static)

function(add_gpu_library name)
  set(sources
    gpu/transport/topology.cu gpu/comm/communicator.cc gpu/comm/host_barrier.cc gpu/comm/registry.cc
    gpu/gemm/async_input.cu gpu/collectives/barrier.cu gpu/collectives/compressed.cu platform/graph_memory.cu gpu/collectives/launch.cc
    gpu/fused/collective_matmul.cc gpu/fused/all_reduce_rms_norm.cu gpu/collectives/one_shot.cu gpu/collectives/plan.cc gpu/quantize/quantize.cu gpu/collectives/two_shot.cu)
  list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/cpp/")
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC sm90)
endfunction()
add_gpu_library(gpu)
add_extension(_cuda gpu ffi/gpu/communicators.cc ffi/gpu/matmul.cc ffi/gpu/module.cc)
# Our copy of the CUDA runtime stays out of the way of XLA's.
target_link_options(_cuda PRIVATE -Wl,--exclude-libs,ALL)

if(JAXREDUCE_NATIVE_TESTS)
  add_subdirectory(tests/native)
endif()
if(JAXREDUCE_PEERS)
  add_subdirectory(benchmarks)
endif()
