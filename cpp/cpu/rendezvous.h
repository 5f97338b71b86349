// Where the ranks of a CPU group find each other's buffers. No thread blocks here. XLA runs more
// calls at once than it has threads, so a waiting rank could keep its peer from ever running.
#pragma once

#include <chrono>
#include <compare>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/failure.h"

namespace jaxreduce::cpu {

// Ranks run independent calls in different orders, so a call is known by its place in the
// compiled program, never by when it arrives.
struct CallKey {
  int64_t run;
  uint32_t site;
  int first_device;  // tells a call's groups apart

  auto operator<=>(const CallKey&) const = default;
};

// A rank that has reached a call.
class Arrival {
 public:
  virtual ~Arrival() = default;
  virtual void Fail(const std::exception& error) = 0;
};

using Arrivals = std::vector<std::shared_ptr<Arrival>>;

// The last rank to arrive gets everyone's arrivals in rank order, and has to resume them. The
// others get none; a watchdog fails them if the call is still incomplete after `timeout`.
// Throws if the group has failed.
Arrivals Arrive(CallKey key, const Devices& devices, int rank, std::shared_ptr<Arrival> arrival,
                std::chrono::nanoseconds timeout);

// Throws if any group has failed.
void ThrowIfAnyGroupFailed();

// Lets failed groups be used again. A call is known by its run, so none can be out of step.
void ForgetFailures();

}  // namespace jaxreduce::cpu
