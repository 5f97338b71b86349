#include "gpu/comm/registry.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "gpu/comm/load_lock.h"
#include "gpu/transport/probe.h"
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

// Whoever has named a communicator beyond its transport deals with its failures.
bool IsPrivate(const CommunicatorKey& key) { return key.first.find(' ') != std::string::npos; }

// A kernel cannot raise, and the program may never make the next call, which would raise.
void PrintNewFailures() {
  std::lock_guard lock(TheRegistry().mutex);
  for (auto& [key, entry] : TheRegistry().entries) {
    try {
      if (!entry.reported && !IsPrivate(key)) entry.comm->ThrowIfFailed();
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

template <class Colocate>
std::shared_ptr<Communicator> FindOrCreate(const CommunicatorKey& key, Colocate colocate) {
  auto& [mutex, entries] = TheRegistry();
  std::lock_guard lock(mutex);
  if (!entries.contains(key)) {
    const Loading loading;
    const auto& [name, devices] = key;
    std::vector<int> gpus;
    for (int device : devices)
      gpus.push_back(OrdinalOf(device) ? GpuOf(device) : kInAnotherProcess);
    const CommunicatorOptions options{.transport = &TransportOf(name)};
    entries.emplace(key,
                    Entry{std::make_shared<Communicator>(devices, gpus, colocate(gpus), options)});
    static std::once_flag started;
    std::call_once(started, [] {
      StartWatchdog(PrintNewFailures);
      std::atexit(CloseSharedCommunicators);
    });
  }
  return entries.at(key).comm;
}

}  // namespace

const Transport& TransportOf(std::string_view name) {
  return FindTransport(name.substr(0, name.find(' ')));
}

std::shared_ptr<Communicator> OpenCommunicator(const CommunicatorKey& key) {
  return FindOrCreate(key, [&](const std::vector<int>& gpus) {
    if (const auto absent = std::ranges::find(gpus, kInAnotherProcess); absent != gpus.end()) {
      throw Error("a program needs the workspaces of device ", key.second[absent - gpus.begin()],
                  ", which belongs to another process. Store the program with "
                  "jax.experimental.serialize_executable, or lower it in every process first.");
    }
    return ColocationOf(gpus);
  });
}

void AddSharedCommunicator(const CommunicatorKey& key, Colocation colocation) {
  FindOrCreate(key, [&](const std::vector<int>&) { return colocation; });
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
  for (const auto& [key, entry] : TheRegistry().entries) {
    if (!IsPrivate(key)) entry.comm->ThrowIfFailed();
  }
}

}  // namespace jaxreduce::gpu
