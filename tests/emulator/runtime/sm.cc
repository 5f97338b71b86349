#include "sm.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cstring>
#include <thread>

#include "errors.h"

constinit thread_local uint3 threadIdx, blockIdx;
constinit thread_local dim3 blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = (64 << 10) + 320;  // odd lines, to spread the tops over the cache
constexpr unsigned kPollsPerYield = 32;
constexpr unsigned kStallOdds = 4096;
constexpr std::chrono::microseconds kNap{30};

constinit thread_local Sm* sm = nullptr;

uint3 Unravel(unsigned i, dim3 shape) {
  return {i % shape.x, i / shape.x % shape.y, i / shape.x / shape.y};
}

}  // namespace

Sm::Sm(unsigned seed) : random_(seed) {
  sm = this;
  std::fesetenv(FE_DFL_ENV);  // a thread that one of XLA's starts would flush subnormals
  void* stacks = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (stacks == MAP_FAILED) Abort("there is no room for an SM's stacks");
  for (unsigned i = 0; i < kMaxThreads; ++i) {
    free_stacks_.emplace_back(static_cast<std::byte*>(stacks) + i * kStackBytes, kStackBytes);
  }
}

void Sm::RunBlock(const Kernel& kernel, unsigned block) {
  kernel_ = &kernel;
  gridDim = kernel.grid;
  blockDim = kernel.block;
  blockIdx = Unravel(block, gridDim);
  alive_ = Volume(blockDim);
  declared_.clear();
  threads_.resize(alive_);
  for (unsigned i = 0; i < alive_; ++i) {
    ready_.push_back(&(threads_[i] = {.index = Unravel(i, blockDim)}));
  }
  while (alive_ > 0 && !trapped) {
    if (ready_.empty()) {
      Abort(alive_, " of the ", threads_.size(), " threads of block ", block,
            " wait at a barrier that not all of its threads reach");
    }
    RunPass();
    if (!advanced_) std::this_thread::sleep_for(kNap);  // it waits for another block
  }
}

void Sm::RunPass() {
  pass_.swap(ready_);
  ready_.clear();
  std::rotate(pass_.begin(), pass_.begin() + random_() % pass_.size(), pass_.end());
  if (random_() % 2) std::reverse(pass_.begin(), pass_.end());
  advanced_ = false;
  for (Thread* thread : pass_) Step(*thread);
}

void Sm::Step(Thread& thread) {
  if (!thread.started) {
    thread.started = true;
    thread.fiber.Reset(free_stacks_.back(), [] {
      sm->kernel_->thread();
      sm->Exit();
    });
    free_stacks_.pop_back();
  }
  running_ = &thread;
  threadIdx = thread.index;
  thread.fiber.Resume();
  if (thread.ended) free_stacks_.push_back(thread.fiber.stack());
}

void Sm::Exit() {
  running_->ended = advanced_ = true;
  --alive_;
  running_->fiber.Pause();
  __builtin_unreachable();
}

void Sm::Yield() {
  ready_.push_back(running_);
  running_->fiber.Pause();
}

void Sm::Poll() {
  if (++running_->polls % kPollsPerYield == 0) Yield();
}

void Sm::MaybeStall() {
  if (random_() % kStallOdds != 0) return;
  for (unsigned passes = 1 + random_() % 8; passes > 0; --passes) Yield();
}

unsigned Sm::Wait(uint64_t key, unsigned threads, bool vote) {
  Barrier& barrier = barriers_[key];
  if (barrier.waiting.empty()) {
    barrier.expected = threads;
    barrier.votes = 0;
  } else if (barrier.expected != threads) {
    Abort("threads expect both ", barrier.expected, " and ", threads, " at one barrier");
  }
  advanced_ = true;
  barrier.votes += vote;
  barrier.waiting.push_back(running_);
  if (barrier.waiting.size() == threads) {
    for (Thread* thread : barrier.waiting) {
      thread->votes = barrier.votes;
      ready_.push_back(thread);
    }
    barrier.waiting.clear();
  }
  running_->fiber.Pause();
  return running_->votes;
}

void Sm::SyncWarp(uint32_t mask) {
  const unsigned warp = Number() / kWarp, lane = Number() % kWarp;
  if (!(mask >> lane & 1)) Abort("lane ", lane, " is not in the mask that it synchronizes");
  const unsigned lanes = std::min<unsigned>(kWarp, threads_.size() - warp * kWarp);
  Wait(uint64_t{mask} << 32 | warp, std::popcount(mask << (kWarp - lanes)), true);
}

uint32_t Sm::ShuffleXor(uint32_t mask, uint32_t value, unsigned lane_bits) {
  const unsigned source = Number() ^ lane_bits % kWarp;
  running_->offered = value;
  SyncWarp(mask);
  const bool defined = source < threads_.size() && mask >> source % kWarp & 1;
  value = defined ? threads_[source].offered : ~0u;
  SyncWarp(mask);
  return value;
}

uint32_t Sm::Votes(uint32_t mask, bool vote) {
  running_->offered = vote;
  SyncWarp(mask);
  uint32_t votes = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    if (mask >> lane & 1) votes |= threads_[Number() / kWarp * kWarp + lane].offered << lane;
  }
  SyncWarp(mask);
  return votes;
}

// Other kernels leave small counts and flags behind, which uniformly random words would never be.
void Sm::Declare(std::span<std::byte> variable) {
  if (std::ranges::count(declared_, variable.data()) > 0) return;
  declared_.push_back(variable.data());
  for (size_t at = 0; at < variable.size(); at += sizeof(uint32_t)) {
    const uint32_t random = random_(), words[] = {0, 1, ~0u, random};
    std::memcpy(&variable[at], &words[random % 4], std::min(sizeof(random), variable.size() - at));
  }
}

uint32_t Votes(uint32_t mask, bool vote) { return sm->Votes(mask, vote); }
void Declare(std::span<std::byte> variable) { sm->Declare(variable); }
void Yield() { sm->Yield(); }
void Poll() { sm->Poll(); }
void MaybeStall() { sm->MaybeStall(); }
void SyncWarp(uint32_t mask) { sm->SyncWarp(mask); }

uint32_t ShuffleXor(uint32_t mask, uint32_t value, unsigned lane_bits) {
  return sm->ShuffleXor(mask, value, lane_bits);
}

unsigned Barrier(unsigned id, unsigned threads, bool vote) {
  if (id >= 16) Abort("there is no barrier ", id);
  if (threads % kWarp != 0 && threads != Volume(blockDim)) {
    Abort("a barrier for ", threads, " threads is not for whole warps");
  }
  return sm->Wait(id, threads, vote);
}

void CheckLaunchBounds(unsigned most_threads, unsigned) {
  if (Volume(blockDim) > most_threads) {
    Abort("a kernel for at most ", most_threads, " threads was launched with ", Volume(blockDim));
  }
}

void Trap() {
  trapped = true;
  sm->Exit();
}

}  // namespace emulator
