#!/bin/bash
# Usage: [NVLINK=1] run.sh N COMMAND...
# Runs COMMAND with the first GPU shown to JAX as N devices, whose kernels run at the same time.
# It changes nothing on the GPU: the libraries that it builds are loaded by this one command.
#
# With NVLINK=1 the devices seem to be joined by NVLink, so XLA runs small sums in its own kernels.
# Those have no timeout, and they can hang above 64 KiB. So do NCCL's large sums in this mode.
# PYTHON names the interpreter that has JAX's CUDA libraries.
set -eu
devices=$1
shift
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
mkdir "$folder/stub"

# The file behind a library's name. As in JAX, a wheel's comes before the system's.
locate() {
  "${PYTHON:-python3}" - "$1" <<'END'
import ctypes, pathlib, sys
name = sys.argv[1]
in_wheels = (file for folder in sys.path for file in pathlib.Path(folder).glob(f"nvidia/*/lib/{name}"))
ctypes.CDLL(str(next(in_wheels, name)))
print(next(line.split()[-1] for line in open("/proc/self/maps") if name.rpartition(".")[0] in line))
END
}

# shadow LIBRARY VERSION SOURCE. The result takes the library's name, so it has to depend on the
# library under another one.
shadow() {
  local name=lib$1.so.$2 alias=lib$1_real.so real
  real=$(locate "$name")
  ln -s "$real" "$folder/$alias"
  cc -shared -x c /dev/null -Wl,-soname,"$alias" -o "$folder/stub/$alias"
  cc -shared -fPIC "$(dirname "$0")/$3" -o "$folder/$name" -Wl,-soname,"$name" \
    -Wl,--no-as-needed -L"$folder/stub" -l"$1_real" -Wl,-rpath,"$folder" -ldl
}

shadow cuda 1 shim.c
if [ -n "${NVLINK:-}" ]; then
  cuda=$("${PYTHON:-python3}" -c "
import importlib.util
print(13 if importlib.util.find_spec('jax_cuda13_plugin') else 12)")
  shadow nvidia-ml 1 nvml.c
  shadow cudart "$cuda" runtime.c
  # JAX opens the runtime by its path, and XLA then gets whichever has that name and came first.
  export LD_PRELOAD=$folder/libcudart.so.$cuda${LD_PRELOAD:+:$LD_PRELOAD}
fi

export SPLIT_GPU_COUNT=$devices LD_LIBRARY_PATH=$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
export CUDA_DEVICE_MAX_CONNECTIONS=32
# From 2.30, NCCL can take ranks that share a GPU. Their blocks must all fit on it together.
export NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_NVLS_ENABLE=0 NCCL_MAX_CTAS=${NCCL_MAX_CTAS:-2}
"$@"
