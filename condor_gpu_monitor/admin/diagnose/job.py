"""`diagnose JOB`: why one job has the figures that it has, or none."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.common.attributes import declared
from condor_gpu_monitor.common.attributes.values import is_left_over, nested_ads, number, text
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.reasons import MONITOR_REASONS, Reason
from condor_gpu_monitor.node.startd.slots import parse_ads
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

Ad = dict[str, Any]  # with lower-case names

_ON_THE_NODE = "run `condor_gpu_monitor diagnose` on {host}"
_TOOL_SECONDS = 4.0
_RUNNING = 2
# By default, the startd, the starter and the shadow together delay a running job's figures by 25 minutes.
_LONGEST_LAG = 1800
# Within this many seconds, a working monitor reports on each slot and on each new job.
_SILENT_AFTER = 120


def _query(*command: str) -> list[Ad]:
    return parse_ads(run_tool([*command, "-json"], _TOOL_SECONDS))


def diagnose_job(job_id: str, schedd: str | None, pool: str | None) -> list[Finding]:
    """Findings on a job in the queue or the history. `schedd` and `pool` default to this machine's."""
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,10})?", job_id):
        raise UserError(f"{job_id!r} is no job id; it should look like 1234.0")
    job_id += "" if "." in job_id else ".0"
    in_pool = ["-pool", pool] if pool else []
    where = ["-name", schedd, *in_pool] if schedd else in_pool
    try:
        ads = _query("condor_q", *where, job_id) or _query("condor_history", *where, job_id, "-limit", "1")
    except ToolError as error:
        return [fail("job", "no-schedd", str(error), "run this on the job's access point, or use --name")]
    if not ads:
        message = f"job {job_id} is in neither the queue nor the history"
        return [fail("job", "job-not-found", message, "check the id; the history keeps only recent jobs")]
    return list(explain(job_id, ads[0], partial(_ask_slot, in_pool)))


def _ask_slot(in_pool: Sequence[str], job: Ad) -> Ad:
    """The ad of a running job's slot, from its startd or else from the collector. Raises ToolError."""
    name = text(job.get("remotehost")) or ""
    if not re.fullmatch(r"[\w.-]+@[\w.@-]+", name, re.ASCII):
        raise ToolError("the job's ad names no slot")
    # The collector may not have a new dynamic slot yet, but its other slots have the same address.
    of_startd = f'substr(Name, -{len(name) - name.index("@")}) == "{name[name.index("@") :]}"'
    status = "condor_status", *in_pool
    known = _query(*status, "-constraint", of_startd, "-attributes", "Name,MyAddress")
    known.sort(key=lambda slot: slot.get("name") != name)
    if not known:
        raise ToolError("the collector doesn't know its machine")
    query = "-constraint", f'Name == "{name}"'
    try:
        slots = _query("condor_status", "-direct", str(known[0].get("myaddress")), *query)
    except ToolError:
        slots = _query(*status, *query)
    for slot in slots:
        if slot.get("globaljobid") == job.get("globaljobid"):
            # A reason that holds only for the job's ad is an expression, which is undefined in the slot.
            return {key: it for key, it in slot.items() if not str(it).startswith("/Expr(")}
    raise ToolError(f"{name} doesn't show the job")


def _detail(ad: Ad) -> Ad:
    """`GPUsDetailUsage`, or nothing where it is missing or damaged."""
    return next(iter(nested_ads([ad.get(declared.DETAIL.key)])), {})


def _amount(value: Any) -> float | None:
    return None if (found := number(value)) is None or found < 0 else found


def _has_figure(ad: Ad) -> bool:
    return any(_amount(ad.get(it.key)) is not None for it in (declared.AVERAGE, declared.MEMORY))


def explain(job_id: str, ad: Ad, ask_slot: Callable[[Ad], Ad] | None = None) -> Iterator[Finding]:
    """Findings on a job's ad. `ask_slot` gives the slot's ad for a running job."""
    host = str(ad.get("remotehost") or ad.get("lastremotehost") or "its node").rpartition("@")[2]
    detail, reason = _detail(ad), text(ad.get(declared.REASON.key))
    started = number(ad.get("jobcurrentstartdate"))
    gpus = number(ad.get("gpusprovisioned")) or ad.get("requestgpus")
    restarted = (number(ad.get("numshadowstarts")) or 1) > 1
    is_earlier = bool(started) and is_left_over(
        number(detail.get("Start")), number(detail.get("Seconds")), started or 0, restarted
    )
    if not (gpus or detail or reason or ad.get("assignedgpus")):
        yield ok("job", f"job {job_id} has no GPU figures because it has no GPU (request_gpus)")
    elif started is None:
        yield ok("job", f"job {job_id} has no figures because it has not run")
    elif ad.get("jobstatus") == _RUNNING:
        yield from _explain_running(job_id, ad, host, bool(detail) and not is_earlier, ask_slot)
    elif not detail and not reason:
        found = "only the stock monitor's figures" if _has_figure(ad) else "no figures"
        message = f"job {job_id} has {found}: our monitor was not accounting on {host}"
        yield fail("job", "node-without-monitor", message, _ON_THE_NODE.format(host=host))
    elif is_earlier:
        message = (
            f"job {job_id}'s figures are left from an earlier run: the last, on {host}, was not measured"
        )
        yield fail("job", "earlier-run", message, _ON_THE_NODE.format(host=host))
    else:
        yield from _explain_figures(job_id, ad, host, running=False)


