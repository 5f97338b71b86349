#include "comm/meeting.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>

namespace jaxreduce::gpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kNeighbourPatience{2};
constexpr std::chrono::milliseconds kFailureCheckPeriod{20};

struct Waiter {
  MeetingPoint point;
  int device;
  Devices peers;  // those that have not come yet, as in `neighbours`
  Devices neighbours;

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

// Keeps a waiter in the room for as long as it lives. Made and destroyed under the room's mutex.
class Seat {
 public:
  explicit Seat(Waiter& waiter) : at_(TheRoom().waiters.insert(TheRoom().waiters.end(), &waiter)) {}
  Seat(const Seat&) = delete;
  ~Seat() { TheRoom().waiters.erase(at_); }

 private:
  std::list<Waiter*>::iterator at_;
};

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
  bool released_one = false;
  for (Waiter* other : room.waiters) {
    const bool expected =
        other->Awaits(me.device) || std::ranges::count(other->neighbours, me.device);
    if (other->point == point && expected) {
      other->Greet(me.device);
      me.Greet(other->device);
      released_one |= other->Satisfied();
    } else if (other->Awaits(me.device) && me.Awaits(other->device)) {
      blame(Cause::kDifferentCall, me.device);
    }
  }
  if (released_one) room.changed.notify_all();

  const Seat seat(me);
  const Clock::time_point start = Clock::now();
  while (true) {
    group.ThrowIfFailed();
    const auto waited = Clock::now() - start;
    if (me.peers.empty() && (me.neighbours.empty() || waited > kNeighbourPatience)) return;
    if (!me.peers.empty() && waited > timeout) {
      blame(Cause::kTimeout, me.peers.front());
    } else {
      room.changed.wait_for(lock, kFailureCheckPeriod);
    }
  }
}

}  // namespace jaxreduce::gpu
