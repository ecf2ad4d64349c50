"""One run of a job, as every report sees it."""

from __future__ import annotations

import re
from typing import Any

from msgspec import Struct, structs

from condor_gpu_monitor.common.attributes.reading import Detail, Gpu, named_gpu
from condor_gpu_monitor.common.attributes.timeline_reading import ATTRIBUTE, BadTimeline, Step, timeline_of
from condor_gpu_monitor.common.reasons import Code


class Outcome(Code):
    """How a run ended."""

    COMPLETED = "completed"
    FAILED = "failed"  # by an exit code or a signal of its own
    EVICTED = "evicted"
    HELD = "held"
    REMOVED = "removed"
    RUNNING = "running"


class JobRun(Struct, gc=False):
    """A job's time in one slot, file transfer included. Times are Unix times; what is unknown is None.

    Its GPU-seconds are: allocated, `gpus * seconds`; used, `average * measured`; idle, `gpus * measured`
    less used; and unmeasured, the rest.
    """

    global_job_id: str
    job_id: str
    schedd: str  # empty if the ad has no GlobalJobId
    owner: str | None
    user: str | None  # the owner with a domain
    group: str | None
    project: str | None
    selected: bool  # by the report's constraint and schedd names
    extra: tuple[Any, ...]  # the values of the attributes that the reader was asked for, in that order
    submitted: float | None  # or materialized, if that was later
    first_start: float | None  # of the job's first run
    wait: float | None  # the seconds from `submitted` to its start; only the job's first run has them
    number: int  # 1 for the job's first run
    machine: str | None
    startd: str | None  # the machine, or a pilot's name on it, such as glidein_1_2@node1
    remote_pool: str | None  # the other pool to which the job flocked for this run
    start: float  # 0 if the ad has no dates
    end: float
    seconds: float  # less than end - start only for `no-record`, which may stand for several runs
    by_dates: bool  # its wall time is missing or absurd
    outcome: Outcome | None  # None only where no ad tells of the run's end
    exit_code: int | None  # only of a program that ended by itself, as is the signal
    exit_signal: int | None
    committed: float  # the seconds whose work was kept, by the job's completion or by a checkpoint
    gpus: float  # that it was given
    requested: float  # the GPUs that it asked for
    devices: tuple[Gpu, ...]  # never empty
    reason: str | None
    # The rest are figures, which a run without a possible average of its own lacks.
    suspended: float = 0.0  # seconds; they are within `seconds`, and never within `measured`
    average: float | None = None  # summed over its GPUs
    measured: float = 0.0  # seconds
    sm_average: float | None = None
    idle_at_end: float = 0.0  # seconds
    # Where the monitor's detail is this run's own.
    energy: float | None = None  # joules
    backfill: bool = False
    figures_start: float | None = None
    after_update: float = 0.0  # the seconds that it went on after its figures were last computed
    extended: bool = False  # its average held through those, so they are in `measured`
    timeline: str | None = None  # GPUsTimelineUsage, if the reader was asked for it
    timeline_checks: tuple[Any, ...] = ()  # the figures in the ad with which the timeline must agree
    stands_for: int = 1  # runs; 0 for the other nodes of a parallel job's run

    def _replace(self, **changes: Any) -> JobRun:
        return structs.replace(self, **changes)

    def without_figures(self, reason: str) -> JobRun:
        devices = tuple(gpu._replace(average=None, sm_average=None, memory=None) for gpu in self.devices)
        return self._replace(devices=devices, reason=reason, **_WITHOUT_FIGURES)

    def steps(self) -> list[Step] | None:
        """Decodes the run's timeline. None if it has none, or one that disagrees with its figures."""
        if self.timeline is None:
            return None
        average, coverage, memory, seconds, updated, listed = self.timeline_checks
        detail = Detail(self.figures_start, seconds, updated=updated, devices=(Gpu(),) * listed)
        ad = {ATTRIBUTE: self.timeline, "gpusaverageusage": average, "gpuscoverageusage": coverage}
        try:
            timeline = timeline_of({**ad, "gpusmemoryusage": memory, "gpusdetailusage": detail})
        except BadTimeline:
            return None
        return timeline.steps if timeline else None

    def place_of(self, gpu: Gpu) -> tuple[str, str] | None:
        """A host and an id that tell one of the run's devices from all others; None if the ad doesn't say."""
        if not (self.machine and gpu.id):
            return None
        if self.startd == self.machine or gpu.id.startswith(("GPU-", "MIG-")):
            return self.machine, gpu.id
        # Each pilot on a host counts its own GPUs from CUDA0.
        return self.machine, gpu.uuid or f"{gpu.id}@{self.startd}"


# `structs.fields` would evaluate the annotations, which Python 3.9 can't do for `X | None`.
_WITHOUT_FIGURES = dict(zip(reversed(JobRun.__struct_fields__), reversed(JobRun.__struct_defaults__)))


def part_of_device(gpu: Gpu) -> float:
    """How much of the GPU or MIG slice that its id names a job holds: 1/N under `-repeat N` or `-divide N`.

    A slice's `share` is that part times the slice's own part of its board.
    """
    if not gpu.profile:
        return gpu.share
    if not re.match(r"\d[cg]\.", gpu.profile):
        return 1.0
    whole_slice = named_gpu(f"{gpu.model or ''} MIG {gpu.profile}").share
    # A board has seven or four compute units. The model's name decides only if the share fits both.
    repeats = [whole_slice / gpu.share, *(int(gpu.profile[0]) / units / gpu.share for units in (7, 4))]
    return 1 / max(round(next((n for n in repeats if abs(n - round(n)) < 0.005 * n), repeats[0])), 1)


def schedd_of(global_job_id: str) -> str:
    """The schedd's name in a `GlobalJobId`."""
    return global_job_id.partition("#")[0]
