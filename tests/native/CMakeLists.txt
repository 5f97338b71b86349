# The kernels again, with warps that stall at random.
add_gpu_library(gpu_with_jitter)
target_compile_definitions(gpu_with_jitter PRIVATE JAXREDUCE_JITTER)

add_executable(protocols protocols.cu)
target_link_libraries(protocols PRIVATE gpu_with_jitter)
add_executable(bounds bounds.cu)
target_link_libraries(bounds PRIVATE gpu)
install(TARGETS protocols bounds RUNTIME DESTINATION jaxreduce/_bin)
