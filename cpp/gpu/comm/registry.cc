#include "gpu/comm/registry.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

namespace jaxreduce::gpu {
namespace {

constexpr std::chrono::milliseconds kWatchdogPeriod{50};

struct Entry {
  std::shared_ptr<Group> group;
  bool reported = false;
};

struct Registry {
  std::mutex mutex;
  std::map<Devices, Entry> entries;
};

// Never destroyed: at exit, kernels may still be running and CUDA may be gone.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

// A kernel can't raise, and the program may never make the next call that would. So say it at once.
void StartWatchdog() {
  static std::atomic<bool> done = false;
  static std::thread* const watchdog = new std::thread([] {
    for (; !done; std::this_thread::sleep_for(kWatchdogPeriod)) {
      std::lock_guard lock(TheRegistry().mutex);
      for (auto& [devices, entry] : TheRegistry().entries) {
        try {
          if (!entry.reported) entry.group->ThrowIfFailed();
        } catch (const Error& error) {
          std::fprintf(stderr, "%s\n", error.what());
          entry.reported = true;
        }
      }
    }
  });
  // The records are CUDA's memory, which may be unmapped later in the exit.
  std::atexit([] {
    done = true;
    watchdog->join();
  });
}

// After Python's own exit handlers, in which JAX waits for the other processes: until then, they
// may need runs that XLA has not yet launched here.
void CloseSharedGroups() {
  std::lock_guard lock(TheRegistry().mutex);
  for (auto& [devices, entry] : TheRegistry().entries) {
    try {
      if (entry.group->shared()) entry.group->Close();
    } catch (const Error&) {  // after a trap, the card answers nothing
    }
  }
}

template <class MemberOf>
std::shared_ptr<Group> FindOrMake(const Devices& devices, MemberOf member_of) {
  auto& [mutex, entries] = TheRegistry();
  std::lock_guard lock(mutex);
  if (!entries.contains(devices)) {
    std::vector<Member> members;
    for (int device : devices) members.push_back(member_of(device));
    entries.emplace(devices, Entry{std::make_shared<Group>(devices, std::move(members))});
    static std::once_flag started;
    std::call_once(started, [] {
      StartWatchdog();
      std::atexit(CloseSharedGroups);
    });
  }
  return entries.at(devices).group;
}

}  // namespace

std::shared_ptr<Group> OpenGroup(const Devices& devices) {
  return FindOrMake(devices, [&](int device) {
    if (!OrdinalOf(device)) {
      throw Error("a program needs the workspaces of device ", device,
                  ", which belongs to another process. They are shared when a program is lowered, "
                  "so lower this one in every process before you load it.");
    }
    return Member{CardOf(device), DevicesOn(CardOf(device))};
  });
}

void AddSharedGroup(const Devices& devices, int sharers, int sms) {
  FindOrMake(devices, [&](int device) {
    return Member{OrdinalOf(device) ? CardOf(device) : Member::kElsewhere, sharers, sms};
  });
}

std::vector<GroupState> ListGroups() {
  std::lock_guard lock(TheRegistry().mutex);
  std::vector<GroupState> states;
  for (const auto& [devices, entry] : TheRegistry().entries) {
    states.push_back({devices, entry.group.use_count() > 1, entry.group->bytes()});
  }
  return states;
}

bool DropGroup(const Devices& devices) {
  auto& [mutex, entries] = TheRegistry();
  std::unique_lock lock(mutex);
  const auto it = entries.find(devices);
  if (it == entries.end() || it->second.group.use_count() > 1) return false;
  std::shared_ptr<Group> group = std::move(entries.extract(it).mapped().group);
  lock.unlock();
  group->Close();
  OnCard(group->card(group->own_ranks().front()), [&] { group.reset(); });
  return true;
}

void CheckGroups() {
  std::lock_guard lock(TheRegistry().mutex);
  for (const auto& [devices, entry] : TheRegistry().entries) entry.group->ThrowIfFailed();
}

}  // namespace jaxreduce::gpu
