// XLA's header, with a stream for the handlers that it calls for CPU devices, which have none.
#pragma once

#include <cuda_runtime.h>

#include <cstdlib>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>

#include "comm/cards.h"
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
    cudaSetDevice(jaxreduce::gpu::CardOf(device));
    if (!streams[device]) cudaStreamCreateWithFlags(&streams[device], cudaStreamNonBlocking);
    return streams[device];
  }

  std::unique_ptr<CUstream_st, Finish> stream_;
};

}  // namespace emulator

template <>
struct xla::ffi::CtxDecoding<xla::ffi::PlatformStream<cudaStream_t>> {
  using Type = emulator::LentStream;

  static std::optional<Type> Decode(const XLA_FFI_Api* api, auto* context, DiagnosticEngine& log) {
    return Type(*CtxDecoding<DeviceOrdinal>::Decode(api, context, log));
  }
};
