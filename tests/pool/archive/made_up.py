"""A made-up archive in which the cause of every GPU-hour is known: ten machines, or copies of them."""

import os
from collections import Counter
from itertools import groupby
from typing import NamedTuple

from msgspec import structs

from condor_gpu_monitor.leases.database import changing
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, any_gpus
from condor_gpu_monitor.pool.allocation.runs import device_names
from condor_gpu_monitor.pool.archive import states, store
from condor_gpu_monitor.pool.archive.demand import Demand
from condor_gpu_monitor.pool.archive.jobs import JobWriter, kept_attributes
from condor_gpu_monitor.pool.archive.manifest import CoveredInterval, Schedd
from condor_gpu_monitor.pool.archive.sampling import GpuState, SlotClaim
from tests.pool.reports.ads import A100, DAY, MARCH, T4, gpu, job

H100 = "NVIDIA H100 80GB HBM3"
MODELS = A100, A100, A100, H100, H100, A100, T4, A100, T4, A100
STEP, STEPS_AN_HOUR = 300, 12
# Each copy has its own number in place of this, in the names of its machines and GPUs.
COPY = "b0000"
GROUPS = {
    "user1": "physics",
    "user2": "physics",
    "user3": "biology",
    "user4": "biology",
    "user5": "chemistry",
}


class Known(NamedTuple):
    hours: dict  # GPU-hours by cause
    installed: float
    leases: str  # the database's path
    after_expiry: float  # the GPU-hours that a holder kept after its lease


def state(machine, gpu_id, condition="free", claims=(), **facts):
    """A row's facts, as a sample would give them."""
    shown = condition if not claims else "held" if any(it.job for it in claims) else "claimed"
    facts = {"model": A100, "state": shown, "condition": condition, "claims": tuple(claims), **facts}
    return GpuState(*device_names((machine, gpu_id)), machine, gpu_id, **facts)


def write(folder, ads, gpu_rows, demand_rows=(), gaps=(), copies=1):
    """An archive with these ads, and rows of (facts, since, until). Its one schedd is ap1."""
    first, last = min(row[1] for row in gpu_rows), max(row[2] for row in gpu_rows)
    os.makedirs(folder, exist_ok=True)
    with store.writing(str(folder)) as archive:
        lower_case = ({name.lower(): value for name, value in ad.items()} for ad in ads)
        JobWriter(archive, kept_attributes(None)).add(lower_case)
        for table, rows in ("gpu_states", gpu_rows), ("demand", demand_rows):
            states.add_rows(archive, table, [row for row in rows if row[2] < last])
            states.add_rows(archive, table, [row for row in rows if row[2] == last], is_open=True)
        if copies > 1:
            _copy(archive, copies)
        manifest = archive.manifest
        manifest.coverage = [CoveredInterval("ap1", first, last, from_first_job=True, has_queue=True)]
        manifest.schedds, manifest.updated = {"ap1": Schedd(read=last)}, last
        states.SampleLog(first, last, list(gaps)).save(manifest)
        archive.commit()


