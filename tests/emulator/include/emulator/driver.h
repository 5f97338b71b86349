// What XLA and its libraries do to the driver, for tests that play their part. Each function works
// on the current GPU. README.md describes the driver's lock.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>
#include <vector>

extern "C" {  // for ctypes

// As the first call of a library does.
void EmulatorLoadModule();

// How often this process has loaded, allocated, freed, or grown the memory for graphs.
int64_t EmulatorBlockingCalls();
}

namespace emulator {

// Makes room for this many graphs at once. A GPU begins with room for none.
void GrowGraphMemory(int graphs);

// Whether cudaHostAlloc has returned this address.
bool IsPinnedHost(const void* address);

// Runs host code in a kernel's place.
void Enqueue(cudaStream_t stream, std::function<void()> work);

class Graph {
 public:
  // Captures what `enqueue` gives to `stream`, and instantiates it.
  Graph(cudaStream_t stream, const std::function<void()>& enqueue);
  Graph(const Graph&) = delete;
  ~Graph();

  void Launch(cudaStream_t stream) const;

 private:
  std::vector<std::function<void()>> work_;
};

}  // namespace emulator
