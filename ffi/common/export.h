// The part of `Extension`, in jaxreduce/_src/runtime/extension.py, that all platforms share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>

#include <utility>
#include <vector>

#include "core/collective.h"
#include "core/norm.h"
#include "core/repacking.h"
#include "runtime/devices.h"
#include "runtime/settings.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

namespace nb = nanobind;

using Target = std::pair<const char*, XLA_FFI_Handler*>;

// `handler` gets each operation as a std::integral_constant, and returns its handler.
template <class Handler>
void AddCollectives(std::vector<Target>& targets, Handler handler) {
  for (Operation operation : kOperations) {
    targets.emplace_back(TraitsOf(operation).target, WithOperation(operation, handler));
  }
}

struct ExchangeHandlers {
  XLA_FFI_Handler *all_to_all, *permute, *ragged, *route, *dispatch, *combine;

  void AddTo(std::vector<Target>& targets) const {
    targets.insert(targets.end(), {{"jaxreduce_all_to_all", all_to_all},
                                   {"jaxreduce_collective_permute", permute},
                                   {"jaxreduce_ragged_all_to_all", ragged},
                                   {"jaxreduce_moe_route", route},
                                   {"jaxreduce_moe_dispatch", dispatch},
                                   {"jaxreduce_moe_combine", combine}});
  }
};

inline nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

// A type of state that XLA keeps for the handlers.
template <class State>
nb::dict StateType() {
  static auto type_info = xla::ffi::MakeTypeInfo<State>();
  nb::dict type;
  type["type_id"] = nb::capsule(&State::id);
  type["type_info"] = nb::capsule(&type_info);
  return type;
}

template <class Site>
void Export(nb::module_& module, XLA_FFI_Handler* instantiate,
            const std::vector<Target>& executors) {
  nb::dict targets, codecs, constants;
  for (auto [name, execute] : executors) {
    nb::dict stages;
    stages["instantiate"] = Capsule(instantiate);
    stages["execute"] = Capsule(execute);
    targets[name] = stages;
  }
  for (Compression codec : kCodecs) {
    const CodecTraits traits = TraitsOf(codec);
    codecs[traits.name] = nb::make_tuple(traits.values, traits.wire_bytes);
  }
  constants["PACK_ALIGNMENT"] = kPackAlignment;
  constants["MAX_RANKS"] = kMaxRanks;
  constants["MAX_NORM_ROW_BYTES"] = kMaxNormRowBytes;

  module.attr("call_site_type") = StateType<Site>();
  module.attr("targets") = targets;
  module.attr("codecs") = codecs;
  module.attr("constants") = constants;
  module.def("set_version", [](const char* version) { Site::version = version; });
  module.def("set_devices", SetDevices);
  module.def("timeout", [] { return std::chrono::duration<double>(Timeout()).count(); });
  module.def("live_call_sites", [] { return Site::alive.load(); });
}

}  // namespace jaxreduce
