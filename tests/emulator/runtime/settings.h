// The emulated machine. README.md describes the variables.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace emulator {

inline int64_t Setting(const char* name, int64_t fallback) {
  const char* value = std::getenv(name);
  return value ? std::atoll(value) : fallback;
}

inline constexpr int kHostCards = 12;
inline const int kCards = Setting("EMULATOR_CARDS", kHostCards);
inline const int kFirstCard = Setting("EMULATOR_FIRST_CARD", 0);
inline const int kDevicesPerCard = Setting("EMULATOR_DEVICES_PER_CARD", 1);
inline const int kSms = Setting("EMULATOR_SMS", 8);
inline const size_t kCardBytes = Setting("EMULATOR_CARD_BYTES", 1 << 30);

}  // namespace emulator
