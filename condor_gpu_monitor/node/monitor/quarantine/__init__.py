"""Keeps sick GPUs out of matching. The monitor imports these modules only where the drop-in sets SWITCH."""

SWITCH = "GPU_MONITOR_HAS_QUARANTINE"
