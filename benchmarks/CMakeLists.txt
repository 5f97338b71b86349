function(add_benchmark source)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE rig gpu)
  install(TARGETS ${name} RUNTIME DESTINATION jaxreduce/_bin)
endfunction()

add_library(matmul_entry SHARED matmul_entry.cc)
target_link_libraries(matmul_entry PRIVATE gpu)
target_link_options(matmul_entry PRIVATE -Wl,--exclude-libs,ALL)
install(TARGETS matmul_entry LIBRARY DESTINATION jaxreduce/_bin)

add_benchmark(chain.cc)
add_benchmark(link.cc)
add_benchmark(overlap.cc)
add_benchmark(compression.cc)
foreach(name all_reduce fused_norm)
  add_benchmark(${name}.cu)
  target_include_directories(${name} SYSTEM PRIVATE
    "${JAXREDUCE_PEERS}/flashinfer/data/include" "${JAXREDUCE_PEERS}/flashinfer/data/spdlog/include")
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr)
  # The peers' headers are written for Hopper.
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES 90)
endforeach()
