// Whether XLA may still be loading code around one group's call.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

namespace jaxreduce::gpu {

// A call is cold in the first runs that reach it, however late its branch is first taken. It stays
// cold for the whole of such a run, because new code may follow the last turn of a loop.
class WarmUp {
 public:
  // For a JAX that can't run the pass which guards a program's branches.
  static void KeepCold() { keeps_cold_ = true; }

  // The first rank to ask decides for the group. The prologue keeps the ranks in the same run.
  bool IsColdIn(int64_t run) {
    std::lock_guard lock(mutex_);
    if (run != run_) {
      run_ = run;
      cold_ = cold_runs_left_ > 0;
      if (cold_ && !keeps_cold_) --cold_runs_left_;
    }
    return cold_;
  }

  // The call is now part of a graph, whose code is loaded. It leaves the graph while a profiler is
  // on, and ranks must not meet then, because they can notice the profiler at different calls.
  void NoteCapture() {
    std::lock_guard lock(mutex_);
    cold_runs_left_ = 0;
  }

 private:
  static inline std::atomic<bool> keeps_cold_ = false;

  std::mutex mutex_;
  int cold_runs_left_ = 2;  // XLA builds some graphs in a program's second run
  std::optional<int64_t> run_;
  bool cold_ = false;
};

}  // namespace jaxreduce::gpu
