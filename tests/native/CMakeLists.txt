option(JAXREDUCE_JITTER "Give the protocol tests their own kernels, which stall at random" ON)
set(kernels gpu)
if(JAXREDUCE_JITTER)
  set(kernels gpu_with_jitter)
  add_gpu_library(gpu_with_jitter)
  target_compile_definitions(gpu_with_jitter PRIVATE JAXREDUCE_JITTER)
endif()

add_library(rig OBJECT rig.cu)
target_include_directories(rig PUBLIC . "${PROJECT_SOURCE_DIR}/cpp")
target_compile_options(rig PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-O0>")  # only the kernels need speed

foreach(name protocols endurance)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE rig ${kernels})
endforeach()
add_executable(bounds bounds.cc)
target_link_libraries(bounds PRIVATE rig gpu)
add_library(nvtx_recorder MODULE nvtx_recorder.cc)
target_include_directories(nvtx_recorder SYSTEM PRIVATE "${NVTX_DIR}/include")
install(TARGETS protocols endurance bounds nvtx_recorder DESTINATION jaxreduce/_bin)

# test_ptx.py reads the PTX that the product's kernels were built from.
set(kept "${CMAKE_CURRENT_BINARY_DIR}/ptx")
file(MAKE_DIRECTORY "${kept}")
target_compile_options(gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--keep;--keep-dir=${kept}>")
install(DIRECTORY "${kept}" DESTINATION jaxreduce/_bin FILES_MATCHING PATTERN "*.ptx")
