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
  std::shared_ptr<Communicator> comm;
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
          if (!entry.reported) entry.comm->ThrowIfFailed();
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
void CloseSharedCommunicators() {
  std::lock_guard lock(TheRegistry().mutex);
  for (auto& [devices, entry] : TheRegistry().entries) {
    try {
      if (entry.comm->shared()) entry.comm->Close();
    } catch (const Error&) {  // after a trap, the GPU answers nothing
    }
  }
}

template <class MemberOf>
std::shared_ptr<Communicator> FindOrMake(const Devices& devices, MemberOf member_of) {
  auto& [mutex, entries] = TheRegistry();
  std::lock_guard lock(mutex);
  if (!entries.contains(devices)) {
    std::vector<Member> members;
    for (int device : devices) members.push_back(member_of(device));
    entries.emplace(devices, Entry{std::make_shared<Communicator>(devices, std::move(members))});
    static std::once_flag started;
    std::call_once(started, [] {
      StartWatchdog();
      std::atexit(CloseSharedCommunicators);
    });
  }
  return entries.at(devices).comm;
}

}  // namespace

std::shared_ptr<Communicator> OpenCommunicator(const Devices& devices) {
  return FindOrMake(devices, [&](int device) {
    if (!OrdinalOf(device)) {
      throw Error("a program needs the workspaces of device ", device,
                  ", which belongs to another process. They are shared when a program is lowered, "
                  "so lower this one in every process before you load it.");
    }
    return Member{GpuOf(device), DevicesOn(GpuOf(device))};
  });
}

void AddSharedCommunicator(const Devices& devices, int ranks_per_gpu, int sms) {
  FindOrMake(devices, [&](int device) {
    return Member{OrdinalOf(device) ? GpuOf(device) : Member::kElsewhere, ranks_per_gpu, sms};
  });
}

std::vector<CommunicatorState> ListCommunicators() {
  std::lock_guard lock(TheRegistry().mutex);
  std::vector<CommunicatorState> states;
  for (const auto& [devices, entry] : TheRegistry().entries) {
    states.push_back({devices, entry.comm.use_count() > 1, entry.comm->bytes()});
  }
  return states;
}

bool DropCommunicator(const Devices& devices) {
  auto& [mutex, entries] = TheRegistry();
  std::unique_lock lock(mutex);
  const auto it = entries.find(devices);
  if (it == entries.end() || it->second.comm.use_count() > 1) return false;
  std::shared_ptr<Communicator> comm = std::move(entries.extract(it).mapped().comm);
  lock.unlock();
  comm->Close();
  OnGpu(comm->gpu(comm->own_ranks().front()), [&] { comm.reset(); });
  return true;
}

void ThrowIfAnyGroupFailed() {
  std::lock_guard lock(TheRegistry().mutex);
  for (const auto& [devices, entry] : TheRegistry().entries) entry.comm->ThrowIfFailed();
}

}  // namespace jaxreduce::gpu
