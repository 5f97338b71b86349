// How the last rank to arrive at a CPU call shares its job with the others, and resumes them.
#pragma once

#include <any>
#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "cpu/job.h"
#include "cpu/rendezvous.h"
#include "ffi/common/decode.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce::cpu {

struct Operands {
  const void* input = nullptr;
  void* output = nullptr;
  NormBuffers norm = {};
  std::vector<Array> arrays = {};  // a collective has only these
  std::any exchange = {};          // and an exchange only its description
};

// One rank's wait. Its thread spins briefly, because waking a thread costs more than a small sum.
// After that the thread returns to XLA, and the rank continues in a task of XLA's pool.
class Handoff : public Arrival, public std::enable_shared_from_this<Handoff> {
 public:
  explicit Handoff(Operands operands) : operands(std::move(operands)) {}

  ffi::Future future() const { return ffi::Future(promise_); }

  // By the rank's own thread.
  void Linger() {
    const auto end = std::chrono::steady_clock::now() + kLinger;
    while (state_ == kLingering && std::chrono::steady_clock::now() < end) {
      std::this_thread::yield();
    }
    if (state_.exchange(kGone) == kOffered) Finish();
  }

  // By the last rank's thread. No thread finishes for two ranks: the first one's program could
  // block in one of XLA's own collectives, waiting for the second.
  void Offer(std::shared_ptr<Job> job, ffi::ThreadPool& pool) {
    job_ = std::move(job);
    if (state_.exchange(kOffered) == kGone) {
      pool.Schedule([self = shared_from_this()] { self->Finish(); });
    }
  }

  void Fail(const std::exception& error) override { promise_.SetError(ToXla(error)); }

  const Operands operands;

 private:
  enum State { kLingering, kOffered, kGone };

  static constexpr std::chrono::microseconds kLinger{200};

  void Finish() {
    job_->Finish();
    promise_.SetAvailable();
  }

  ffi::Promise promise_;
  std::shared_ptr<Job> job_;
  std::atomic<State> state_ = kLingering;
};

}  // namespace jaxreduce::cpu
