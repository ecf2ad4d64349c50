"""Why one job has the figures that it has, or none."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.common.attributes.reading import Detail, Figures, number, read
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.reasons import MONITOR_REASONS, Reason
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

_ON_THE_NODE = "run `condor_gpu_monitor diagnose` on {host}"
# By reason, where there is something better to do than that.
_FIXES = {
    "partial": "see GPUMonitorLog on {host}",
    "paused": "run `condor_gpu_monitor resume` on {host}",
    "no-counters": "for MIG on an A100 or A30, set GPU_MONITOR_DCGM on {host}",
    "shared": "run on a GPU that is not shared",
    "mps": "run without MPS, or alone on the GPU",
    "idle-power": "judge this job by its energy",
    "mixed-slices": "give all the slices of an A100 or A30 one size",
    "part-of-instance": "give each instance one compute instance",
    "throttled": "use nested scratch on {host}, and run `condor_gpu_monitor diagnose` there",
    "stops-early": "run `condor_gpu_monitor diagnose` on {host}; `samples --runs` there has the whole run",
    "shutdown": "`condor_gpu_monitor samples --runs` on {host} has the whole run",
    "awake-time": "see the docs on Intel GPUs",
}
_TOOL_SECONDS = 4.0
_RUNNING = 2


def _query(command: Sequence[str]) -> list[dict[str, Any]]:
    try:
        return [
            _lower(ad)
            for ad in json.loads(run_tool([*command, "-json"], _TOOL_SECONDS).strip() or "[]", strict=False)
        ]
    except ValueError as error:
        raise ToolError(f"{command[0]} gave no list of ads: {error}") from None


def _lower(ad: object) -> dict[str, Any]:
    """Owners can edit their ads, so nothing has the type that it should."""
    return {name.lower(): value for name, value in ad.items()} if isinstance(ad, dict) else {}


def diagnose_job(job_id: str, schedd: Sequence[str]) -> list[Finding]:
    """`schedd` is the `-name` and `-pool` options, if any."""
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,10})?", job_id):
        raise UserError(f"{job_id!r} is no job id; it should look like 1234.0")
    job_id += "" if "." in job_id else ".0"
    try:
        ads = _query(["condor_q", *schedd, job_id]) or _query(
            ["condor_history", *schedd, job_id, "-limit", "1"]
        )
    except ToolError as error:
        return [fail("job", "no-schedd", str(error), "run this on the job's access point, or use --name")]
    if not ads:
        message = f"job {job_id} is in neither the queue nor the history"
        return [fail("job", "job-not-found", message, "check the id; the history keeps only recent jobs")]
    return list(explain(job_id, ads[0]))


def explain(job_id: str, ad: dict[str, Any]) -> Iterator[Finding]:
    host = str(ad.get("remotehost") or ad.get("lastremotehost") or "its node").rpartition("@")[2]
    figures, started = read(ad, Figures), number(ad.get("jobcurrentstartdate"))
    detail = figures.detail if isinstance(figures.detail, Detail) else None
    average, memory, reason = number(figures.average), figures.memory, figures.reason
    gpus = number(ad.get("gpusprovisioned")) or ad.get("requestgpus")
    restarted = (number(ad.get("numshadowstarts")) or 1) > 1
    is_earlier = bool(detail and started and detail.is_left_over(started, restarted))
    if not (gpus or detail or reason or ad.get("assignedgpus")):
        yield ok("job", f"job {job_id} has no GPU figures because it has no GPU (request_gpus)")
    elif started is None:
        yield ok("job", f"job {job_id} has no figures because it has not run")
    elif (not detail or is_earlier) and ad.get("jobstatus") == _RUNNING:
        message = (
            f"job {job_id} is running, and has no figures for this run yet: condor_q lags by up to 20 minutes"
        )
        yield note("job", message, f"for the present figures, run `condor_gpu_monitor status` on {host}")
    elif not detail and not reason:
        found = "no figures" if average is None and memory is None else "only the stock monitor's figures"
        message = f"job {job_id} has {found}: our monitor was not accounting on {host}"
        yield fail("job", "node-without-monitor", message, _ON_THE_NODE.format(host=host))
    elif is_earlier:
        message = (
            f"job {job_id}'s figures are left from an earlier run: the last, on {host}, was not measured"
        )
        yield fail("job", "earlier-run", message, _ON_THE_NODE.format(host=host))
    else:
        yield from _explain_figures(
            job_id, figures, detail or Detail(), ad.get("jobstatus") == _RUNNING, host
        )


def _explain_figures(
    job_id: str, figures: Figures, detail: Detail, running: bool, host: str
) -> Iterator[Finding]:
    average, memory = number(figures.average), figures.memory
    # A running job's figures stop early only because it hasn't ended.
    reason = None if running and figures.reason == Reason.STOPS_EARLY else figures.reason
    if average is not None or memory is not None:
        covered = f"{number(figures.coverage) or 0:.0%} of {detail.seconds or 0:g} s"
        yield ok("job", f"job {job_id} on {host}: {_figures(average, memory)}, measured over {covered}")
    if reason or average is None or memory is None:
        meaning = MONITOR_REASONS.get(str(reason), "no known reason is given")
        state = "missing" if average is None or memory is None else "doubtful"
        message = f"job {job_id}'s figures are {state} ({reason}): {meaning}"
        yield fail("job", "reason", message, _FIXES.get(str(reason), _ON_THE_NODE).format(host=host))
    if detail.start and not detail.final:
        cause = (
            "it is running"
            if running
            else "the exit did not reach the ad, as for a steady job with flat scratch, or with no monitor"
        )
        yield note("job", f"the energy, idle time and seconds stop at the last update: {cause}")
    if figures.errors:
        yield note("job", f"the run met hardware errors: {figures.errors}", _ON_THE_NODE.format(host=host))
    for device in detail.devices:
        name = f"{device.model or 'unknown'} ({device.id})"
        source = f", from {device.source}" if device.source else ""
        yield ok("device", f"{name}: {_figures(device.average, device.memory)}{source}")
        for code in (device.reason or "").split(","):
            if code in MONITOR_REASONS and code != figures.reason:
                yield note("device", f"{name}: {MONITOR_REASONS[code]} ({code})")


def _figures(average: float | None, memory: float | None) -> str:
    return (
        ("no average" if average is None else f"average {average:.2f}")
        + ", "
        + ("no peak" if memory is None else f"peak {memory:.0f} MiB")
    )
