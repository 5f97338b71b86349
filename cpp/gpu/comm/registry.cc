#include "gpu/comm/registry.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "gpu/comm/load_lock.h"
#include "gpu/transport/probe.h"
#include "gpu/transport/topology.h"
#include "runtime/watchdog.h"

namespace jaxreduce::gpu {
namespace {

struct Entry {
  std::shared_ptr<Communicator> comm;
  bool reported = false;
};

struct Registry {
  std::mutex mutex;
  std::map<CommunicatorKey, Entry> entries;
};

// Never destroyed: at exit, kernels may still be running and CUDA may be gone.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

// A kernel cannot raise, and the program may never make the next call, which would raise.
void PrintNewFailures() {
  std::lock_guard lock(TheRegistry().mutex);
  for (auto& [key, entry] : TheRegistry().entries) {
    try {
      if (!entry.reported) entry.comm->ThrowIfFailed();
    } catch (const Error& error) {
      std::fprintf(stderr, "%s\n", error.what());
      entry.reported = true;
    }
  }
}

// This runs after Python's exit handlers, in which JAX waits for the other processes. Until then,
// those processes may depend on runs that XLA has not yet launched here.
void CloseSharedCommunicators() {
  std::lock_guard lock(TheRegistry().mutex);
  for (auto& [key, entry] : TheRegistry().entries) {
    try {
      if (entry.comm->shared()) entry.comm->Close();
    } catch (const Error&) {  // after a trap, every call to the GPU fails
    }
  }
}

template <class MemberOf>
std::shared_ptr<Communicator> FindOrCreate(const CommunicatorKey& key, MemberOf member_of) {
  auto& [mutex, entries] = TheRegistry();
  std::lock_guard lock(mutex);
  if (!entries.contains(key)) {
    const Loading loading;
    const auto& [transport, devices] = key;
    std::vector<Member> members;
    for (int device : devices) members.push_back(member_of(device));
    const CommunicatorOptions options{.transport = &FindTransport(transport)};
    entries.emplace(key, Entry{std::make_shared<Communicator>(devices, members, options)});
    static std::once_flag started;
    std::call_once(started, [] {
      StartWatchdog(PrintNewFailures);
      std::atexit(CloseSharedCommunicators);
    });
  }
  return entries.at(key).comm;
}

}  // namespace

std::shared_ptr<Communicator> OpenCommunicator(const CommunicatorKey& key) {
  return FindOrCreate(key, [&](int device) {
    if (!OrdinalOf(device)) {
      throw Error("a program needs the workspaces of device ", device,
                  ", which belongs to another process. They are shared when a program is lowered, "
                  "so lower this one in every process before you load it.");
    }
    const int gpu = GpuOf(device);
    return Member{gpu, {DevicesOn(gpu), SmCount(gpu)}};
  });
}

void AddSharedCommunicator(const CommunicatorKey& key, GpuShare share) {
  FindOrCreate(key, [&](int device) {
    return Member{OrdinalOf(device) ? GpuOf(device) : Member::kInAnotherProcess, share};
  });
}

std::vector<CommunicatorState> ListCommunicators() {
  std::lock_guard lock(TheRegistry().mutex);
  std::vector<CommunicatorState> states;
  for (const auto& [key, entry] : TheRegistry().entries) {
    states.push_back({key, entry.comm.use_count() > 1, entry.comm->bytes()});
  }
  return states;
}

void DropCommunicator(const CommunicatorKey& key) {
  auto& [mutex, entries] = TheRegistry();
  std::unique_lock lock(mutex);
  const auto it = entries.find(key);
  if (it == entries.end() || it->second.comm.use_count() > 1 || ProbeHangs()) return;
  std::shared_ptr<Communicator> comm = std::move(entries.extract(it).mapped().comm);
  lock.unlock();
  comm->Close();
}

void ThrowIfAnyGroupFailed() {
  std::lock_guard lock(TheRegistry().mutex);
  for (const auto& [key, entry] : TheRegistry().entries) entry.comm->ThrowIfFailed();
}

}  // namespace jaxreduce::gpu
