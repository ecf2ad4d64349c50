"""A known load on a real NVIDIA GPU, through the driver's own CUDA library. It needs no toolkit.

    cuda_load.py BUSY MIB

It prints "context" and waits for a line, then allocates, prints "loaded" and works until killed.
"""

import ctypes
import sys
import time

CYCLE_SECONDS = 0.05
# One thread that spins for the given nanoseconds.
KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 %stop, %time;
    .reg .pred %early;
    ld.param.u64 %stop, [nanoseconds];
    mov.u64 %time, %globaltimer;
    add.u64 %stop, %stop, %time;
again:
    mov.u64 %time, %globaltimer;
    setp.lt.u64 %early, %time, %stop;
    @%early bra again;
    ret;
}
"""


def main(busy, mib):
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if error := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {error}")

    def spin(seconds):
        nanoseconds = ctypes.c_uint64(int(seconds * 1e9))
        call(
            "cuLaunchKernel",
            kernel,
            1,
            1,
            1,
            1,
            1,
            1,
            0,
            None,
            (ctypes.c_void_p * 1)(ctypes.addressof(nanoseconds)),
            None,
        )
        call("cuCtxSynchronize")

    context, module, kernel, memory = (ctypes.c_void_p() for _ in range(4))
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), KERNEL)
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"spin")
    spin(0.001)
    print("context", flush=True)
    sys.stdin.readline()
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(mib * 2**20))
    print("loaded", flush=True)
    while True:
        spin(busy * CYCLE_SECONDS)
        time.sleep(CYCLE_SECONDS - time.monotonic() % CYCLE_SECONDS if busy < 1 else 0)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
