// What Python uses to connect GPUs, and to share and free their groups.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxreduce::gpu {

void ExportGroups(nanobind::module_& module);

}  // namespace jaxreduce::gpu
