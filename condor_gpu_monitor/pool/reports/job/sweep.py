"""A sweep's summary, as its JSON has it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import quantiles
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import number, text, within
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.common.tables.columns import Row
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.ads.offers import Offer
from condor_gpu_monitor.pool.history.aside import SetAside
from condor_gpu_monitor.pool.reports.job.advice import NEARLY_FULL
from condor_gpu_monitor.pool.reports.job.member import IdleSpells, Member, member_of
from condor_gpu_monitor.pool.reports.job.request import fit_all, matches, reasons
from condor_gpu_monitor.pool.reports.job.selection import Jobs, Key, Wanted, dag_of, is_dagman
from condor_gpu_monitor.pool.reports.usage.report import Tally

SPREAD = {"Min": 0, "P10": 1, "Median": 5, "P90": 9, "Max": 10}  # in tenths of the jobs
# A job stands out at this many times the median, or this part of it.
LOW_USE, HIGH_MEMORY, MUCH_IDLE = 0.5, 1.5, 3
NOTABLE_WASTE = 0.01  # of the sweep's hours


class KnownGpus(NamedTuple):
    offers: Sequence[Offer]
    source: str  # "pool", or "files", which say only what kinds there are


def sum_up(
    wanted: Wanted, jobs: Jobs, slots: Mapping[str, LiveSlot], gpus: KnownGpus, notes: list[str]
) -> Row:
    """`slots` are those of its running jobs, by GlobalJobId."""
    spells = IdleSpells()
    everyone = [
        member_of(key, found.as_seen_by(slots.get(key.global_id)), spells) for key, found in jobs.items()
    ]
    dags = {it.key[:2] for it in everyone if is_dagman(it.ad)}
    dags |= {
        (it.key.schedd, dag) for it in everyone if (dag := dag_of(it.ad)) and it.key.cluster != wanted.cluster
    }
    members = _counted([it for it in everyone if it.key[:2] not in dags], notes)
    notes += _missing(wanted, everyone)
    retried = _retried(everyone)
    total = Tally(it.tally for it in members)
    use = _spread([it.use for it in members if it.use is not None])
    memory = _spread([it.peak for it in members if it.peak is not None])
    idle = _spread([it.tally.measured - it.tally.used for it in members if it.tally.measured])
    request = fit_all(members)
    much_idle = max(MUCH_IDLE * idle["Median"], NOTABLE_WASTE * total.allocated) if idle else 0
    return {
        "Kind": "batch" if wanted.batch else "dag" if dags else "cluster",
        "Id": wanted.label,
        "Name": text(everyone[0].ad.get("jobbatchname")),
        "Owner": text(everyone[0].ad.get("owner")),
        "DAGs": len(dags),
        "Count": len(members),
        "Statuses": dict(Counter(it.status or "unknown" for it in members).most_common()),
        "WithoutGPUs": sum(not (it.asked_gpus or it.record) for it in members),
        "Failed": sum(bool(_exit_code(it)) for it in members),
        "Retried": sum(it.key in retried for it in members),
        "GPUHoursRetried": Tally(it.tally for it in members if it.key in retried).hours()[
            "GPUHoursAllocated"
        ],
        **total.row(),
        "UtilizationSpread": use,
        "MemorySpread": memory,
        "Advice": [{"Code": it.code, "Text": it.text} for it in reasons(request, members)],
        "Submit": request.lines if request else [],
        "RequestGpus": request and request.gpus,
        "GPUsMinMemory": request and request.memory,
        "RequestCpus": request and request.cpus,
        "Matches": matches(request, gpus.offers, gpus.source == "files") if request else [],
        "MatchesFrom": gpus.source,
        "Jobs": [_row(it, it.key in retried, _standing_out(it, use, memory, much_idle)) for it in members],
    }


def _counted(members: list[Member], notes: list[str]) -> list[Member]:
    """Less the ads that only mirror another."""
    copied = {it.record.submitted_as for it in members if it.record}
    aside: Counter[SetAside] = Counter()
    kept = []
    for it in members:
        is_forwarded = it.record and it.record.forwarded and it.key.global_id in copied
        cause = SetAside.FORWARDED if is_forwarded else it.aside
        if cause:
            aside[cause] += 1
        else:
            kept.append(it)
    notes += [cause.sentence(count) for cause, count in aside.items()]
    return kept


def _missing(wanted: Wanted, everyone: list[Member]) -> Iterator[str]:
    first = everyone[0]
    if first.key.cluster != wanted.cluster:
        return
    submitted = within(first.ad.get("totalsubmitprocs"), 1e9) or 0
    found = sum(it.key.cluster == wanted.cluster for it in everyone)
    if submitted > found:
        yield f"only {found:,} of the {submitted:,.0f} jobs of cluster {wanted.cluster} were found"
    if not is_dagman(first.ad):
        return
    name = re.sub(r"\+\d+$", "", text(first.ad.get("jobbatchname")) or "")
    every_run = f"; for all its runs together, give the name {name!r}" if name else ""
    nodes = {text(it.ad.get("dagnodename")) for it in everyone if dag_of(it.ad) == wanted.cluster}
    absent = (within(first.ad.get("dag_nodesdone"), 1e9) or 0) - len(nodes)
    if absent > 0:
        yield f"{absent:,.0f} finished node(s) have no job in this run of the DAG, as in a rescue{every_run}"
    elif _exit_code(first) or first.status == "removed":
        yield f"the DAG did not finish, and a rescue run has an id of its own{every_run}"


def _retried(everyone: list[Member]) -> set[Key]:
    """The jobs of the nodes that their DAGMan submitted again."""
    nodes = {
        it.key: (it.key.schedd, dag_of(it.ad), name)
        for it in everyone
        if (name := text(it.ad.get("dagnodename")))
    }
    last_try = {node: key.cluster for key, node in nodes.items()}
    return {key for key, node in nodes.items() if key.cluster != last_try[node]}


def _exit_code(member: Member) -> float | None:
    return number(member.ad.get("exitcode")) if member.status == "completed" else None


def _spread(values: list[float]) -> Row | None:
    if not values:
        return None
    cuts = [min(values), *quantiles(values * (1 + (len(values) == 1)), n=10, method="inclusive"), max(values)]
    return {"Jobs": len(values), **{name: round(cuts[tenth], 6) for name, tenth in SPREAD.items()}}


def _standing_out(job: Member, use: Row | None, memory: Row | None, much_idle: float) -> list[str]:
    peak, idle = job.peak or 0, job.tally.measured - job.tally.used
    is_full = job.memory_total and peak >= NEARLY_FULL * job.memory_total
    signs = {
        "gpu-errors": job.errors,
        "wrong-gpu": job.doubt == Reason.WRONG_GPU,
        "never-used": job.touched == 0,
        "low-use": job.touched and use and job.use < LOW_USE * use["Median"],
        "much-idle": not job.doubt and idle > much_idle,
        "memory-full": is_full,
        "high-memory": not is_full and memory and peak > max(HIGH_MEMORY * memory["Median"], 1024),
    }
    return [sign for sign, holds in signs.items() if holds]


def _row(job: Member, retried: bool, stands_out: list[str]) -> Row:
    return {
        "JobId": job.key.job_id,
        "GlobalJobId": job.key.global_id or None,
        "Node": text(job.ad.get("dagnodename")),
        "Status": job.status,
        "ExitCode": _exit_code(job),
        "Retried": retried,
        "RequestGpus": job.asked_gpus + 0,
        "RequestCpus": job.asked_cpus,
        **job.tally.hours(),
        "Utilization": None if job.use is None else round(job.use, 6),
        "Memory": job.peak,
        "CpusBusy": job.busy_cpus,
        "Reason": job.doubt,
        "StandsOut": stands_out,
    }
