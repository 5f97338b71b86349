// Gives the GPU the links of an H100 SXM, all of them up. Built as libnvidia-ml.so.1; every other
// symbol resolves to the real library, which it depends on.
#include <dlfcn.h>
#include <stdint.h>

enum { kSuccess = 0, kLinks = 18 };
enum { kLinkCountField = 91, kUnsignedInt = 1, kPeerAccessCapability = 0 };  // as in nvml.h

typedef struct {
  uint32_t field, scope;
  int64_t timestamp, latency;
  int32_t value_type, status;
  uint64_t value;
} FieldValue;  // nvmlFieldValue_t

int nvmlDeviceGetFieldValues(void* device, int count, FieldValue* values) {
  if (count == 1 && values->field == kLinkCountField) {
    values->value_type = kUnsignedInt;
    values->value = kLinks;
    return values->status = kSuccess;
  }
  int (*real)(void*, int, FieldValue*) = dlsym(dlopen("libnvidia-ml_real.so", RTLD_NOW), __func__);
  return real(device, count, values);
}

int nvmlDeviceGetNvLinkState(void* device, unsigned link, int* is_up) {
  *is_up = 1;
  return kSuccess;
}

int nvmlDeviceGetNvLinkCapability(void* device, unsigned link, int capability, unsigned* has_it) {
  *has_it = capability == kPeerAccessCapability;
  return kSuccess;
}
