"""Whether a job's CPUs are what keeps its GPU waiting."""

from __future__ import annotations

import math
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import within
from condor_gpu_monitor.pool.ads.classads import Ad

FULL = 0.8  # of the CPUs requested
ONE_THREAD = 0.85, 1.15  # CPUs
MOST_CPUS = 4096


class Wait(NamedTuple):
    """Why a GPU that is mostly idle has to wait."""

    starved: bool  # for CPUs, as far as anyone can tell
    cause: str  # and its cure, as the end of a sentence and those after it
    cpus: int  # to request


def busy_cpus(ad: Ad, seconds: float | None) -> float | None:
    """The CPUs that a run kept busy; None if that isn't known. `seconds` are those of a run that has ended.

    `CpusUsage` is only the startd's latest sample, so the run's CPU time goes first.
    """
    spent = sum(within(ad.get(name), 1e12) or 0 for name in ("remoteusercpu", "remotesyscpu"))
    average = within(spent / seconds, MOST_CPUS) if spent and seconds else None
    return within(ad.get("cpususage"), MOST_CPUS) if average is None else round(average, 3)


def whole_cpus(requested: float | None) -> int:
    return math.ceil(within(requested, MOST_CPUS) or 1)


def why_it_waits(requested: float | None, busy: float | None) -> Wait:
    cpus = whole_cpus(requested)
    if busy is None:
        cause = (
            ", and the use of its CPUs is not known. Feed it faster: read input from the job's scratch "
            "folder, and load data in more workers, with CPUs for them."
        )
        return Wait(True, cause, cpus * 2)
    if busy >= FULL * cpus:
        cause = f", while the job's {cpus} CPU(s) were full. Give it more, and more data-loading workers."
        return Wait(True, cause, cpus * 2)
    cause = f", while only {busy:.1f} of the job's {cpus} CPU(s) were busy, so more CPUs won't help. "
    if ONE_THREAD[0] <= busy <= ONE_THREAD[1]:
        return Wait(False, f"{cause}One thread seems to do all the work: load data in more workers.", cpus)
    cure = "It may wait for files or the network: read input from the job's scratch folder."
    return Wait(False, cause + cure, cpus)
