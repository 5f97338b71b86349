#!/bin/bash
# Usage: run.sh N COMMAND...
# Runs COMMAND with the first GPU shown to JAX as N devices, whose kernels run at the same time.
# It changes nothing on the GPU: shim.c is loaded by this one process.
set -eu
devices=$1
shift
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

driver=$(python3 -c "
import ctypes
ctypes.CDLL('libcuda.so.1')
print(next(line.split()[-1] for line in open('/proc/self/maps') if 'libcuda.so' in line))")
# The shim takes the driver's name, so it has to depend on the driver under another one.
mkdir "$folder/stub"
ln -s "$driver" "$folder/libcuda_real.so"
cc -shared -x c /dev/null -Wl,-soname,libcuda_real.so -o "$folder/stub/libcuda_real.so"
cc -shared -fPIC "$(dirname "$0")/shim.c" -o "$folder/libcuda.so.1" -Wl,-soname,libcuda.so.1 \
  -Wl,--no-as-needed -L"$folder/stub" -lcuda_real -Wl,-rpath,"$folder" -ldl

export SPLIT_GPU_COUNT=$devices LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
export CUDA_DEVICE_MAX_CONNECTIONS=32
# From 2.30, NCCL can take ranks that share a GPU. Their blocks must all fit on it together.
export NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_NVLS_ENABLE=0 NCCL_MAX_CTAS=${NCCL_MAX_CTAS:-2}
"$@"
