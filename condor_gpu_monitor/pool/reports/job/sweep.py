"""Sums up a sweep one job at a time, keeping each job's row on disk."""

from __future__ import annotations

import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from condor_gpu_monitor.common.attributes.reading import text, within
from condor_gpu_monitor.common.batching import batched
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.common.tables.columns import Row, to_hours
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.history.records import SkipReason
from condor_gpu_monitor.pool.reports.job.job import Job, gpu_seconds
from condor_gpu_monitor.pool.reports.job.request import KnownGpus, Peak
from condor_gpu_monitor.pool.reports.job.selection import BATCH_JOBS, Selection, dag_of, is_dagman
from condor_gpu_monitor.pool.reports.job.sweep_advice import SweepAdvice
from condor_gpu_monitor.pool.reports.usage.report import usage_figures

SPREAD = {"Min": 0, "P10": 0.1, "Median": 0.5, "P90": 0.9, "Max": 1}
JOB_FIELDS = """
    JobId GlobalJobId Node Status ExitCode Retried RequestGpus RequestCpus GPUHoursAllocated GPUHoursUsed
    GPUHoursIdle GPUHoursUnmeasured Utilization Memory CpusBusy Reason StandsOut ClusterId ProcId Outcome
    ExitSignal GPUHoursLost
""".split()  # noqa: SIM905
# A job stands out at this many times the median.
LOW_USE, HIGH_MEMORY, MUCH_IDLE = 0.5, 1.5, 3
NOTABLE_WASTE = 0.01  # of the sweep's hours


