#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

namespace emulator {

// First in, first out, between threads.
template <class Item>
class Queue {
 public:
  void Push(Item item) {
    std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    filled_.notify_one();
  }

  Item Pop() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return !items_.empty(); });
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<Item> items_;
};

// Counts unfinished work.
class Backlog {
 public:
  void Add(int count) {
    std::lock_guard lock(mutex_);
    count_ += count;
    if (count_ == 0) emptied_.notify_all();
  }

  void Drain() {
    std::unique_lock lock(mutex_);
    emptied_.wait(lock, [&] { return count_ == 0; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable emptied_;
  int count_ = 0;
};

}  // namespace emulator
