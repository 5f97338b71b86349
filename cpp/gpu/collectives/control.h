// What comes before and between a communicator's collectives.
#pragma once

#include "gpu/comm/communicator.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// Call this before the communicator's first launch. platform/launch.h explains why.
void PrepareGpus(const Communicator& comm);

// Call this too if the process has several ranks. platform/graph_memory.h explains why.
void PrepareForGraphs(const Communicator& comm);

// Unlike a memset, this runs no kernel that the driver might have to load.
void LaunchSetWord(uint32_t* word, uint32_t value, Stream stream);

// Later calls on this stream pair only with peers' calls of the same run.
void LaunchBeginRun(const DeviceComm& comm, uint32_t run, Stream stream);

void LaunchBarrier(const DeviceComm& comm, Stream stream);

}  // namespace jaxreduce::gpu