class Sweep:
    """A sweep's totals and rows.

    `summary` has the fields of the JSON, but for `Jobs`. `slots` are the running jobs', by GlobalJobId.
    """

    def __init__(
        self, jobs: Selection, slots: Mapping[str, LiveSlot], gpus: KnownGpus, notes: list[str]
    ) -> None:
        self._jobs, self._advice, wanted = jobs, SweepAdvice(), jobs.wanted
        self.first_waiting: Job | None = None
        self.unjudged: Counter[str] = Counter()  # jobs, by reason
        self._totals: defaultdict[str, float] = defaultdict(int)  # GPU-seconds, and numbers of jobs
        self._statuses: Counter[str] = Counter()
        self.has_schedds = jobs.count("schedd") > 1
        # `use` and `idle` leave out the GPUs that a job was given beyond its request.
        jobs.database.execute("CREATE TABLE rows (utilization, memory, use, idle, row)")
        managers = """SELECT schedd, cluster FROM ads WHERE is_dagman
            UNION SELECT schedd, dag FROM ads WHERE dag AND cluster IS NOT ?"""
        dags = set(jobs.database.execute(managers, (wanted.cluster,)))
        first, skipped = None, Counter[SkipReason]()
        for stored in batched(jobs, BATCH_JOBS):
            batch, counted = [Job(key, ads, slots.get(key.global_id)) for key, ads in stored], []
            first = first or batch[0]
            for job in batch:
                if job.key[:2] in dags:
                    continue
                is_forwarded = job.runs and job.records[-1][0].forwarded
                if is_forwarded and jobs.count("original", "original = ?", job.key.global_id):
                    job.skipped = SkipReason.FORWARDED
                if job.skipped:
                    skipped[job.skipped] += 1
                else:
                    counted.append(job)
            self._add_all(counted)
        assert first
        notes += [*(cause.sentence(count) for cause, count in skipped.items()), *_missing(jobs, first)]
        request, totals = self._advice.request(), self._totals
        self.summary: Row = {
            "Kind": "batch" if wanted.batch else "dag" if dags else "cluster",
            "Id": wanted.label,
            "Name": text(first.ad.get("jobbatchname")),
            "Owner": first.fields.owner,
            "DAGs": len(dags),
            "Count": sum(self._statuses.values()),
            "Statuses": dict(self._statuses.most_common()),
            **{name: totals[name] for name in ("WithoutGPUs", "Failed", "Retried")},
            **{f"GPUHours{name.title()}": to_hours(totals[name]) for name in ("retried", "lost", "surplus")},
            **usage_figures([[totals[name] for name in ("held", "used", "idle", "runs")]]),
            "UtilizationSpread": self._spread("utilization"),
            "MemorySpread": self._spread("memory"),
            "Advice": [{"Code": it.code, "Text": it.text} for it in self._advice.reasons(request, gpus)],
            "Submit": request.lines if request else [],
            "RequestGpus": request and request.gpus,
            "GPUsMinMemory": (request and request.memory) or None,
            "RequestCpus": request and request.cpus,
            "Matches": gpus.matches(request) if request else [],
            "MatchesFrom": gpus.source,
        }

    def _add_all(self, jobs: list[Job]) -> None:
        """Each step is faster on several jobs in a row, while its code is in the processor's caches."""
        retried = list(map(self._is_retried, jobs))
        unjudged = [job.why_unjudged if job.runs else None for job in jobs]
        self.unjudged.update(filter(None, unjudged))
        peaks = list(map(_peak, jobs))
        for job, peak in zip(jobs, peaks):
            if job.gpus:
                self._advice.add(job, peak or Peak())
        rows = list(map(self._add, jobs, retried, unjudged, peaks))
        rows = [(*values, pickle.dumps(row)) for *values, row in rows]
        self._jobs.database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", rows)

    def _is_retried(self, job: Job) -> bool:
        key, node = job.key, text(job.ad.get("dagnodename"))
        later_try = "SELECT 1 FROM ads WHERE schedd = ? AND dag = ? AND node = ? AND cluster > ? LIMIT 1"
        return bool(node and self._jobs.values(later_try, key.schedd, dag_of(job.ad), node, key.cluster))

    def _add(self, job: Job, retried: bool, why_unjudged: str | None, peak: Peak | None) -> tuple[Any, ...]:
        """Adds the job to the totals, and returns its values for the table `rows`."""
        key, runs, has_failed = job.key, job.runs, job.has_failed
        is_judged = runs and not why_unjudged
        if job.is_waiting:
            self.first_waiting = self.first_waiting or job
        self._statuses[job.status or "unknown"] += 1

        seconds = gpu_seconds(runs)
        surplus = sum(it.gpus * it.surplus for it in job.assessment.devices) if runs else 0
        in_surplus = surplus and surplus * job.run.measured
        amounts = {**seconds._asdict(), "retried": seconds.held * retried, "surplus": in_surplus}
        amounts |= {"WithoutGPUs": not (job.gpus or runs), "Failed": has_failed, "Retried": retried}
        for name, amount in amounts.items():
            self._totals[name] += amount

        average = job.run.average or 0 if is_judged else 0
        signs = {
            "gpu-errors": any(fields.errors for _, fields, _ in job.records),
            "wrong-gpu": why_unjudged == Reason.WRONG_GPU,
            "never-used": is_judged and job.assessment.is_untouched and not has_failed,
            "memory-full": peak and peak.is_full,
            "failed": has_failed,
        }
        row = {
            **key.ids(),
            "Node": text(job.ad.get("dagnodename")),
            "Status": job.status,
            **job.exit(),
            "Outcome": job.run.outcome and str(job.run.outcome) if runs else None,
            "Retried": retried,
            "RequestGpus": job.gpus,
            "RequestCpus": job.cpus,
            **seconds.hours(),
            "Utilization": round(average / job.run.gpus, 6) if is_judged else None,
            "Memory": peak and peak.memory,
            "CpusBusy": job.busy_cpus if is_judged else None,
            "Reason": why_unjudged,
            "StandsOut": [sign for sign, holds in signs.items() if holds],
        }
        use = average / (job.run.gpus - surplus) if is_judged else None
        idle = max(seconds.idle - in_surplus, 0) if seconds.used + seconds.idle else None
        return row["Utilization"], row["Memory"], use, idle, row

    def _spread(self, column: str) -> Row | None:
        """The quantiles of a column of `rows`, interpolated between neighbours. None if it has no value."""
        count = self._jobs.values(f"SELECT count({column}) FROM rows")[0]
        self._jobs.database.execute(f"CREATE INDEX IF NOT EXISTS by_{column} ON rows ({column})")
        neighbours = f"SELECT {column} FROM rows WHERE {column} NOTNULL ORDER BY 1 LIMIT 2 OFFSET ?"
        spread = {}
        for name, part in SPREAD.items() if count else ():
            place, rest = divmod(round(part * (count - 1), 6), 1)
            values = self._jobs.values(neighbours, int(place))
            spread[name] = round(values[0] + rest * (values[-1] - values[0]), 6)
        return {"Jobs": count, **spread} if count else None

    def rows(self) -> Iterator[Row]:
        """Each job's row, with `JOB_FIELDS`, in order of id."""
        median = {it: (self._spread(it) or {}).get("Median", 0) for it in ("use", "memory", "idle")}
        much_idle = max(MUCH_IDLE * median["idle"], NOTABLE_WASTE * self._totals["held"])
        high_memory = max(HIGH_MEMORY * median["memory"], 1024)
        stored = self._jobs.database.execute("SELECT use, idle, row FROM rows ORDER BY rowid")
        for use, idle, pickled in stored:
            row = pickle.loads(pickled)
            own = row["StandsOut"]
            is_low = use is not None and use < LOW_USE * median["use"]
            signs = {
                "low-use": is_low and "never-used" not in own and "failed" not in own,
                "much-idle": not row["Reason"] and (idle or 0) > much_idle,
                "high-memory": (row["Memory"] or 0) > high_memory and "memory-full" not in own,
            }
            own += [sign for sign, holds in signs.items() if holds]
            yield {field: row[field] for field in JOB_FIELDS}


def _peak(job: Job) -> Peak | None:
    """The highest peak of the job's runs on its own GPUs, or None if none is known."""
    own = [run for run in job.runs if run.reason != Reason.WRONG_GPU and job.memory(run) is not None]
    peak = max(map(job.peak, own), default=Peak())
    return peak if peak.memory or 0 in map(job.memory, own) else None


def _missing(jobs: Selection, first: Job) -> Iterator[str]:
    """Warnings of the parts of a cluster or a DAG that were not found, from its first job's ad."""
    cluster = jobs.wanted.cluster
    if first.key.cluster != cluster:
        return
    submitted = within(first.ad.get("totalsubmitprocs"), 1e9) or 0
    found = jobs.count("proc", "cluster = ?", cluster)
    if submitted > found:
        yield f"only {found:,} of the {submitted:,.0f} jobs of cluster {cluster} were found"
    if not is_dagman(first.ad):
        return
    name = re.sub(r"\+\d+$", "", text(first.ad.get("jobbatchname")) or "")
    every_run = f"; for all its runs together, give the name {name!r}" if name else ""
    absent = (within(first.ad.get("dag_nodesdone"), 1e9) or 0) - jobs.count("node", "dag = ?", cluster)
    if absent > 0:
        yield f"{absent:,.0f} finished node(s) have no job in this run of the DAG, as in a rescue{every_run}"
    elif first.has_failed or first.status == "removed":
        yield f"the DAG did not finish, and a rescue run has an id of its own{every_run}"
