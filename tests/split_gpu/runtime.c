// XLA enables peer access among as many devices as the CUDA runtime counts. Built as libcudart.so;
// every other symbol resolves to the real runtime, which it depends on.
#include <stdlib.h>

int cudaGetDeviceCount(int* devices) {
  *devices = atoi(getenv("SPLIT_GPU_COUNT"));
  return 0;
}
