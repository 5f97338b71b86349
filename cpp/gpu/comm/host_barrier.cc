#include "gpu/comm/host_barrier.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

namespace jaxreduce::gpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::nanoseconds kBystanderTimeout = std::chrono::seconds(5);
constexpr std::chrono::milliseconds kFailureCheckPeriod{20};
constexpr std::chrono::milliseconds kStayAwake{1};  // waking up takes longer than many kernels

struct Waiter {
  BarrierPoint point;
  int device;
  Devices peers;  // these two lists hold the devices that have not arrived yet
  Devices bystanders;
  Clock::time_point last_arrival = {};
  std::atomic<bool> released = false;  // by the last to arrive, which also removes it from the list

  bool Awaits(int peer) const { return std::ranges::count(peers, peer) > 0; }

  void MarkArrived(int other) {
    std::erase(peers, other);
    std::erase(bystanders, other);
    last_arrival = Clock::now();
  }

  bool Satisfied() const { return peers.empty() && bystanders.empty(); }
};

struct WaitList {
  std::mutex mutex;
  std::condition_variable changed;
  std::list<Waiter*> waiters;
  std::map<int, int64_t> parted;  // by device: the last run in which a wait for bystanders ran out
  int64_t arrivals = 0;

  bool HasParted(const Waiter& waiter) const {
    const auto it = parted.find(waiter.device);
    return it != parted.end() && it->second == waiter.point.run;
  }
};

WaitList& TheWaitList() {
  static auto* const wait_list = new WaitList;
  return *wait_list;
}

}  // namespace

bool HostBarrier(BarrierPoint point, Communicator& comm, int rank, const Devices& bystanders,
                 std::chrono::nanoseconds timeout) {
  const Devices& devices = comm.devices();
  auto blame = [&](Cause cause, int device) {
    comm.Fail(rank, Failure::Of(cause, std::ranges::find(devices, device) - devices.begin()));
  };
  Waiter me{point, devices[rank], {}, bystanders};
  for (int own : comm.own_ranks()) me.peers.push_back(devices[own]);
  me.MarkArrived(me.device);

  WaitList& wait_list = TheWaitList();
  std::unique_lock lock(wait_list.mutex);
  ++wait_list.arrivals;
  const bool has_parted = wait_list.HasParted(me);
  if (has_parted) me.bystanders.clear();
  for (auto at = wait_list.waiters.begin(); at != wait_list.waiters.end();) {
    Waiter& other = **at++;
    const bool expected =
        other.Awaits(me.device) || std::ranges::count(other.bystanders, me.device);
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
  auto leave = [&] {
    comm.ThrowIfFailed();
    return me.bystanders.empty() && !has_parted;
  };
  if (me.Satisfied()) return leave();
  wait_list.waiters.push_back(&me);
  lock.unlock();

  const Clock::time_point start = Clock::now();
  while (!me.released && Clock::now() - start < kStayAwake) std::this_thread::yield();
  if (me.released) return leave();

  // Peers in other processes are waiting for this rank meanwhile, and must not time out.
  const std::chrono::nanoseconds patience = std::min(kBystanderTimeout, timeout / 2);
  lock.lock();
  while (!me.released && !comm.failed()) {
    const Clock::time_point now = Clock::now();
    if (me.peers.empty() && (now - me.last_arrival > patience || wait_list.HasParted(me))) {
      for (int own : comm.own_ranks()) wait_list.parted[devices[own]] = point.run;
      for (int device : bystanders) wait_list.parted[device] = point.run;
      break;
    }
    if (!me.peers.empty() && now - start > timeout) {
      blame(Cause::kTimeout, me.peers.front());
    } else {
      wait_list.changed.wait_for(lock, kFailureCheckPeriod);
    }
  }
  wait_list.waiters.remove(&me);
  return leave();
}

int64_t HostBarrierCount() {
  std::lock_guard lock(TheWaitList().mutex);
  return TheWaitList().arrivals;
}

}  // namespace jaxreduce::gpu
