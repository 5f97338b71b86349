// For the source that the emulator can't build.
#include "platform/graph_memory.h"

namespace jaxreduce::gpu {

void ReserveGraphMemory(int, const std::function<void(Stream)>&) {}  // there are no graphs

}  // namespace jaxreduce::gpu
