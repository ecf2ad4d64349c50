"""Why an ad that may have held GPUs is not counted."""

from __future__ import annotations

from condor_gpu_monitor.common.reasons import Code


class SetAside(Code):
    ROUTED = "routed"
    FORWARDED = "forwarded"
    ACCESS_POINT = "access-point"
    NO_GPU_COUNT = "no-gpu-count"
    NO_TIME = "no-time"
    STARTD = "startd"
    DAMAGED = "damaged"

    @property
    def words(self) -> str:
        return _WORDS[self]

    def sentence(self, count: int) -> str:
        return f"{count} ad(s) are set aside ({self}): {self.words}"


_WORDS = {
    SetAside.ROUTED: "such an ad only mirrors a routed copy, which counts where its own history is read",
    SetAside.FORWARDED: "such an ad only mirrors a job that another schedd ran, which is counted",
    SetAside.ACCESS_POINT: "jobs of the local and scheduler universes hold no GPU",
    SetAside.NO_GPU_COUNT: "no number of GPUs in the ad is believable",
    SetAside.NO_TIME: "neither the wall time nor the dates are believable",
    SetAside.STARTD: "such an ad is from a startd's history, which calls an evicted run completed",
    SetAside.DAMAGED: "the record is truncated, or is no job ad",
}
