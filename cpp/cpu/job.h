// The work of one call, in slices that the ranks' threads share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <functional>
#include <latch>
#include <memory>
#include <utility>
#include <vector>

#include "core/partition.h"

namespace jaxreduce::cpu {

class Job {
 public:
  Job(int64_t slices, std::function<void(int64_t)> run)
      : slices_(slices), run_(std::move(run)), unfinished_(slices) {}

  // One job with the slices of all of these.
  static std::shared_ptr<Job> Join(std::vector<std::shared_ptr<Job>> jobs) {
    std::vector<int64_t> starts = {0};
    for (const auto& job : jobs) starts.push_back(starts.back() + job->slices_);
    return std::make_shared<Job>(starts.back(), [starts, jobs = std::move(jobs)](int64_t slice) {
      const int64_t i = std::ranges::upper_bound(starts, slice) - starts.begin() - 1;
      jobs[i]->run_(slice - starts[i]);
    });
  }

  // Takes slices until none is left, and returns once all are done. It waits only for threads
  // that are in the middle of a slice, so it doesn't matter whether the others ever start.
  void Finish() {
    for (int64_t slice; (slice = next_++) < slices_;) {
      // XLA's threads flush subnormals to zero.
      std::fenv_t callers;
      std::fegetenv(&callers);
      std::fesetenv(FE_DFL_ENV);
      run_(slice);
      std::fesetenv(&callers);
      unfinished_.count_down();
    }
    unfinished_.wait();
  }

  int64_t slices() const { return slices_; }

 private:
  const int64_t slices_;
  const std::function<void(int64_t)> run_;
  std::atomic<int64_t> next_ = 0;
  std::latch unfinished_;
};

// A job of run(first, count) for every `step` of `length`.
template <class Run>
std::shared_ptr<Job> InSlices(int64_t length, int64_t step, Run run) {
  return std::make_shared<Job>(CeilDiv(length, step), [=](int64_t slice) {
    run(slice * step, std::min(step, length - slice * step));
  });
}

}  // namespace jaxreduce::cpu
