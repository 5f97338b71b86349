// Shows one GPU to XLA as SPLIT_GPU_COUNT devices. Built as libcuda.so.1; every
// other driver symbol resolves to the real driver, which it depends on.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libcuda_real.so", RTLD_NOW), #name))

typedef struct {
  int location_type, location_id, flags;
} AccessDesc;  // CUmemAccessDesc

static _Thread_local int asked_ordinal;
static atomic_bool first_has_context;

static int has_nvlink(void) {
  const char* value = getenv("NVLINK");
  return value && *value;
}

int cuDeviceGetCount(int* count) {
  const char* n = getenv("SPLIT_GPU_COUNT");
  *count = n ? atoi(n) : 1;
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  asked_ordinal = ordinal;
  return REAL(cuDeviceGet)(device, 0);
}

// XLA files the shared context under whichever device starts first, and later looks
// it up under device 0. So the other devices wait for device 0.
int cuDevicePrimaryCtxRetain(void** context, int device) {
  if (asked_ordinal != 0) {
    for (int ms = 0; ms < 20000 && !first_has_context; ++ms) usleep(1000);
    usleep(200000);
  }
  int status = REAL(cuDevicePrimaryCtxRetain)(context, 0);
  first_has_context = 1;
  return status;
}

// XLA passes its own ordinals to the calls below, where the driver knows only device 0.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return REAL(cuDeviceGetAttribute)(value, attribute, 0);
}

int cuDeviceGetDefaultMemPool(void** pool, int device) {
  return REAL(cuDeviceGetDefaultMemPool)(pool, 0);
}

int cuMemSetAccess(unsigned long long ptr, size_t size, const AccessDesc* desc, size_t count) {
  AccessDesc first = *desc;
  first.location_id = 0;
  return REAL(cuMemSetAccess)(ptr, size, &first, 1);
}

// The devices reach each other's memory in any case. XLA's own kernels need to be told so.
int cuDeviceCanAccessPeer(int* can, int device, int peer) {
  if (!has_nvlink()) return REAL(cuDeviceCanAccessPeer)(can, 0, 0);
  *can = 1;
  return 0;
}

int cuCtxEnablePeerAccess(void* peer, unsigned flags) {
  return has_nvlink() ? 0 : REAL(cuCtxEnablePeerAccess)(peer, flags);
}
