"""The GPUs that are doing nothing now, why, and what to do about each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from condor_gpu_monitor.common.attributes.reading import Gpu, nested_ads, number, text
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.reasons import explain
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, hours, mebibytes, money, to_hours
from condor_gpu_monitor.leases.lease import LeasedGpu
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot, blocking_contexts
from condor_gpu_monitor.pool.billing.charges import cost_of
from condor_gpu_monitor.pool.billing.rates import Rates, cents
from condor_gpu_monitor.pool.history.coverage import Coverage
from condor_gpu_monitor.pool.reports.grouping import id_fields
from condor_gpu_monitor.pool.reports.idle.assessment import IdleRules
from condor_gpu_monitor.pool.reports.idle.slot import KINDS, Idleness, Viewpoint, judge_claim, on_machine
from condor_gpu_monitor.pool.reports.leases.use import NEVER_STARTED, LeaseUse, Use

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
                remark = f"leased for {lease.reason!r}"
            elif status == "expired" and slot in self._leases.overstaying(use):
                remark = f"its lease expired at {show_time(lease.expires)}"
            else:
                continue
            return finding._replace(lease=lease.id, detail=f"{finding.detail}; {remark}")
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
                    name, age = context.get("Name") or "unnamed", number(context.get("Age"))
                    detail = f"process {pid:.0f} ({name}) holds {holds}, and is no running job's"
                    owner, job = text(context.get("Owner")), text(context.get("JobId"))
                    if age is not None:
                        age += max(slot.now - (number(slot.ad.get("gpusmonitorupdated")) or slot.now), 0)
                    kill = on_machine(slot.machine, "sudo", "kill", f"{pid:.0f}")
                    yield Idleness("stale-context", slot.machine, [gpu], detail, kill, owner, job, age)

    def _unclaimed(self) -> Iterator[Idleness]:
        taken = {(slot.machine, live.gpu.id) for slot in self._slots if slot.claimed for live in slot.gpus}
        unleased: defaultdict[tuple[str, str | None, str | None], list[Gpu]] = defaultdict(list)
        leased: defaultdict[Use, list[LeasedGpu]] = defaultdict(list)
        for slot in self._slots:
            for live in slot.gpus:
                if (slot.machine, live.gpu.id) in taken:
                    continue
                taken.add((slot.machine, live.gpu.id))
                leases = self._leases.on(slot.machine, live.gpu)
                if active := [it for it in leases if it[0].lease.status(self._leases.now) == "active"]:
                    use, gpu = active[0]
                    leased[use].append(gpu if gpu.model else gpu._replace(model=live.gpu.model))
                elif slot.monitor_problem or not blocking_contexts(live.status):
                    problem = None if slot.monitor_problem else slot.device_problem(live)
                    unleased[slot.machine, problem, self._closed_by(slot.machine, live.gpu)].append(live.gpu)
        yield from (self._reserved(use, leased[use]) for use in self._leases.uses if use in leased)
        for (machine, problem, closed), free in unleased.items():
            if problem:
                diagnose = on_machine(machine, "condor_gpu_monitor", "diagnose")
                yield Idleness("unmeasured", machine, free, explain(problem), diagnose)
            elif closed:
                yield Idleness("closed", machine, free, f"closed to jobs: {closed}", None)
            else:
                yield Idleness("free", machine, free, self._why_free(machine), None)

    def _reserved(self, use: Use, gpus: list[LeasedGpu]) -> Idleness:
        leases, lease = self._leases, use.lease
        since = max(use.vacant_since(gpu.id) for gpu in gpus)
        seconds = max(leases.now - since, 0) if leases.is_known(use, self._coverage, since) else None
        state = "never started" if leases.verdict(use, self._coverage) == NEVER_STARTED else "no job is on it"
        detail = f"leased until {show_time(lease.expires)} for {lease.reason!r}; {state}"
        command = f"condor_gpu_monitor lease release {lease.id}"
        return Idleness(
            "reserved", lease.machine, gpus, detail, command, lease.owner, None, seconds, lease.id
        )

    def _closed_by(self, machine: str, gpu: Gpu) -> str | None:
        """Why no job can have the GPU, if every slot that offers it, backfill or primary, is closed."""
        slots = self._by_machine[machine]
        causes = [slot.closed_by(gpu) for slot in slots if any(it.gpu.id == gpu.id for it in slot.gpus)]
        return causes[0] if all(causes) else None

    def _why_free(self, machine: str) -> str:
        parents = [slot.ad for slot in self._by_machine[machine] if slot.ad.get("partitionableslot")]
        for resource, name in ("cpus", "CPU"), ("memory", "memory"):
            if parents and all(ad.get(resource) == 0 for ad in parents):
                return f"no job can have it: the machine has no {name} left"
        return "no job has claimed it"


def idle_table(findings: Iterable[Idleness], rules: IdleRules, rates: Rates | None) -> Table:
    kept = [it for it in findings if not rules.longer_than or (it.seconds or 0) >= rules.longer_than]
    kept.sort(key=lambda found: (KINDS.index(found.kind), -(found.seconds or 0), found.machine))
    columns = [
        Column("Kind", "KIND"),
        Column("Owner", "OWNER"),
        Column("JobId", "JOB"),
        Column("Schedd"),
        Column("Lease", "LEASE" if any(finding.lease for finding in kept) else None, str),
        Column("Machine", "MACHINE"),
        Column("GPUs", "GPUS"),
        Column("Seconds", "FOR", show_duration),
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
