// A function with a stack of its own, which can pause and be resumed on the same thread.
#pragma once

#include <cstddef>
#include <span>

namespace emulator {

class Fiber {
 public:
  // Makes the next Resume call `entry`, which must never return.
  void Reset(std::span<std::byte> stack, void (*entry)());

  // Runs the fiber until it pauses.
  void Resume();

  // By the fiber itself.
  void Pause();

  std::span<std::byte> stack() const { return stack_; }

 private:
  static void Enter(Fiber* fiber);

  std::span<std::byte> stack_;
  void (*entry_)();
  void* saved_;  // the stack pointer of the side that isn't running
  const void* caller_stack_;
  size_t caller_stack_bytes_;
};

}  // namespace emulator
