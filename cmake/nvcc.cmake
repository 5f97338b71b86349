# Sets NVCC, which is empty in a build without CUDA kernels, and EXTRA_CUDA_ARCHITECTURES.
set(named "")
if(CMAKE_CUDA_COMPILER)
  set(named "--named=${CMAKE_CUDA_COMPILER}")
endif()
execute_process(
  COMMAND "${Python_EXECUTABLE}" -B "${CMAKE_CURRENT_LIST_DIR}/../build_support/nvcc.py" choose
          "--mode=${JAXREDUCE_CUDA}" ${named}
  OUTPUT_VARIABLE EXTRA_CUDA_ARCHITECTURES OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE advice RESULT_VARIABLE failed)
if(failed)
  string(REPLACE "\n" "\n " advice " ${advice}")  # CMake leaves indented lines as they are
  message(FATAL_ERROR "${advice}")
endif()
list(POP_FRONT EXTRA_CUDA_ARCHITECTURES NVCC)

if(NVCC AND NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  set(CMAKE_CUDA_COMPILER "${NVCC}" CACHE FILEPATH "The CUDA compiler" FORCE)
endif()