def _copy(archive, copies):
    """Repeats each part's rows for each copy of the machines. A copy's number is its jobs' ProcId."""
    renamed = f"replace(replace({{}}, '{COPY}', printf('b%04d', copy)), '.0#', '.' || copy || '#')".format
    special = {
        "run": f"run + copy * {archive.manifest.next_run}",
        "job_id": "replace(job_id, '.0', '.' || copy)",
        "procid": "copy::JSON",
    }
    for part in list(archive.manifest.parts):
        selections = {}
        for table in part.checksums:
            scan, columns = archive.scan(table, [part]), []
            for name, kind, *_ in archive.database.rows(f"DESCRIBE FROM {scan}"):
                value = renamed(f'"{name}"') if kind in ("VARCHAR", "JSON") else f'"{name}"'
                value = renamed("claims::JSON") + "::JSON" if name == "claims" else value
                columns.append(f'({special.get(name, value)})::{kind} AS "{name}"')
            selections[table] = f"SELECT {', '.join(columns)} FROM {scan}"
        fields = structs.asdict(part)
        fields = {name: fields[name] for name in list(fields)[list(fields).index("since") :]}
        step = max(store.MOST_ROWS // part.rows, 1)
        for low in range(0, copies, step):
            numbers = f"range({low}, {min(low + step, copies)}) copies(copy)"
            archive.add_part(
                {table: f"{it}, {numbers}" for table, it in selections.items()}, part.month, **fields
            )
        archive.remove_part(part)
    archive.manifest.next_run *= copies


class _Plan:
    """What each GPU does in each five minutes. Times are hours into March."""

    def __init__(self, days):
        self.ads, self.steps = [], days * 24 * STEPS_AN_HOUR
        self.free = [
            state(
                f"{COPY}-{n // 4}",
                f"GPU-{COPY}{n:03}",
                model=MODELS[n // 4],
                memory=15360 if MODELS[n // 4] == T4 else 81920,
            )
            for n in range(40)
        ]
        self.facts = [[it] * self.steps for it in self.free]
        self.causes = [[{"free": 1}] * self.steps for _ in self.free]

    def paint(self, numbers, since, until, causes, **facts):
        low, high = round(since * STEPS_AN_HOUR), round(until * STEPS_AN_HOUR)
        for n in numbers:
            self.causes[n][low:high] = [causes] * (high - low)
            if facts:
                self.facts[n][low:high] = [structs.replace(self.free[n], **facts)] * (high - low)

    def condition(self, numbers, since, until, name, **facts):
        self.paint(numbers, since, until, {name: 1}, state=name, condition=name, **facts)

    def claim(self, numbers, since, until, cause, claim):
        self.paint(
            numbers, since, until, {cause: 1}, state="held" if claim.job else "claimed", claims=(claim,)
        )

    def run(self, averages, since, until, owner, cause=None, **attributes):
        """`averages` are by the GPU's number."""
        devices = [
            gpu(
                average,
                model=self.free[n].model,
                Id=self.free[n].gpu_id,
                Uuid=None,
                MemoryTotal=self.free[n].memory,
                Memory=9000.0,
            )
            for n, average in averages.items()
        ]
        attributes.update(
            LastRemoteHost=f"slot1_1@{self.free[min(averages)].machine}", AcctGroup=GROUPS[owner]
        )
        queued = MARCH + round(max(since - len(self.ads) % 5 / 2, 0) * 3600)
        ad = job(
            len(self.ads) + 1, owner, at=since, hours=until - since, gpus=devices, QDate=queued, **attributes
        )
        self.ads.append(ad)
        claim = SlotClaim(
            1.0, ad["GlobalJobId"], owner, GROUPS[owner], None, "ap1", None, cause == "backfill"
        )
        for n, average in averages.items():
            causes = {"unmeasured": 1} if average is None else {"used": average, "idle": 1 - average}
            causes = {cause: 1} if cause == "backfill" or (cause and not average) else causes
            self.paint(
                [n], since, until, causes, state="backfill" if claim.backfill else "held", claims=(claim,)
            )

    def rows(self):
        for facts in self.facts:
            since = MARCH
            for each, steps in groupby(facts):
                until = since + STEP * len(list(steps))
                yield each, since, until
                since = until


def _plan_day(plan, at):
    for n in range(12):
        for hour in range(24):
            owner, average = (("user1", 0.8), ("user2", 0.5), ("user3", 0.2))[(n + hour // 8) % 3]
            plan.run({n: average}, at + hour, at + hour + 11 / 12, owner, ExitCode=int(hour == 3))
    plan.run(dict.fromkeys(range(12, 16), 0.9), at, at + 16, "user1")
    plan.claim(
        range(12, 16), at + 16, at + 17, "claimed", SlotClaim(1.0, None, "user1", "physics", schedd="ap1")
    )
    plan.run({16: 0.6, 17: 0.0, 18: 0.0, 19: 0.0}, at, at + 6, "user2", "surplus", RequestGPUs=1)
    plan.run({16: 0.7, 17: 0.7}, at + 6, at + 12, "user3", "backfill", detail={"Backfill": True})
    plan.run({20: 0.4}, at + 8, at + 12, "user4")
    plan.condition(range(24, 28), at, at + 12, "stranded", detail="no CPU left", owners=("user5",))
    plan.condition([24], at + 12, at + 18, "blocked", detail="python", owners=("user2",))
    plan.condition([33, 34, 35], at, at + 2, "draining")
    plan.condition([33, 34, 35], at + 2, at + 4, "closed")
    plan.claim([36], at, at + 8, "unrecorded", SlotClaim(1.0, f"ap2#{at + 1}.0#1", "user6", schedd="ap2"))
    guest = SlotClaim(
        1.0, f"ap.far.example#{at + 1}.0#1", "guest", schedd="ap.far.example", pool="cm.far.example"
    )
    plan.claim([37], at + 8, at + 12, "flocked-in", guest)
    plan.run({38: None}, at, at + 10, "user5", GPUsDetailUsage=None, GPUsCoverageUsage=None)


def build(folder, gpus=40, days=30):
    """Writes an archive from March 1 on. 4,000 GPUs have about 880,000 runs in 30 days."""
    plan, end, copies = _Plan(days), days * 24, gpus // 40
    # Two of the sixth machine's GPUs are leased until 10:00 on the middle day, when a job has one of them.
    expiry = days // 2 * 24 + 10
    plan.paint([20, 21], 0, expiry, {"leased": 1})
    for day in range(days):
        _plan_day(plan, day * 24)
    plan.condition(range(28, 32), end / 4, end / 2, "down")
    plan.condition([28], end * 3 / 4, end, "quarantine", detail="xid-79")
    plan.condition([32], 0, end, "offline")
    # The archive stops from 20:00 to 22:00 on the last day, and jobs wait from 9:00 to 17:00 on each.
    gap = range((end - 4) * STEPS_AN_HOUR, (end - 2) * STEPS_AN_HOUR)
    hours = Counter()
    for n, causes in enumerate(plan.causes):
        plan.facts[n][gap.start : gap.stop] = [plan.free[n].absent("unknown")] * len(gap)
        for step, parts in enumerate(causes):
            if step in gap and "used" not in parts:
                parts = {"unknown": 1}
            elif "free" in parts and 9 <= step / STEPS_AN_HOUR % 24 < 17:
                parts = {"free-with-demand": 1}
            for cause, part in parts.items():
                hours[cause] += part * copies / STEPS_AN_HOUR
    waiting = Demand(
        "ap1", "user1", "physics", None, 4, 8, 70000, None, None, "GlobalMemoryMb >= GPUsMinMemory", 3
    )
    demand = [(waiting, MARCH + day * DAY + 9 * 3600, MARCH + day * DAY + 17 * 3600) for day in range(days)]
    gaps = [(MARCH + gap.start * STEP, MARCH + gap.stop * STEP)]
    write(folder, plan.ads, list(plan.rows()), demand, gaps, copies)
    path = f"{folder}-leases.db"
    with changing(path, "admin", MARCH) as leases:
        for copy in range(copies):
            kept = any_gpus(2, LeasedGpu("", A100, among=4))
            leases.add(
                Lease("user4", "a deadline", f"b{copy:04}-5", kept, MARCH, MARCH + expiry * 3600, "biology")
            )
    return Known(dict(hours), 40 * copies * end, path, 2.0 * copies)
