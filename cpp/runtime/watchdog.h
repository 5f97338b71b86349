#pragma once

#include <functional>

namespace jaxreduce {

// Calls `check` every 50 ms on a thread of its own, until the process begins to exit.
void StartWatchdog(std::function<void()> check);

}  // namespace jaxreduce
