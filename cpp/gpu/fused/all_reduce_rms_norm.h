// All-reduce, residual, RMSNorm and FP8.
#pragma once

#include "core/collective.h"
#include "core/norm.h"
#include "gpu/comm/shape.h"
#include "platform/runtime.h"

namespace jaxreduce::gpu {

// If the rows fit the low-latency protocol and are not compressed, this is one kernel. Otherwise
// it is the usual all-reduce and then the epilogue, with the same bits. Rows are whole vectors.
void LaunchAllReduceNorm(const Collective& collective, const Norm& norm, const CommShape& comm,
                         const DeviceComm& device_comm, const void* input, void* total,
                         const NormBuffers& buffers, Stream stream);

}  // namespace jaxreduce::gpu
