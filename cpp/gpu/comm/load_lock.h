// Keeps one thread from loading code while the runs of another are only partly launched.
// gpu/collectives/launch_guard.h says why.
#pragma once

#include <chrono>
#include <cstdint>
#include <thread>

#include "runtime/devices.h"

namespace jaxreduce::gpu {

// Lives while a device's thread launches a run on `devices`. It first waits for the loading to end.
class Launching {
 public:
  Launching(int64_t run, const Devices& devices, std::chrono::nanoseconds timeout);
  Launching(const Launching&) = delete;
  ~Launching();

 private:
  const int64_t run_;
  const std::thread::id thread_ = std::this_thread::get_id();
};

// Holds back new runs, and waits until the others are launched. The result is for EndLoading.
// A run that is held back has a lock of XLA's, so the load must be brief and must not autotune.
//
// XLA gives each device one thread for programs that have several, so those are launched in turn.
// If such a program is the one that loads, `devices` are its own. Runs that use one of them are not
// held back, because it may be queued behind them. Their threads stay together to the end instead.
int64_t BeginLoading(const Devices& devices);
void EndLoading(int64_t ticket);

// The two as a scope.
class Loading {
 public:
  explicit Loading(const Devices& devices = {}) : ticket_(BeginLoading(devices)) {}
  Loading(const Loading&) = delete;
  ~Loading() { EndLoading(ticket_); }

 private:
  const int64_t ticket_;
};

}  // namespace jaxreduce::gpu
