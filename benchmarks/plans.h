// The methods that the planner gives real GPUs by default. plans.py prints them, and a benchmark
// reads them from its standard input.
#pragma once

#include <iostream>
#include <map>
#include <string>

#include "core/collective.h"

namespace jaxreduce::gpu {

// `call` and `machine` are names in plans.py. `bytes` is the size of the whole array.
inline Method Planned(std::string_view call, int ranks, int64_t bytes,
                      std::string_view machine = "nvlink") {
  static const auto methods = [] {
    std::map<std::string, Method> read;
    std::string key;
    for (int algorithm, protocol, over_pcie;
         std::cin >> key >> algorithm >> protocol >> over_pcie;) {
      read[key] = {Algorithm{algorithm}, Protocol{protocol}, over_pcie != 0};
    }
    return read;
  }();
  const std::string key = Concat(call, "/", ranks, "/", bytes, "/", machine);
  if (!methods.contains(key)) throw Error("there is no plan for ", key, ". Pipe in plans.py.");
  return methods.at(key);
}

}  // namespace jaxreduce::gpu
