#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <span>

#include "queue.h"
#include "sm.h"

namespace emulator {

class Gpu {
 public:
  // The one that cudaSetDevice chose for this thread.
  static Gpu& Current();
  static std::span<Gpu> All();

  // Whether the kernel is new to this GPU.
  bool MarkLoaded(const void* kernel);

  // Returns when the kernel is done. Its blocks wait their turn for an SM, and then keep it.
  void Run(const Kernel& kernel);

  Backlog backlog;  // of all its streams
  std::atomic<size_t> allocated_bytes = 0;
  std::atomic<bool> has_imports = false;
  std::atomic<int> graphs = 0;
  std::atomic<int> room_for_graphs = 0;
  std::atomic<uint64_t> peers = 0;  // a bit for each GPU that it has access to

 private:
  struct Block {
    const Kernel* kernel;
    unsigned number;
    Backlog* unfinished;
  };

  void Serve(unsigned seed);

  std::mutex mutex_;
  std::set<const void*> loaded_;
  std::once_flag started_;
  Queue<Block> blocks_;
};

}  // namespace emulator
