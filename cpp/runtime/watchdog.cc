#include "runtime/watchdog.h"

#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

namespace jaxreduce {
namespace {

using namespace std::chrono_literals;

// Never destroyed, because the threads are detached.
std::timed_mutex& Checking() {
  static auto* const mutex = new std::timed_mutex;
  return *mutex;
}

// A check reads memory that is unmapped later in the exit, so none may start from here on.
void Stop() { static_cast<void>(Checking().try_lock_until(std::chrono::system_clock::now() + 1s)); }

}  // namespace

void StartWatchdog(std::function<void()> check) {
  static std::once_flag registered;
  std::call_once(registered, [] { std::atexit(Stop); });
  std::thread([check = std::move(check)] {
    while (true) {
      std::this_thread::sleep_for(50ms);
      std::lock_guard lock(Checking());
      check();
    }
  }).detach();
}

}  // namespace jaxreduce
