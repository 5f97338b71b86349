#include "fiber.h"

#include <sanitizer/asan_interface.h>

#ifndef __x86_64__
#error "The emulator's context switch is written for x86-64."
#endif

// Trades the stack for the one in `*saved`, and passes `fiber` on to a function that starts there.
// swapcontext would make a system call each time.
extern "C" void SwapStacks(emulator::Fiber* fiber, void** saved);
asm(R"(
  .pushsection .text
SwapStacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov (%rsi), %rax
  mov %rsp, (%rsi)
  mov %rax, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

// What SwapStacks finds on a new stack.
struct FirstFrame {
  void* registers[6];
  void (*function)(Fiber*);
  void* return_address;
};

// The address sanitizer has to know which stack is in use. The thread sanitizer is not told, so it
// takes a block for one thread, and finds the races between blocks.
#ifdef __SANITIZE_ADDRESS__
void Leaving(const void* to, size_t bytes) { __sanitizer_start_switch_fiber(nullptr, to, bytes); }
void Arrived(const void** from, size_t* bytes) {
  __sanitizer_finish_switch_fiber(nullptr, from, bytes);
}
#else
void Leaving(const void*, size_t) {}
void Arrived(const void**, size_t*) {}
#endif

}  // namespace

void Fiber::Reset(std::span<std::byte> stack, void (*entry)()) {
  ASAN_UNPOISON_MEMORY_REGION(stack.data(), stack.size());
  auto* frame = reinterpret_cast<FirstFrame*>(stack.data() + stack.size()) - 1;
  *frame = {{}, Enter, nullptr};
  stack_ = stack;
  entry_ = entry;
  saved_ = frame;
}

void Fiber::Resume() {
  Leaving(stack_.data(), stack_.size());
  SwapStacks(this, &saved_);
  Arrived(nullptr, nullptr);
}

void Fiber::Pause() {
  Leaving(caller_stack_, caller_stack_bytes_);
  SwapStacks(this, &saved_);
  Arrived(&caller_stack_, &caller_stack_bytes_);
}

void Fiber::Enter(Fiber* fiber) {
  Arrived(&fiber->caller_stack_, &fiber->caller_stack_bytes_);
  fiber->entry_();
}

}  // namespace emulator
