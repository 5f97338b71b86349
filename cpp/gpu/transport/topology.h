// The physical GPUs. XLA counts devices; several devices may be one card.
#pragma once

#include <cstddef>
#include <future>
#include <string>
#include <utility>

#include "platform/check.h"

namespace jaxreduce::gpu {

// The CUDA runtime's number for the card behind one of this process's devices.
int CardOf(int device);
int CardOfOrdinal(int ordinal);

// Its PCI address, which is the same in every process of the host.
std::string BusOf(int card);

// How many of XLA's devices are this card.
int DevicesOn(int card);

inline int CardAttribute(int card, cudaDeviceAttr attribute) {
  int value = 0;
  Check(cudaDeviceGetAttribute(&value, attribute, card), "can't query GPU ", card);
  return value;
}

// From best to worst.
enum class Connection { kSameCard, kNvLink, kPcie, kHidden };

// Lets kernels on card `from` write to card `to`, and proves it once by writing a pattern.
// Throws an Error with the reason if they can't.
Connection Connect(int from, int to);

// The same for a card of another process, without the proof. kHidden is one that we can't see.
Connection LinkTo(int from, const std::string& bus);

// Some systems claim peer access and then drop the writes (an IOMMU or PCIe ACS in the way).
inline constexpr int kPatternBytes = 4096;
void WritePattern(int card, std::byte* target);
bool HoldsPattern(int card, const std::byte* memory);

// Runs `work` with `card` current. It gets a thread of its own, because the caller's may be one of
// XLA's, whose current context and capture mode must stay as they are.
template <class Work>
auto OnCard(int card, Work work) {
  auto select_and_work = [&] {
    Check(cudaSetDevice(card), "can't use GPU ", card);
    return work();
  };
  return std::async(std::launch::async, select_and_work).get();
}

}  // namespace jaxreduce::gpu
