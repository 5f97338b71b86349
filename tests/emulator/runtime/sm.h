// An SM runs one block at a time, on one thread of the host, with a fiber for each CUDA thread.
//
// It works in passes. In a pass each thread that is ready runs until it ends, yields or comes to a
// barrier. The order changes from pass to pass, and a warp's lanes are not in lockstep.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <unordered_map>
#include <vector>

#include "emulator/block.h"
#include "fiber.h"

namespace emulator {

inline constexpr unsigned kMaxThreads = 1024;

struct Kernel {
  dim3 grid;
  dim3 block;
  std::function<void()> thread;
};

class Sm {
 public:
  explicit Sm(unsigned seed);

  void RunBlock(const Kernel& kernel, unsigned block);

  // These are for the running thread; see emulator/block.h.
  void Yield();
  void Poll();
  void MaybeStall();
  unsigned Wait(uint64_t barrier, unsigned threads, bool vote);
  void SyncWarp(uint32_t mask);
  uint32_t ShuffleXor(uint32_t mask, uint32_t value, unsigned lane_bits);
  uint32_t Votes(uint32_t mask, bool vote);
  void Declare(std::span<std::byte> variable);
  [[noreturn]] void Exit();

 private:
  struct Thread {
    Fiber fiber;
    uint3 index;
    bool started, ended;
    unsigned polls;
    unsigned votes;    // at its last barrier
    uint32_t offered;  // in a shuffle
  };

  struct Barrier {
    std::vector<Thread*> waiting;
    unsigned expected;
    unsigned votes;
  };

  void RunPass();
  void Step(Thread& thread);
  unsigned Number() const { return running_ - threads_.data(); }

  const Kernel* kernel_;
  std::vector<Thread> threads_;
  std::vector<Thread*> ready_, pass_;
  Thread* running_;
  unsigned alive_;
  bool advanced_;  // whether a thread has ended or come to a barrier in this pass
  std::unordered_map<uint64_t, Barrier> barriers_;
  std::vector<const std::byte*> declared_;  // the shared variables of this block
  std::vector<std::span<std::byte>> free_stacks_;
  std::minstd_rand random_;
};

}  // namespace emulator
