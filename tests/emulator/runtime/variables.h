// The emulated machine. README.md describes the variables.
#pragma once

#include <cstdint>
#include <cstdlib>

namespace emulator {

inline int64_t Setting(const char* name, int64_t fallback) {
  const char* value = std::getenv(name);
  return value ? std::atoll(value) : fallback;
}

inline constexpr int kHostGpus = 12;
inline const int kGpus = Setting("EMULATOR_GPUS", kHostGpus);
inline const int kFirstGpu = Setting("EMULATOR_FIRST_GPU", 0);
inline const int kDevicesPerGpu = Setting("EMULATOR_DEVICES_PER_GPU", 1);
inline const int kSms = Setting("EMULATOR_SMS", 8);
inline const bool kDriverLock = Setting("EMULATOR_DRIVER_LOCK", 0);
inline const int kDriverVersion = Setting("EMULATOR_DRIVER_VERSION", 13000);
inline const int kArchitecture = Setting("EMULATOR_ARCHITECTURE", 80);
inline const bool kHasPeerAccess = Setting("EMULATOR_PEER_ACCESS", 1);
inline const bool kPeerAccessHangs = Setting("EMULATOR_PEER_ACCESS_HANGS", 0);
inline const size_t kPinnableBytes = Setting("EMULATOR_PINNABLE_BYTES", INT64_MAX);
inline const size_t kGpuBytes = Setting("EMULATOR_GPU_BYTES", 1 << 30);
inline const size_t kAlignment = Setting("EMULATOR_ALIGNMENT", 256);

}  // namespace emulator
