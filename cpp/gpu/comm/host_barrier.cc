#include "gpu/comm/host_barrier.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

namespace jaxreduce::gpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kColocatedTimeout{2};
constexpr std::chrono::milliseconds kFailureCheckPeriod{20};
constexpr std::chrono::milliseconds kStayAwake{1};  // waking up takes longer than many kernels

struct Waiter {
  BarrierPoint point;
  int device;
  Devices peers;  // these two lists hold the devices that have not arrived yet
  Devices colocated;
  std::atomic<bool> released = false;  // by the last to arrive, which also removes it from the list

  bool Awaits(int peer) const { return std::ranges::count(peers, peer) > 0; }

  void MarkArrived(int other) {
    std::erase(peers, other);
    std::erase(colocated, other);
  }

  bool Satisfied() const { return peers.empty() && colocated.empty(); }
};

struct WaitList {
  std::mutex mutex;
  std::condition_variable changed;
  std::list<Waiter*> waiters;
};

WaitList& TheWaitList() {
  static auto* const wait_list = new WaitList;
  return *wait_list;
}

}  // namespace

void HostBarrier(BarrierPoint point, Communicator& comm, int rank, const Devices& colocated,
                 std::chrono::nanoseconds timeout) {
  const Devices& devices = comm.devices();
  auto blame = [&](Cause cause, int device) {
    const auto culprit =
        static_cast<uint16_t>(std::ranges::find(devices, device) - devices.begin());
    comm.Fail(rank, {cause, culprit});
  };
  Waiter me{point, devices[rank], {}, colocated};
  for (int own : comm.own_ranks()) me.peers.push_back(devices[own]);
  me.MarkArrived(me.device);

  WaitList& wait_list = TheWaitList();
  std::unique_lock lock(wait_list.mutex);
  for (auto at = wait_list.waiters.begin(); at != wait_list.waiters.end();) {
    Waiter& other = **at++;
    const bool expected = other.Awaits(me.device) || std::ranges::count(other.colocated, me.device);
    if (other.point == point && expected) {
      other.MarkArrived(me.device);
      me.MarkArrived(other.device);
      if (other.Satisfied()) {
        wait_list.waiters.remove(&other);
        other.released = true;
        wait_list.changed.notify_all();
      }
    } else if (other.Awaits(me.device) && me.Awaits(other.device)) {
      blame(Cause::kDifferentCall, me.device);
    }
  }
  if (me.Satisfied()) return comm.ThrowIfFailed();
  wait_list.waiters.push_back(&me);
  lock.unlock();

  const Clock::time_point start = Clock::now();
  while (!me.released && Clock::now() - start < kStayAwake) std::this_thread::yield();
  if (me.released) return comm.ThrowIfFailed();

  lock.lock();
  while (!me.released && !comm.failed()) {
    const auto waited = Clock::now() - start;
    if (me.peers.empty() && waited > kColocatedTimeout) break;
    if (!me.peers.empty() && waited > timeout) {
      blame(Cause::kTimeout, me.peers.front());
    } else {
      wait_list.changed.wait_for(lock, kFailureCheckPeriod);
    }
  }
  wait_list.waiters.remove(&me);
  comm.ThrowIfFailed();
}

}  // namespace jaxreduce::gpu
