"""Asks a pool which of its GPUs are idle now."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from condor_gpu_monitor.common.attributes.reading import text
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.tables.columns import Table
from condor_gpu_monitor.leases.lease import Lease
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.billing.rates import Rates
from condor_gpu_monitor.pool.history.coverage import Coverage
from condor_gpu_monitor.pool.history.run import schedd_of
from condor_gpu_monitor.pool.history.schedds import HELD_A_GPU, RUNNING, ask_queues, queue_ads
from condor_gpu_monitor.pool.reports.idle.assessment import IdleRules
from condor_gpu_monitor.pool.reports.idle.now import IdleNow, idle_table
from condor_gpu_monitor.pool.reports.idle.slot import Idleness, Viewpoint
from condor_gpu_monitor.pool.reports.leases.gather import present_lease_use
from condor_gpu_monitor.pool.reports.leases.use import LeaseUse
from condor_gpu_monitor.pool.reports.sources import Sources


def idle_now(
    sources: Sources, leases: Sequence[Lease], rules: IdleRules, rates: Rates | None, now: float
) -> tuple[Table, str, Coverage]:
    """The table of what is idle now, a sentence on what it covers, and its warnings."""
    notes: list[str] = []
    slots = sources.slots(notes)
    joined, coverage = present_lease_use(sources, leases, slots, now)
    local = sources.pool.local_schedd() or {}
    view = Viewpoint(sources.pool.collector, local.get("name"))
    findings, problems = idle_findings(sources, joined, coverage, rules, view)
    coverage.notes += [*notes, *(problem for problem in problems if problem not in coverage.gaps)]
    times = [slot.now for slot in slots] or [now]
    gpus = len({(slot.machine, live.gpu.id) for slot in slots for live in slot.gpus})
    when = show_time(min(times)) + (f" to {show_time(max(times))}" if max(times) - min(times) > 30 else "")
    statement = f"{'PARTIAL: ' if problems else ''}Covers {gpus} GPU(s) as of {when}."
    return idle_table(findings, rules, rates), statement, coverage


def idle_findings(
    sources: Sources, joined: LeaseUse, coverage: Coverage, rules: IdleRules, view: Viewpoint
) -> tuple[list[Idleness], list[str]]:
    """What is idle now, and what may be missing from that."""
    constraint = sources.constraint
    jobs, problems = _running_jobs(sources, constraint.attributes if constraint else [])
    findings = list(IdleNow(joined, coverage, jobs, rules, view).findings())
    if constraint or sources.pool.names:
        chosen = {
            (schedd_of(name), f"{ad.get('clusterid')}.{ad.get('procid')}")
            for name, ad in jobs.items()
            if not constraint or constraint.selects(ad)
        }
        findings = [finding for finding in findings if (finding.schedd, finding.job) in chosen]
    return findings, problems


def _running_jobs(sources: Sources, extra: list[str]) -> tuple[dict[str, Ad], list[str]]:
    """The running jobs' ads by GlobalJobId, since slot ads lack their requests, and any problems."""
    attributes = ["GlobalJobId", "ClusterId", "ProcId", "RequestGpus", "RequestGpus_EXPR", *extra]
    try:
        locations, problems = sources.pool.schedds()
    except UserError as error:
        if sources.pool.names:
            raise
        return {}, [str(error)]
    query = partial(queue_ads, constraint=f"{RUNNING} && {HELD_A_GPU}", attributes=attributes)
    silent: dict[str, str] = {}
    ads = ask_queues(locations, query, sources.pool.timeout, silent)
    return {text(ad.get("globaljobid")) or "": ad for ad in ads}, [*problems, *silent.values()]