def _explain_running(
    job_id: str, ad: Ad, host: str, has_figures: bool, ask_slot: Callable[[Ad], Ad] | None
) -> Iterator[Finding]:
    """Findings on a running job. `has_figures` says whether the queue has our figures for this run."""
    on_the_node = _ON_THE_NODE.format(host=host)
    began = max(number(ad.get(name)) or 0 for name in ("jobcurrentstartdate", "jobcurrentstartexecutingdate"))
    age = 0 if ad.get("transferringinput") is True else (number(ad.get("servertime")) or time.time()) - began
    is_overdue = not has_figures and age > _LONGEST_LAG
    overdue = f"job {job_id} has run for {age / 3600:.1f} hours, and the queue has none of our figures"
    try:
        slot = ask_slot(ad) if ask_slot else None
    except ToolError as error:
        slot = None
        yield note("slot", f"the job's slot on {host} can't be asked: {error}")
    if slot is None:
        if has_figures:
            yield from _explain_figures(job_id, ad, host, running=True)
        elif is_overdue:
            yield fail("job", "node-without-monitor", overdue, on_the_node)
        else:
            yield note(
                "job", f"job {job_id} has no figures yet; condor_q lags by up to 25 minutes", on_the_node
            )
    elif fault := _monitor_fault(job_id, slot, host, has_figures):
        if has_figures:
            yield from _explain_figures(job_id, ad, host, running=True)
        yield fault
    elif not _has_figure(slot) and slot.get("gpushealth") == "ok" and age < _SILENT_AFTER:
        yield note("job", f"job {job_id} is only starting on {host}, whose monitor works", "ask again soon")
    else:
        yield from _explain_figures(job_id, slot, host, running=True)
        if is_overdue:
            message = f"{overdue}: it began before the monitor was installed, or its starter can't get them"
            yield fail("job", "not-delivered", message, f"{on_the_node}; `report job` reads the slot")
        elif not has_figures:
            yield note("job", "these figures are the slot's; condor_q lags by up to 25 minutes")


def _monitor_fault(job_id: str, slot: Ad, host: str, has_figures: bool) -> Finding | None:
    """The fault, if the slot's ad shows that our monitor is not at work on its machine."""
    updated, on_the_node = number(slot.get("gpusmonitorupdated")), _ON_THE_NODE.format(host=host)
    if updated is not None:
        silence = (number(slot.get("mycurrenttime")) or updated) - updated
        if silence < _SILENT_AFTER:
            return None
        message = f"the monitor on {host} has been silent for {silence:.0f} s"
        return fail("slot", "monitor-down", message, on_the_node)
    if has_figures or declared.REASON.key in slot or _detail(slot):
        message = f"the monitor on {host} has stopped, so job {job_id} is no longer measured"
        return fail("slot", "monitor-down", message, on_the_node)
    if "devicegpusaverageusage" in slot or "uptimegpussecondsaverageusage" in slot:
        cause = "runs HTCondor's own GPU monitor, and ours is not accounting there"
    else:
        cause = "shows no sign of any GPU monitor: ours is not at work, and HTCondor's is off or has given up"
    fix = f"install condor_gpu_monitor on {host}; if it is there, run `condor_gpu_monitor diagnose` there"
    return fail("slot", "node-without-monitor", f"job {job_id} is on {host}, which {cause}", fix)


def _explain_figures(job_id: str, ad: Ad, host: str, *, running: bool) -> Iterator[Finding]:
    """Findings on the figures in a job's ad, or in its slot's."""
    average, memory = _amount(ad.get(declared.AVERAGE.key)), _amount(ad.get(declared.MEMORY.key))
    detail, given_reason = _detail(ad), text(ad.get(declared.REASON.key))
    # A running job's figures stop early only because it hasn't ended.
    reason = None if running and given_reason == Reason.STOPS_EARLY else given_reason
    if average is not None or memory is not None:
        coverage, seconds = _amount(ad.get(declared.COVERAGE.key, 1)), _amount(detail.get("Seconds"))
        covered = f"{coverage or 0:.0%} of {seconds or 0:g} s"
        yield ok("job", f"job {job_id} on {host}: {_figures(average, memory)}, measured over {covered}")
    if reason or average is None or memory is None:
        health = ad.get("gpushealth")
        if reason in (None, Reason.NOT_MEASURED) and str(health) in MONITOR_REASONS:
            reason = str(health)
        known = Reason(reason) if reason in MONITOR_REASONS else None
        state = "missing" if average is None or memory is None else "doubtful"
        why = f"({known}): {known.words}" if known else f"({reason or 'no reason is given'})"
        fix = (known.advice if known else _ON_THE_NODE).format(host=host)
        yield fail("job", "reason", f"job {job_id}'s figures are {state} {why}", fix)
    if detail.get("Start") and detail.get("Final") is not True and not running:
        yield note("job", "the energy, idle time and seconds stop at the last update before the job's exit")
    if errors := text(ad.get(declared.ERRORS.key)):
        yield note("job", f"the run met hardware errors: {errors}", _ON_THE_NODE.format(host=host))
    for device in nested_ads(detail.get("Devices")):
        name = f"{text(device.get('Model')) or 'unknown'} ({text(device.get('Id'))})"
        source = f", from {device['Source']}" if text(device.get("Source")) else ""
        figures = _figures(_amount(device.get("Average")), _amount(device.get("Memory")))
        yield ok("device", f"{name}: {figures}{source}")
        for code in (text(device.get("Reason")) or "").split(","):
            if code in MONITOR_REASONS and code != given_reason:
                yield note("device", f"{name}: {MONITOR_REASONS[code]} ({code})")


def _figures(average: float | None, memory: float | None) -> str:
    return (
        ("no average" if average is None else f"average {average:.2f}")
        + ", "
        + ("no peak" if memory is None else f"peak {memory:.0f} MiB")
    )
