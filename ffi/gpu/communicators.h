// What Python uses to connect GPUs, and to share and free their groups.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxreduce::gpu {

void ExportCommunicators(nanobind::module_& module);

}  // namespace jaxreduce::gpu
