// What both extension modules hand to jax.ffi, and the functions that they share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>

#include <utility>
#include <vector>

#include "runtime/devices.h"
#include "runtime/settings.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

namespace nb = nanobind;

using Target = std::pair<const char*, XLA_FFI_Handler*>;

// Sets `site_type`, for register_ffi_type, and `targets`, by name, for register_ffi_target.
template <class State>
void Export(nb::module_& module, XLA_FFI_Handler* instantiate,
            const std::vector<Target>& executors) {
  static auto type_info = xla::ffi::MakeTypeInfo<State>();
  nb::dict site_type;
  site_type["type_id"] = nb::capsule(&State::id);
  site_type["type_info"] = nb::capsule(&type_info);
  module.attr("site_type") = site_type;

  nb::dict targets;
  for (auto [name, execute] : executors) {
    nb::dict stages;
    stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(instantiate));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(execute));
    targets[name] = stages;
  }
  module.attr("targets") = targets;

  module.def("set_devices", SetDevices);
  module.def("timeout", [] { return std::chrono::duration<double>(Timeout()).count(); });
  module.def("sites", [] { return State::alive.load(); });
}

}  // namespace jaxreduce
