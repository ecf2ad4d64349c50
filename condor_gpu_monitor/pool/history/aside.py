"""The former name of `SkipReason`."""

from condor_gpu_monitor.pool.history.records import SkipReason as SetAside

__all__ = ["SetAside"]
