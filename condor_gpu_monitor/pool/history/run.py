"""A run as every report sees it, and the one rule for its hours."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional, Union

from msgspec import Struct, structs

from condor_gpu_monitor.common.attributes.reading import Gpu

# msgspec evaluates these when runs pass between processes, which Python 3.9 can't do for `X | None`.
Number = Union[int, float]
_MaybeNumber = Optional[Number]
_MaybeText = Optional[str]


class Pause(NamedTuple):
    """A stretch in which a run's GPUs were idle."""

    start: Number
    end: Number
    seconds: Number  # those that were measured
    busy: Number  # GPU-seconds
    is_first: bool  # the run began with it
    is_last: bool


_MaybePauses = Optional[tuple[Pause, ...]]


class JobRun(Struct, frozen=True, gc=False, array_like=True):
    """One stay of a job in a slot, file transfer included. Times are Unix times; what is unknown is None.

    Its GPU-seconds are: allocated, `gpus * seconds`; used, `average * measured`; idle, `gpus * measured`
    less used; and unmeasured, the rest.
    """

    global_job_id: str
    job_id: str
    schedd: str  # empty if the ad has no GlobalJobId
    owner: _MaybeText
    group: _MaybeText
    project: _MaybeText
    selected: bool  # by the report's constraint and schedd names
    extra: tuple[Any, ...]  # the values of the attributes that the reader was asked for, in that order
    submitted: _MaybeNumber
    first_start: _MaybeNumber  # of the job's first run
    number: int  # 1 for the job's first run
    machine: _MaybeText
    startd: _MaybeText  # the machine, or a pilot's name on it, such as glidein_1_2@node1
    start: Number  # 0 if the ad has no dates
    end: Number
    seconds: Number  # less than end - start only for `no-record`, which may stand for several runs
    by_dates: bool  # its wall time is missing or absurd
    gpus: Number
    requested: Number
    devices: tuple[Gpu, ...]  # never empty
    reason: _MaybeText
    # The rest is believed: a run without a possible average of its own has none of it.
    suspended: Number = 0.0  # seconds; they are within `seconds`, and never within `measured`
    average: _MaybeNumber = None  # summed over its GPUs
    measured: Number = 0.0  # seconds
    sm_average: _MaybeNumber = None
    idle_at_end: Number = 0.0  # seconds
    # Where the monitor's detail is this run's own.
    energy: _MaybeNumber = None  # joules
    backfill: bool = False
    figures_start: _MaybeNumber = None
    after_update: Number = 0.0  # the seconds that it went on after its figures were last computed
    extended: bool = False  # its average held through those, so they are in `measured`
    stands_for: int = 1  # runs; 0 for the other nodes of a parallel job's run
    pauses: _MaybePauses = ()  # if the reader was asked for them; None if its timeline was set aside

    def _replace(self, **changes: Any) -> JobRun:
        return structs.replace(self, **changes)

    def without_figures(self, reason: str) -> JobRun:
        devices = tuple(gpu._replace(average=None, sm_average=None, memory=None) for gpu in self.devices)
        return self._replace(devices=devices, reason=reason, **_WITHOUT_FIGURES)

    @property
    def wait(self) -> float | None:
        """The seconds from submission to the job's first start. Only the job's first run has them."""
        if self.number != self.stands_for or not self.submitted or not self.first_start:
            return None
        return max(self.first_start - self.submitted, 0)

    def place_of(self, gpu: Gpu) -> tuple[str, str] | None:
        """A host and an id that tell one of its devices from all others, or None if the ad doesn't say."""
        if not (self.machine and gpu.id):
            return None
        if self.startd == self.machine or gpu.id.startswith(("GPU-", "MIG-")):
            return self.machine, gpu.id
        # Each pilot on a host counts its own GPUs from CUDA0.
        return self.machine, gpu.uuid or f"{gpu.id}@{self.startd}"


_WITHOUT_FIGURES = {it.name: it.default for it in structs.fields(JobRun) if not it.required}


def schedd_of(global_job_id: str) -> str:
    """The schedd's name in a `GlobalJobId`."""
    return global_job_id.partition("#")[0]
