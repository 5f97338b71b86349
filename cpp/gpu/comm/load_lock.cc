#include "gpu/comm/load_lock.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

namespace jaxreduce::gpu {
namespace {

// A run can wait, in a callback, for the very thread that wants to load. And that thread can wait
// for a lock of XLA's, which a run holds while it is held back.
constexpr std::chrono::nanoseconds kPatience = std::chrono::seconds(10);

struct OpenRun {
  std::multiset<std::thread::id> threads;
  bool is_awaited = true;
};

struct LoadLock {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<int64_t, OpenRun> runs;
  std::map<int64_t, Devices> loads;  // by ticket, so the oldest is the first
  int64_t tickets = 0;

  // Only the oldest counts, or two programs that both load would hold each other back.
  bool Admits(int64_t run, const Devices& devices) const {
    return loads.empty() || runs.contains(run) ||
           std::ranges::find_first_of(devices, loads.begin()->second) != devices.end();
  }

  bool IsQuiet() const {
    return std::ranges::none_of(runs, [](const auto& run) {
      return run.second.is_awaited && !run.second.threads.contains(std::this_thread::get_id());
    });
  }
};

LoadLock& TheLoadLock() {
  static auto* const load_lock = new LoadLock;
  return *load_lock;
}

}  // namespace

Launching::Launching(int64_t run, const Devices& devices, std::chrono::nanoseconds timeout)
    : run_(run) {
  LoadLock& state = TheLoadLock();
  std::unique_lock lock(state.mutex);
  // Peers in other processes are waiting for this rank meanwhile, and must not time out.
  state.changed.wait_for(lock, std::min(kPatience, timeout / 2),
                         [&] { return state.Admits(run, devices); });
  state.runs[run].threads.insert(thread_);
  state.changed.notify_all();
}

Launching::~Launching() {
  LoadLock& state = TheLoadLock();
  std::unique_lock lock(state.mutex);
  auto& threads = state.runs[run_].threads;
  threads.erase(threads.find(thread_));
  if (threads.empty()) {
    state.runs.erase(run_);
    state.changed.notify_all();
  } else if (!state.loads.empty() && !threads.contains(thread_)) {
    state.changed.wait_for(lock, kPatience, [&] { return !state.runs.contains(run_); });
  }
}

int64_t BeginLoading(const Devices& devices) {
  LoadLock& state = TheLoadLock();
  std::unique_lock lock(state.mutex);
  const int64_t ticket = ++state.tickets;
  state.loads[ticket] = devices;
  if (!state.changed.wait_for(lock, kPatience, [&] { return state.IsQuiet(); })) {
    for (auto& [_, run] : state.runs) run.is_awaited = false;
  }
  return ticket;
}

void EndLoading(int64_t ticket) {
  LoadLock& state = TheLoadLock();
  std::lock_guard lock(state.mutex);
  state.loads.erase(ticket);
  state.changed.notify_all();
}

}  // namespace jaxreduce::gpu
