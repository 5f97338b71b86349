#include "runtime/failure.h"

namespace jaxreduce {
namespace {

const char* Explain(Cause cause) {
  switch (cause) {
    case Cause::kDifferentCall:
      return "was in a different call than its peers. Every rank of a group must make the same "
             "calls in the same order.";
    case Cause::kOverlap:
      return "ran two calls at once. Calls on one group must run one after the other: remove "
             "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT from XLA_FLAGS, and keep them "
             "on one stream.";
    case Cause::kNoLaunch:
      return "could not launch its kernel; its own error says why.";
    case Cause::kTimeout:
      return "did not arrive within JAXREDUCE_TIMEOUT. Check that every rank makes the call, or "
             "raise the timeout.";
    case Cause::kNone:
      break;
  }
  ThrowUnsupported("cause of failure", cause);
}

}  // namespace

Error DescribeLateChunk(int chunk) {
  return Error("async_input_matmul gave up on chunk ", chunk,
               ": its signal was not raised within JAXREDUCE_TIMEOUT. Check that the producer "
               "runs beside the matmul, and writes to the buffer of `signals` itself.");
}

Error Describe(Failure failure, const Devices& devices, const char* advice) {
  std::string list;
  for (int device : devices) list += Concat(list.empty() ? "" : ", ", device);
  return Error("the group of devices (", list, ") has failed: rank ", failure.rank, " (",
               NameOf(devices[failure.rank]), ") ", Explain(failure.cause), advice,
               " The group stays failed until jaxreduce.release() frees it.");
}

}  // namespace jaxreduce
