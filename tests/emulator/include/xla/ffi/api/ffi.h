// XLA's header, changed so that a handler for a CPU device gets a GPU's stream and ordinal.
#pragma once

#include <cuda_runtime.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>

#include "platform/runtime.h"
#include_next "xla/ffi/api/ffi.h"

namespace emulator {

// XLA uses the results as soon as a handler returns, so the end of the loan waits for the kernels.
class LentStream {
 public:
  explicit LentStream(int device) : stream_(Select(device)) {}
  operator cudaStream_t() const { return stream_.get(); }

 private:
  struct Finish {
    void operator()(cudaStream_t stream) const {
      if (cudaStreamSynchronize(stream) == cudaSuccess) return;
      std::cerr << "emulator: a kernel trapped\n";
      std::abort();
    }
  };

  static cudaStream_t Select(int device) {
    static std::mutex mutex;
    static auto& streams = *new std::map<int, cudaStream_t>;
    std::lock_guard lock(mutex);
    cudaSetDevice(jaxreduce::gpu::GpuOfOrdinal(device));
    if (!streams[device]) cudaStreamCreateWithFlags(&streams[device], cudaStreamNonBlocking);
    return streams[device];
  }

  std::unique_ptr<CUstream_st, Finish> stream_;
};

}  // namespace emulator

namespace xla::ffi {

struct LocalOrdinal {};

// A GPU's ordinal counts within its process. A CPU device's is its global id, which starts at a
// multiple of 2048 in each process.
template <>
struct CtxDecoding<LocalOrdinal> {
  using Type = int32_t;

  static std::optional<Type> Decode(const XLA_FFI_Api* api, auto* context, DiagnosticEngine& log) {
    return *CtxDecoding<DeviceOrdinal>::Decode(api, context, log) % 2048;
  }
};

template <>
struct CtxDecoding<PlatformStream<cudaStream_t>> {
  using Type = emulator::LentStream;

  static std::optional<Type> Decode(const XLA_FFI_Api* api, auto* context, DiagnosticEngine& log) {
    return Type(*CtxDecoding<LocalOrdinal>::Decode(api, context, log));
  }
};

}  // namespace xla::ffi

#define DeviceOrdinal LocalOrdinal
