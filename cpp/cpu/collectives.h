// Collectives among the CPU devices of one process, which read and write each other's buffers.
#pragma once

#include <memory>
#include <vector>

#include "core/collective.h"
#include "cpu/job.h"

namespace jaxreduce::cpu {

// In rank order.
struct Buffers {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
};

std::shared_ptr<Job> MakeJob(const Collective& collective, Buffers buffers);

}  // namespace jaxreduce::cpu
