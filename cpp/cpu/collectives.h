// Collectives among the CPU devices of one process, which read and write each other's buffers.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/collective.h"
#include "core/norm.h"
#include "cpu/job.h"

namespace jaxreduce::cpu {

// In rank order.
struct Buffers {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  std::vector<NormBuffers> norms = {};
  std::vector<std::span<const Array>> arrays = {};  // of a call on any number of them

  int ranks() const { return static_cast<int>(inputs.size()); }
};

std::shared_ptr<Job> MakeJob(const Collective& collective, Buffers buffers);

std::shared_ptr<Job> MakeCombinedJob(const Buffers& buffers);

// An all-reduce with the epilogue of core/norm.h.
std::shared_ptr<Job> MakeNormJob(const Collective& collective, const Norm& norm, Buffers buffers);

}  // namespace jaxreduce::cpu
