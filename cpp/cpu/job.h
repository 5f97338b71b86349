// The work of one call, in chunks that the ranks' threads share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <functional>
#include <latch>
#include <memory>
#include <utility>

#include "core/partition.h"

namespace jaxreduce::cpu {

class Job {
 public:
  Job(int64_t chunks, std::function<void(int64_t)> run)
      : chunks_(chunks), run_(std::move(run)), unfinished_(chunks) {}

  // Takes chunks until none is left, and returns once all are done. It waits only for threads
  // that are in the middle of a chunk, so it doesn't matter whether the others ever start.
  void Finish() {
    for (int64_t chunk; (chunk = next_++) < chunks_;) {
      // XLA's threads flush subnormals to zero.
      std::fenv_t callers;
      std::fegetenv(&callers);
      std::fesetenv(FE_DFL_ENV);
      run_(chunk);
      std::fesetenv(&callers);
      unfinished_.count_down();
    }
    unfinished_.wait();
  }

  int64_t chunks() const { return chunks_; }

 private:
  const int64_t chunks_;
  const std::function<void(int64_t)> run_;
  std::atomic<int64_t> next_ = 0;
  std::latch unfinished_;
};

// A job of run(first, count) for every `step` of `length`.
template <class Run>
std::shared_ptr<Job> InChunks(int64_t length, int64_t step, Run run) {
  return std::make_shared<Job>(CeilDiv(length, step), [=](int64_t chunk) {
    run(chunk * step, std::min(step, length - chunk * step));
  });
}

}  // namespace jaxreduce::cpu
