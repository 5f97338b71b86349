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

constexpr std::chrono::seconds kNeighbourPatience{2};
constexpr std::chrono::milliseconds kFailureCheckPeriod{20};
constexpr std::chrono::milliseconds kStayAwake{1};  // waking up takes longer than many kernels

struct Waiter {
  MeetingPoint point;
  int device;
  Devices peers;  // those that have not come yet, as in `neighbours`
  Devices neighbours;
  std::atomic<bool> released = false;  // by the last to come, who also takes it out of the room

  bool Awaits(int peer) const { return std::ranges::count(peers, peer) > 0; }

  void Greet(int other) {
    std::erase(peers, other);
    std::erase(neighbours, other);
  }

  bool Satisfied() const { return peers.empty() && neighbours.empty(); }
};

struct Room {
  std::mutex mutex;
  std::condition_variable changed;
  std::list<Waiter*> waiters;
};

Room& TheRoom() {
  static auto* const room = new Room;
  return *room;
}

}  // namespace

void Meet(MeetingPoint point, Group& group, int rank, const Devices& neighbours,
          std::chrono::nanoseconds timeout) {
  const Devices& devices = group.devices();
  auto blame = [&](Cause cause, int device) {
    const auto culprit =
        static_cast<uint16_t>(std::ranges::find(devices, device) - devices.begin());
    group.Fail(rank, {cause, culprit});
  };
  Waiter me{point, devices[rank], {}, neighbours};
  for (int own : group.own_ranks()) me.peers.push_back(devices[own]);
  me.Greet(me.device);

  Room& room = TheRoom();
  std::unique_lock lock(room.mutex);
  for (auto at = room.waiters.begin(); at != room.waiters.end();) {
    Waiter& other = **at++;
    const bool expected =
        other.Awaits(me.device) || std::ranges::count(other.neighbours, me.device);
    if (other.point == point && expected) {
      other.Greet(me.device);
      me.Greet(other.device);
      if (other.Satisfied()) {
        room.waiters.remove(&other);
        other.released = true;
        room.changed.notify_all();
      }
    } else if (other.Awaits(me.device) && me.Awaits(other.device)) {
      blame(Cause::kDifferentCall, me.device);
    }
  }
  if (me.Satisfied()) return group.ThrowIfFailed();
  room.waiters.push_back(&me);
  lock.unlock();

  const Clock::time_point start = Clock::now();
  while (!me.released && Clock::now() - start < kStayAwake) std::this_thread::yield();
  if (me.released) return group.ThrowIfFailed();

  lock.lock();
  while (!me.released && !group.failed()) {
    const auto waited = Clock::now() - start;
    if (me.peers.empty() && waited > kNeighbourPatience) break;
    if (!me.peers.empty() && waited > timeout) {
      blame(Cause::kTimeout, me.peers.front());
    } else {
      room.changed.wait_for(lock, kFailureCheckPeriod);
    }
  }
  room.waiters.remove(&me);
  group.ThrowIfFailed();
}

}  // namespace jaxreduce::gpu
