cmake_minimum_required(VERSION 3.26)
project(jaxreduce LANGUAGES CXX)

set(JAXREDUCE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (with a driver or nvcc)")
option(JAXREDUCE_NATIVE_TESTS "Build the CUDA programs in tests/native" OFF)
set(JAXREDUCE_PEERS "" CACHE PATH "An unpacked flashinfer wheel; builds the CUDA benchmarks")

# Parsing headers takes longer than compiling most of our files, so each library is one unit.
option(CMAKE_UNITY_BUILD "Turn this off for faster rebuilds after small edits" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON)  # so that ccache knows a unit again in another checkout

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# A fused multiply-add would make the bits depend on the compiler.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off;-fno-trapping-math>")
# A new enumerator must not fall through to the code of an old one.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Werror=switch>")

find_package(Threads REQUIRED)
include(cmake/python.cmake)

function(add_extension name folder library)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_DOMAIN jaxreduce ${sources})
  target_include_directories(${name} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${library})
  target_compile_options(${name} PRIVATE -O1)  # it only decodes, and XLA's templates optimize slowly
  install(TARGETS ${name} LIBRARY DESTINATION jaxreduce/_src)
endfunction()

include(cmake/nvcc.cmake)
if(NVCC)
  include(cmake/cuda.cmake)  # first, because its GEMM takes longest to compile
else()
  message(STATUS "jaxreduce: building without the CUDA kernels")
endif()

file(GLOB sources CONFIGURE_DEPENDS cpp/runtime/*.cc)
add_library(runtime STATIC ${sources})
target_include_directories(runtime PUBLIC cpp)
target_link_libraries(runtime PUBLIC Threads::Threads)

file(GLOB sources CONFIGURE_DEPENDS cpp/cpu/*.cc)
add_library(cpu STATIC ${sources})
target_link_libraries(cpu PUBLIC runtime)
add_extension(_cpu ffi/cpu cpu)
