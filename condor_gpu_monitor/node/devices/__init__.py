"""Reads the drivers. `protocol` says what a source must provide."""

from condor_gpu_monitor.common.host.system import IS_WINDOWS

# Each source's module, by the name that the snapshot and the metrics give it.
SOURCES = {
    "amdgpu": f"{__name__}.amd.source",
    "intel": f"{__name__}.intel.source",
    "nvml": f"{__name__}.nvidia.source",
}
if IS_WINDOWS:
    # The others read Linux's /sys.
    SOURCES = {"nvml": SOURCES["nvml"]}

# In a worker's environment, this names the file to which it writes its calls into NVML.
TRACE_VARIABLE = "GPU_MONITOR_TRACE_FILE"
