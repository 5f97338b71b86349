// A stream is a thread that does one piece of work after the other.
#include <cstring>
#include <map>
#include <thread>

#include "driver.h"
#include "emulator/driver.h"
#include "errors.h"
#include "gpu.h"
#include "variables.h"

using namespace emulator;

struct CUstream_st {
 public:
  ~CUstream_st() {
    queue_.Push(nullptr);
    thread_.join();
  }

  Gpu& gpu() const { return gpu_; }

  std::vector<std::function<void()>>* capture = nullptr;  // takes the work while it is set

  cudaError_t Enqueue(std::function<void()> work) {
    if (capture) {
      capture->push_back(std::move(work));
      return cudaSuccess;
    }
    const auto lock = LockDriver();
    backlog_.Add(1);
    gpu_.backlog.Add(1);
    queue_.Push(std::move(work));
    return Report(KernelStatus());
  }

  cudaError_t Synchronize() {
    backlog_.Drain();
    return Report(KernelStatus());
  }

 private:
  void Serve() {
    while (const std::function<void()> work = queue_.Pop()) {
      work();
      gpu_.backlog.Add(-1);
      backlog_.Add(-1);
    }
  }

  Gpu& gpu_ = Gpu::Current();
  Queue<std::function<void()>> queue_;
  Backlog backlog_;
  std::thread thread_{&CUstream_st::Serve, this};
};

static CUstream_st& Resolve(cudaStream_t stream) {
  thread_local std::map<Gpu*, CUstream_st> own;
  return stream == cudaStreamPerThread ? own[&Gpu::Current()] : *stream;
}

cudaError_t emulator::Launch(const cudaLaunchConfig_t& config, const void* function,
                             std::function<void()> thread) {
  const unsigned threads = Volume(config.blockDim);
  if (threads == 0 || threads > kMaxThreads) Abort("a block can't have ", threads, " threads");
  if (Volume(config.gridDim) == 0) Abort("a grid can't be empty");
  // The collectives use clusters only for their placement, and may start after the previous kernel.
  if (config.numAttrs && kArchitecture < 90) Abort("clusters and dependent launches need sm_90");
  CUstream_st& stream = Resolve(config.stream);
  Gpu* const gpu = &stream.gpu();
  if (gpu != &Gpu::Current()) Abort("a kernel was launched on a stream of another GPU");
  if (const cudaError_t error = LoadKernel(function)) return error;
  const Kernel kernel{config.gridDim, config.blockDim, std::move(thread)};
  return stream.Enqueue([=] { gpu->Run(kernel); });
}

void emulator::Enqueue(cudaStream_t stream, std::function<void()> work) {
  Resolve(stream).Enqueue(std::move(work));
}

Graph::Graph(cudaStream_t stream, const std::function<void()>& enqueue) {
  Resolve(stream).capture = &work_;
  enqueue();
  Resolve(stream).capture = nullptr;
  GrowGraphMemory(++Gpu::Current().graphs);
}

Graph::~Graph() { --Gpu::Current().graphs; }

void Graph::Launch(cudaStream_t stream) const {
  for (const std::function<void()>& work : work_) Resolve(stream).Enqueue(work);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Resolve(stream).Synchronize(); }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = Resolve(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return Resolve(stream).Enqueue([=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return Resolve(stream).Enqueue([=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, cudaStreamPerThread);
  return cudaStreamSynchronize(cudaStreamPerThread);
}
