"""The CUDA job of `make gpu-check`. It needs only Python and NVIDIA's driver, which compiles its kernel.

    job.py devices    prints the UUID of each GPU that CUDA sees
    job.py compute    computes until it is signalled, and saves; when it resumes, it does ten more steps

Each step multiplies an array on the GPU. The result is checked against the CPU's before it is saved or printed.
"""

import array
import ctypes
import os
import signal
import sys
import threading
import uuid
from pathlib import Path

BLOCKS, THREADS = 1024, 256
FACTOR, ROUNDS = 1664525, 1_000_000
STEPS_AFTER_RESUMING = 10
KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry multiply(.param .u64 values, .param .u32 factor, .param .u32 rounds) {
    .reg .pred %more;
    .reg .u32 %block, %size, %index, %value, %factor, %left;
    .reg .u64 %place;
    ld.param.u64 %place, [values];
    ld.param.u32 %factor, [factor];
    ld.param.u32 %left, [rounds];
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mov.u32 %index, %tid.x;
    mad.lo.u32 %index, %block, %size, %index;
    cvta.to.global.u64 %place, %place;
    mad.wide.u32 %place, %index, 4, %place;
    ld.global.u32 %value, [%place];
AGAIN:
    mul.lo.u32 %value, %value, %factor;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra AGAIN;
    st.global.u32 [%place], %value;
    ret;
}
"""


class Cuda:
    """CUDA's driver API. A call that fails ends the program."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        if code := getattr(self.library, function)(*arguments):
            sys.exit(f"{function} failed with CUDA error {code}")

    def number(self, function: str, *arguments: object) -> int:
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value

    def pointer(self, function: str, *arguments: object) -> ctypes.c_void_p:
        result = ctypes.c_void_p()
        self.call(function, ctypes.byref(result), *arguments)
        return result


def print_devices(cuda: Cuda) -> None:
    for index in range(cuda.number("cuDeviceGetCount")):
        raw = ctypes.create_string_buffer(16)
        cuda.call("cuDeviceGetUuid", raw, cuda.number("cuDeviceGet", index))
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")


def expected(steps: int) -> bytes:
    factor = pow(FACTOR, ROUNDS * steps, 1 << 32)
    return array.array("I", (value * factor % (1 << 32) for value in range(BLOCKS * THREADS))).tobytes()


def compute(cuda: Cuda) -> None:
    signalled = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    folder = Path(os.environ["SUNWARD_CHECKPOINT_DIR"])
    save = next(folder.glob("step-*"), None)
    step = int(save.name.removeprefix("step-")) if save else 0
    last_step = step + STEPS_AFTER_RESUMING if save else None
    content = save.read_bytes() if save else expected(0)
    size = ctypes.c_size_t(len(content))

    cuda.call("cuCtxSetCurrent", cuda.pointer("cuDevicePrimaryCtxRetain", cuda.number("cuDeviceGet", 0)))
    kernel = cuda.pointer("cuModuleGetFunction", cuda.pointer("cuModuleLoadData", KERNEL), b"multiply")
    values = cuda.pointer("cuMemAlloc_v2", size)
    cuda.call("cuMemcpyHtoD_v2", values, content, size)
    parameters = [values, ctypes.c_uint32(FACTOR), ctypes.c_uint32(ROUNDS)]
    addresses = (ctypes.c_void_p * 3)(*map(ctypes.addressof, parameters))
    print(f"computing from step {step}")
    while step != last_step and not signalled.is_set():
        cuda.call("cuLaunchKernel", kernel, BLOCKS, 1, 1, THREADS, 1, 1, 0, None, addresses, None)
        cuda.call("cuCtxSynchronize")
        step += 1

    result = ctypes.create_string_buffer(len(content))
    cuda.call("cuMemcpyDtoH_v2", result, values, size)
    if result.raw != expected(step):
        sys.exit(f"the GPU's result at step {step} differs from the CPU's")
    if not save:
        (folder / f"step-{step}").write_bytes(result.raw)
    print(f"agrees with the CPU at step {step}")


if __name__ == "__main__":
    {"devices": print_devices, "compute": compute}[sys.argv[1]](Cuda())
