#pragma once

#include <memory>

#include "core/repacking.h"
#include "cpu/job.h"

namespace jaxreduce::cpu {

std::shared_ptr<Job> MakeRepackingJob(const Repacking& repacking);

}  // namespace jaxreduce::cpu
