// The methods that `GpuExtension` adds in jaxreduce/_src/runtime/extension.py.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxreduce::gpu {

void ExportCommunicators(nanobind::module_& module);

}  // namespace jaxreduce::gpu
