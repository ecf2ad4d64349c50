"""Job ads with a timeline of known phases."""

from condor_gpu_monitor.common.attributes.timeline import encode
from condor_gpu_monitor.common.model import RunSteps
from tests.pool.reports.ads import HOUR, MARCH, gpu, job

WIDTH = 120


def timed(cluster, *phases, gpus=1, unused=0, at=0, **attributes):
    """A phase is its steps of two minutes, its use per GPU or None, and its MiB."""
    uses = [use for steps, use, _ in phases for _ in range(steps)]
    memory = [mib for steps, _, mib in phases for _ in range(steps)]
    known = [use for use in uses if use is not None]
    start, seconds = MARCH + round(at * HOUR), len(uses) * WIDTH
    summed = [use and use * gpus for use in uses]
    text = encode(RunSteps(start, seconds, WIDTH, gpus + unused, summed, [WIDTH] * len(uses), memory), 0)
    averages = [sum(known) / len(known)] * gpus + [0.0] * unused
    devices = [gpu(use, 8 * cluster + n, Memory=max(filter(None, memory))) for n, use in enumerate(averages)]
    idle_since = start + seconds - phases[-1][0] * WIDTH if phases[-1][1] == 0 else None
    figures = {"GPUsTimelineUsage": text, "GPUsCoverageUsage": len(known) / len(uses), **attributes}
    return job(
        cluster, at=at, hours=seconds / HOUR, gpus=devices, **{"detail": {"IdleSince": idle_since}, **figures}
    )
