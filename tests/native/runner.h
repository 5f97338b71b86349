// What the test programs share.
#pragma once

#include <algorithm>
#include <cstdio>
#include <functional>
#include <future>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "platform/error.h"

namespace jaxreduce {

inline void Expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error("expected " + what);
}

inline void ExpectError(const std::function<void()>& action, const std::string& words) {
  std::string message = "no failure";
  try {
    action();
  } catch (const Error& error) {
    message = error.what();
  }
  Expect(message.find(words) != std::string::npos, Concat("'", words, "' in: ", message));
}

// Calls work(i) on `count` threads at once, and throws what the first of them threw.
inline void OnThreads(int count, const std::function<void(int)>& work) {
  std::vector<std::future<void>> results;
  for (int i = 0; i < count; ++i) results.push_back(std::async(std::launch::async, work, i));
  for (std::future<void>& result : results) result.get();
}

using Test = std::pair<std::string, void (*)()>;

// Runs the tests named on the command line, or all, and prints a line for each. Returns how many
// failed or do not exist.
inline int RunTests(int argc, char** argv, std::initializer_list<Test> tests) {
  int failed = 0;
  for (int i = 1; i < argc; ++i) {
    if (std::ranges::count(tests, argv[i], &Test::first) > 0) continue;
    std::printf("%s: no such test\n", argv[i]);
    ++failed;
  }
  for (const auto& [name, test] : tests) {
    if (argc > 1 && std::find(argv + 1, argv + argc, name) == argv + argc) continue;
    std::string outcome = "ok";
    try {
      test();
    } catch (const std::exception& error) {
      outcome = error.what();
      ++failed;
    }
    std::printf("%s: %s\n", name.c_str(), outcome.c_str());
    std::fflush(stdout);
  }
  return failed;
}

}  // namespace jaxreduce
