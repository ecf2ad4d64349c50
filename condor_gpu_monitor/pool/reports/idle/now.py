"""The GPUs that are doing nothing now, why, and what to do about each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from condor_gpu_monitor.common.attributes.reading import Gpu, nested_ads, number, text
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.reasons import explain
from condor_gpu_monitor.common.tables.columns import (
    Column,
    Row,
    Table,
    duration_column,
    hours,
    mebibytes,
    money,
    to_hours,
)
from condor_gpu_monitor.leases.lease import LeasedGpu
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot, blocking_contexts
from condor_gpu_monitor.pool.billing.charges import cost_of
from condor_gpu_monitor.pool.billing.rates import Rates, cents
from condor_gpu_monitor.pool.history.coverage import Coverage
from condor_gpu_monitor.pool.reports.grouping import id_fields
from condor_gpu_monitor.pool.reports.idle.assessment import IdleRules
from condor_gpu_monitor.pool.reports.idle.slot import (
    KINDS,
    Idleness,
    Viewpoint,
    judge_claim,
    on_machine,
)
from condor_gpu_monitor.pool.reports.leases.use import NEVER_STARTED, LeaseUse

# No one is known to have wasted these hours.
_NO_WASTE = "starting", "suspended", "unmeasured", "closed", "free", "stale-context"


class IdleNow:
    """Finds the GPUs that are idle now.

    `jobs` has the running jobs' ads, by GlobalJobId, as far as their schedds answered.
    """

    def __init__(
        self, leases: LeaseUse, coverage: Coverage, jobs: Mapping[str, Ad], rules: IdleRules, view: Viewpoint
    ) -> None:
        self._slots, self._leases, self._coverage = leases.slots or [], leases, coverage
        self._jobs, self._rules, self._view = jobs, rules, view
        self._by_machine: defaultdict[str, list[LiveSlot]] = defaultdict(list)
        for slot in self._slots:
            self._by_machine[slot.machine].append(slot)

    def findings(self) -> Iterator[Idleness]:
        for slot in self._slots:
            queued = self._jobs.get(slot.global_job_id or "")
            for finding in judge_claim(slot, queued, self._rules, self._view) if slot.claimed else ():
                yield self._with_lease(finding, slot)
        yield from self._stale_contexts()
        yield from self._unclaimed()

    def _with_lease(self, finding: Idleness, slot: LiveSlot) -> Idleness:
        for use in (use for live in slot.gpus for use, _ in self._leases.on(slot.machine, live.gpu)):
            lease, status = use.lease, use.lease.status(self._leases.now)
            if status == "active" and any(claim is slot for claim, _ in use.claims):
                return finding._replace(
                    lease=lease.id, detail=f"{finding.detail}; leased for {lease.reason!r}"
                )
            if status == "expired" and slot in self._leases.overstaying(use):
                expired = f"its lease expired at {show_time(lease.expires)}"
                return finding._replace(lease=lease.id, detail=f"{finding.detail}; {expired}")
        return finding

    def _stale_contexts(self) -> Iterator[Idleness]:
        seen = set()
        for slot in self._slots:
            for gpu, status in [] if slot.monitor_problem else slot.gpus:
                for context in nested_ads(status.get("StaleContexts")):
                    pid, memory = number(context.get("Pid")), number(context.get("Memory"))
                    if not pid or pid < 1 or (slot.machine, gpu.id, pid) in seen:
                        continue
                    seen.add((slot.machine, gpu.id, pid))
                    holds = mebibytes(memory) if memory is not None else "the GPU"
                    detail = (
                        f"process {pid:.0f} ({context.get('Name') or 'unnamed'}) holds {holds}, and is no "
                        "running job's"
                    )
                    owner, job = text(context.get("Owner")), text(context.get("JobId"))
                    age = number(context.get("Age"))
                    age = (
                        None
                        if age is None
                        else age + max(slot.now - (number(slot.ad.get("gpusmonitorupdated")) or slot.now), 0)
                    )
                    kill = on_machine(slot.machine, "sudo", "kill", f"{pid:.0f}")
                    yield Idleness("stale-context", slot.machine, [gpu], detail, kill, owner, job, age)

    def _unclaimed(self) -> Iterator[Idleness]:
        taken = {(slot.machine, live.gpu.id) for slot in self._slots if slot.claimed for live in slot.gpus}
        unleased: defaultdict[tuple[str, str | None, str | None], list[Gpu]] = defaultdict(list)
        leased: defaultdict[int, list[tuple[Gpu, LeasedGpu]]] = defaultdict(list)
        now = self._leases.now
        for slot in self._slots:
            for live in slot.gpus:
                if (slot.machine, live.gpu.id) in taken:
                    continue
                taken.add((slot.machine, live.gpu.id))
                active = [
                    (use, gpu)
                    for use, gpu in self._leases.on(slot.machine, live.gpu)
                    if use.lease.status(now) == "active"
                ]
                if active:
                    leased[active[0][0].lease.id].append((live.gpu, active[0][1]))
                elif slot.monitor_problem or not blocking_contexts(live.status):
                    problem = None if slot.monitor_problem else slot.device_problem(live)
                    unleased[slot.machine, problem, self._closed_by(slot.machine, live.gpu)].append(live.gpu)
        for use in self._leases.uses:
            lease, gpus = use.lease, leased.get(use.lease.id)
            if gpus:
                since = max(use.vacant_since(gpu.id) for _, gpu in gpus)
                known = self._leases.is_known(use, self._coverage, since)
                state = (
                    "never started"
                    if self._leases.verdict(use, self._coverage) == NEVER_STARTED
                    else "no job is on it"
                )
                detail = f"leased until {show_time(lease.expires)} for {lease.reason!r}; {state}"
                devices = [gpu if gpu.model else gpu._replace(model=live.model) for live, gpu in gpus]
                release = f"condor_gpu_monitor lease release {lease.id}"
                seconds = max(now - since, 0) if known else None
                yield Idleness(
                    "reserved", lease.machine, devices, detail, release, lease.owner, None, seconds, lease.id
                )
        for (machine, problem, closed), free in unleased.items():
            if closed and not problem:
                yield Idleness("closed", machine, free, f"closed to jobs: {closed}", None)
            elif problem:
                yield Idleness(
                    "unmeasured",
                    machine,
                    free,
                    explain(problem),
                    on_machine(machine, "condor_gpu_monitor", "diagnose"),
                )
            else:
                yield Idleness("free", machine, free, self._why_free(machine), None)

    def _closed_by(self, machine: str, gpu: Gpu) -> str | None:
        """Why no job can have the GPU, if every slot that offers it, backfill or primary, is closed."""
        offering = (
            slot for slot in self._by_machine[machine] if any(it.gpu.id == gpu.id for it in slot.gpus)
        )
        causes = [slot.closed_by(gpu) for slot in offering]
        return causes[0] if all(causes) else None

    def _why_free(self, machine: str) -> str:
        parents = [slot.ad for slot in self._by_machine[machine] if slot.ad.get("partitionableslot")]
        for resource, name in ("cpus", "CPU"), ("memory", "memory"):
            if parents and all(ad.get(resource) == 0 for ad in parents):
                return f"no job can have it: the machine has no {name} left"
        return "no job has claimed it"


def idle_table(findings: Iterable[Idleness], rules: IdleRules, rates: Rates | None) -> Table:
    kept = [
        finding
        for finding in findings
        if not rules.longer_than or (finding.seconds or 0) >= rules.longer_than
    ]
    kept.sort(key=lambda found: (KINDS.index(found.kind), -(found.seconds or 0), found.machine))
    columns = [
        Column("Kind", "KIND"),
        Column("Owner", "OWNER"),
        Column("JobId", "JOB"),
        Column("Schedd"),
        Column("Lease", "LEASE" if any(finding.lease for finding in kept) else None, str),
        Column("Machine", "MACHINE"),
        Column("GPUs", "GPUS"),
        duration_column("Seconds", "FOR"),
        Column("GPUHoursIdle", "GPU-HOURS", hours),
        Column("Cost", "COST" if rates else None, money),
        Column("Detail", "DETAIL"),
        Column("Command", "COMMAND"),
        *map(Column, id_fields(None)),
    ]
    rows = [_row(finding, rates) for finding in kept]
    return Table("Idle GPUs now", columns, rows, None, "No GPU is idle.")


def _row(finding: Idleness, rates: Rates | None) -> Row:
    wasted = None if finding.kind in _NO_WASTE else finding.seconds
    price = "reserved" if finding.kind == "reserved" else "idle"
    cost = None if wasted is None else cost_of(rates, [(gpu, wasted) for gpu in finding.gpus], price)
    return {
        "Kind": finding.kind,
        "Owner": finding.owner,
        "JobId": finding.job,
        **id_fields(finding.job),
        "Schedd": finding.schedd,
        "Lease": finding.lease,
        "Machine": finding.machine,
        "GPUs": [gpu.id for gpu in finding.gpus],
        "Seconds": None if finding.seconds is None else round(finding.seconds),
        "GPUHoursIdle": None if wasted is None else to_hours(wasted * len(finding.gpus)),
        "Cost": None if cost is None else cents(cost),
        "Detail": finding.detail,
        "Command": finding.command,
    }
