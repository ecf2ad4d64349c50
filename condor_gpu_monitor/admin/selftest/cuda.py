"""Work and memory on a GPU, through the driver's own CUDA library. The driver compiles the kernel."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.model import MIB

# Each thread spins for the given nanoseconds by the GPU's own timer, and touches no memory.
KERNEL = b"""
.version 6.0
.target sm_35
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 %length, %start, %passed;
    .reg .pred %early;
    ld.param.u64 %length, [nanoseconds];
    mov.u64 %start, %globaltimer;
again:
    mov.u64 %passed, %globaltimer;
    sub.u64 %passed, %passed, %start;
    setp.lt.u64 %early, %passed, %length;
    @%early bra again;
    ret;
}
"""
_MULTIPROCESSOR_COUNT = 16
# Enough to reach every multiprocessor, and so few that all of them run at once.
_BLOCKS_EACH, _THREADS = 4, 32


class Cuda:
    """A context on the first device of CUDA_VISIBLE_DEVICES. It lasts until the process ends."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise UserError(f"the driver's CUDA library can't be loaded: {error}") from None
        device, count, context, module = c_int(), c_int(), c_void_p(), c_void_p()
        self._kernel = c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDeviceGetAttribute", byref(count), _MULTIPROCESSOR_COUNT, device)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuModuleLoadData", byref(module), KERNEL)
        self._call("cuModuleGetFunction", byref(self._kernel), module, b"spin")
        self._blocks = count.value * _BLOCKS_EACH
        self._block: c_uint64 | None = None

    def spin(self, seconds: float) -> None:
        """Keep the device busy for so long, and wait for it."""
        nanoseconds = c_uint64(round(seconds * 1e9))
        parameters = (c_void_p * 1)(ctypes.addressof(nanoseconds))
        grid, block = (self._blocks, 1, 1), (_THREADS, 1, 1)
        self._call("cuLaunchKernel", self._kernel, *grid, *block, 0, None, parameters, None)
        self._call("cuCtxSynchronize")

    def hold(self, mib: int) -> None:
        """Hold this much memory, in place of what was held."""
        if self._block is not None:
            self._call("cuMemFree_v2", self._block)
            self._block = None
        if mib:
            self._block = c_uint64()
            self._call("cuMemAlloc_v2", byref(self._block), c_size_t(mib * MIB))

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, name)(*arguments):
            words = c_char_p()
            self._library.cuGetErrorName(code, byref(words))
            raise UserError(f"{name} failed with {(words.value or b'CUDA error').decode()} ({code})")
