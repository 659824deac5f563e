#!/usr/bin/env bash
# Runs a command with a CUDA toolkit on the PATH. It uses the system's toolkit if there is one, and otherwise
# installs conda-forge's in .tools/cuda.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! command -v nvcc >/dev/null; then
    tools=$PWD/.tools/cuda
    if [ ! -x "$tools/bin/nvcc" ]; then
        command -v micromamba >/dev/null || {
            echo "There is no nvcc. Install the CUDA toolkit, or micromamba to have one fetched." >&2
            exit 1
        }
        micromamba create --yes --quiet --prefix "$tools" --channel conda-forge cuda-version=12.9 \
            cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev libcublas-dev libcurand-dev
    fi
    export PATH=$tools/bin:$PATH CUDA_ROOT=$tools/targets/x86_64-linux
    export LIBRARY_PATH=$CUDA_ROOT/lib:$CUDA_ROOT/lib/stubs${LIBRARY_PATH:+:$LIBRARY_PATH}
    export LD_LIBRARY_PATH=$CUDA_ROOT/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi

CUDARC_CUDA_VERSION=$(nvcc --version | sed -n 's/.*release \([0-9]*\)\.\([0-9]*\),.*/\10\20/p')
export CUDARC_CUDA_VERSION
# If there is no GPU whose compute capability can be detected, build the kernels for an H100.
command -v nvidia-smi >/dev/null || export CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-90}
exec "$@"
