// The GPU's host code with a thread for each rank, as under XLA, on several emulated GPUs.
#include <algorithm>

#include "gpu/collectives/control.h"
#include "gpu/collectives/launch.h"
#include "gpu/comm/host_barrier.h"
#include "gpu/comm/registry.h"
#include "platform/check.h"
#include "runner.h"

namespace jaxreduce::gpu {
namespace {

using namespace std::chrono_literals;

constexpr Collective kSum{Dtype::kFloat32, 1024, {Algorithm::kOneShot, Protocol::kLowLatency}};

// What a prologue and a collective's handler do. Returns the sum of the ranks' `value`.
float Sum(const Devices& devices, int rank, int64_t run, float value,
          std::chrono::nanoseconds timeout = 60s) {
  Communicator& comm = *OpenCommunicator({"peer", devices});
  PrepareGpus(comm);
  Check(cudaSetDevice(comm.gpu(rank)), "can't use a GPU");
  const uint32_t site = devices.size();
  const DeviceComm device_comm = comm.DeviceCommOf(rank, site, timeout);
  const std::vector<float> input(kSum.count, value);
  std::vector<float> output(kSum.count);
  Expect(comm.EnterRun(rank, run) && !comm.EnterRun(rank, run), "one entry into a run");
  HostBarrier({run, site, 0}, comm, rank, {}, timeout);
  LaunchBeginRun(device_comm, run, cudaStreamPerThread);
  Launch(kSum, MakePlan(kSum, comm.shape()), device_comm, input.data(), output.data(),
         cudaStreamPerThread);
  Check(cudaStreamSynchronize(cudaStreamPerThread), "a kernel failed");
  Expect(std::ranges::count(output, output[0]) == kSum.count, "equal sums");
  return output[0];
}

// Each device is in a row and in a column of a 2 x 3 mesh. The threads race to open the groups.
void RowsAndColumns() {
  OnThreads(6, [](int device) {
    const int row = device / 3, column = device % 3;
    for (int run = 1; run <= 20; ++run) {
      const float of_row = Sum({3 * row, 3 * row + 1, 3 * row + 2}, column, run, device + run);
      Expect(Sum({column, column + 3}, row, run, of_row) == 15 + 6 * run, "the mesh's sum");
      ThrowIfAnyGroupFailed();
    }
  });
}

void BystandersInOtherGroups() {
  OnThreads(4, [](int device) {
    Communicator& comm = *OpenCommunicator({"peer", {device & 2, device | 1}});
    for (int step = 0; step < 200; ++step) {
      Expect(HostBarrier({1, 1, step}, comm, device & 1, {device ^ 2}, 60s), "the bystander");
    }
  });
}

void MemoryIsReturned() {
  auto free_bytes = [] {
    size_t free, total;
    Check(cudaMemGetInfo(&free, &total), "can't query memory");
    return free;
  };
  PeerTransport().Connect(0, 0);  // which keeps a page
  const size_t before = free_bytes();
  Communicator({0, 1}, {0, 0}, ColocationOf({0}));
  Expect(free_bytes() == before, "all memory back from a group");
  const CommunicatorOptions too_large{.workspace_bytes = static_cast<int64_t>(before) + 1};
  ExpectError([&] { Communicator({0, 1}, {0, 0}, ColocationOf({0}), too_large); }, "out of memory");
  Expect(free_bytes() == before, "all memory back from a group that could not be made");
}

// The emulator aborts if this thread, which is on GPU 0, frees the other GPUs' memory itself.
void AnyThreadFrees() {
  const CommunicatorOptions too_large{.workspace_bytes = int64_t{1} << 31};
  ExpectError([&] { Communicator({6, 7}, {6, 7}, ColocationOf({6, 7}), too_large); },
              "out of memory");
}

void PeerNeverComes() {
  const Devices devices = {2, 1, 0};
  const std::string blame = "rank 2 (device 0) did not arrive";
  PrepareGpus(*OpenCommunicator({"peer", devices}));
  OnThreads(2, [&](int rank) { ExpectError([&] { Sum(devices, rank, 1, 0, 500ms); }, blame); });
  ExpectError([&] { Sum(devices, 2, 1, 0); }, blame);
  ExpectError(ThrowIfAnyGroupFailed, "has failed");
}

void PeerInADifferentRun() {
  OnThreads(2, [](int rank) {
    ExpectError([&] { Sum({1, 0}, rank, 1 + rank, 0); }, "in a different call");
  });
}

}  // namespace
}  // namespace jaxreduce::gpu

int main(int argc, char** argv) {
  using namespace jaxreduce::gpu;
  return jaxreduce::RunTests(argc, argv,
                             {{"rows_and_columns", RowsAndColumns},
                              {"bystanders_in_other_groups", BystandersInOtherGroups},
                              {"memory_is_returned", MemoryIsReturned},
                              {"any_thread_frees", AnyThreadFrees},
                              {"peer_never_comes", PeerNeverComes},
                              {"peer_in_a_different_run", PeerInADifferentRun}});
}
