"""Sums up a sweep one job at a time, keeping each job's row on disk."""

from __future__ import annotations

import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from condor_gpu_monitor.common.attributes.reading import text, within
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.common.tables.columns import Row, to_hours
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.history.records import SkipReason
from condor_gpu_monitor.pool.reports.job.job import Job, gpu_seconds, hours_of, lost_seconds
from condor_gpu_monitor.pool.reports.job.request import KnownGpus, is_full
from condor_gpu_monitor.pool.reports.job.selection import JobKey, Selection, dag_of, is_dagman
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
_COUNTS, _HOURS = ("WithoutGPUs", "Failed", "Retried"), ("GPUHoursRetried", "GPUHoursLost", "GPUHoursSurplus")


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
        self._totals: list[float] = [0] * len(_COUNTS + _HOURS)
        self._seconds = [0.0] * 4
        self._statuses: Counter[str] = Counter()
        self.has_schedds = jobs.count("schedd") > 1
        # `use` and `idle` leave out the GPUs that a job was given beyond its request.
        jobs.database.execute("CREATE TABLE rows (utilization, memory, use, idle, row)")
        dags = set(
            jobs.database.execute(
                "SELECT schedd, cluster FROM ads WHERE is_dagman "
                "UNION SELECT schedd, dag FROM ads WHERE dag AND cluster IS NOT ?",
                (wanted.cluster,),
            )
        )
        first, skipped = None, Counter[SkipReason]()
        for key, ads in jobs:
            job = Job(ads, slots.get(key.global_id))
            first = first or (key, job)
            if key[:2] in dags:
                continue
            is_forwarded = job.runs and job.records[-1][0].forwarded
            if is_forwarded and jobs.count("original", "original = ?", key.global_id):
                job.skipped = SkipReason.FORWARDED
            if job.skipped:
                skipped[job.skipped] += 1
            else:
                self._add(key, job)
        assert first
        notes += [*(cause.sentence(count) for cause, count in skipped.items()), *_missing(jobs, *first)]
        request, totals = self._advice.request(), self._totals
        self.summary: Row = {
            "Kind": "batch" if wanted.batch else "dag" if dags else "cluster",
            "Id": wanted.label,
            "Name": text(first[1].ad.get("jobbatchname")),
            "Owner": first[1].fields.owner,
            "DAGs": len(dags),
            "Count": sum(self._statuses.values()),
            "Statuses": dict(self._statuses.most_common()),
            **dict(zip(_COUNTS, totals)),
            **dict(zip(_HOURS, map(to_hours, totals[len(_COUNTS) :]))),
            **usage_figures([self._seconds]),
            "UtilizationSpread": self._spread("utilization"),
            "MemorySpread": self._spread("memory"),
            "Advice": [{"Code": it.code, "Text": it.text} for it in self._advice.reasons(request, gpus)],
            "Submit": request.lines if request else [],
            "RequestGpus": request and request.gpus,
            "GPUsMinMemory": request and request.memory,
            "RequestCpus": request and request.cpus,
            "Matches": gpus.matches(request) if request else [],
            "MatchesFrom": gpus.source,
        }

    def _add(self, key: JobKey, job: Job) -> None:
        runs, node = job.runs, text(job.ad.get("dagnodename"))
        later_try = "SELECT 1 FROM ads WHERE schedd = ? AND dag = ? AND node = ? AND cluster > ? LIMIT 1"
        retried = bool(node and self._jobs.values(later_try, key.schedd, dag_of(job.ad), node, key.cluster))
        found, why_unjudged = job.assessment() if runs else (None, None)
        judged, busy_cpus = (
            None if why_unjudged else found,
            job.busy_cpus() if runs and not why_unjudged else None,
        )
        own = [run for run in runs if run.reason != Reason.WRONG_GPU and job.ad_of(run)[0].memory is not None]
        peak, size = max(map(job.peak, own), default=(0, 0))
        self._advice.add(key.job_id, job, judged, busy_cpus, (peak, size))
        seconds, lost = gpu_seconds(runs), lost_seconds(runs)
        surplus = sum(it.gpus * it.surplus for it in found.devices) if found else 0
        in_surplus = surplus and surplus * runs[-1].measured
        self._seconds = [total + more for total, more in zip(self._seconds, seconds)]
        self._statuses[job.status or "unknown"] += 1
        amounts = not (job.gpus or runs), job.has_failed, retried, seconds[0] * retried, lost, in_surplus
        self._totals = [total + more for total, more in zip(self._totals, amounts)]
        self.unjudged.update([why_unjudged] if why_unjudged else [])
        if job.status == "idle" and job.gpus:
            self.first_waiting = self.first_waiting or job
        average = runs[-1].average or 0 if judged else 0
        signs = {
            "gpu-errors": any(fields.errors for _, fields, _ in job.records),
            "wrong-gpu": why_unjudged == Reason.WRONG_GPU,
            "never-used": judged and judged.is_untouched and not job.has_failed,
            "memory-full": is_full(peak, size),
            "failed": job.has_failed,
        }
        row = {
            **key.ids(),
            "Node": node,
            "Status": job.status,
            **job.exit(),
            "Outcome": runs[-1].outcome if runs else None,
            "Retried": retried,
            "RequestGpus": job.gpus,
            "RequestCpus": job.cpus,
            **hours_of(runs),
            "GPUHoursLost": to_hours(lost),
            "Utilization": round(average / runs[-1].gpus, 6) if judged else None,
            "Memory": peak if peak or any(job.ad_of(run)[0].memory == 0 for run in own) else None,
            "CpusBusy": busy_cpus,
            "Reason": why_unjudged,
            "StandsOut": [sign for sign, holds in signs.items() if holds],
        }
        use = average / (runs[-1].gpus - surplus) if judged else None
        idle = max(seconds[2] - in_surplus, 0) if seconds[1] + seconds[2] else None
        self._jobs.database.execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?, ?)",
            (row["Utilization"], row["Memory"], use, idle, pickle.dumps(row)),
        )

    def _spread(self, column: str) -> Row | None:
        """The quantiles of a column of `rows`, interpolated between neighbours. None if it has no value."""
        count = self._jobs.values(f"SELECT count({column}) FROM rows")[0]
        self._jobs.database.execute(f"CREATE INDEX IF NOT EXISTS by_{column} ON rows ({column})")
        spread, neighbours = (
            {},
            f"SELECT {column} FROM rows WHERE {column} NOTNULL ORDER BY 1 LIMIT 2 OFFSET ?",
        )
        for name, part in SPREAD.items() if count else ():
            place, rest = divmod(round(part * (count - 1), 6), 1)
            values = self._jobs.values(neighbours, int(place))
            spread[name] = round(values[0] + rest * (values[-1] - values[0]), 6)
        return {"Jobs": count, **spread} if count else None

    def rows(self) -> Iterator[Row]:
        """Each job's row, with `JOB_FIELDS`, in order of id."""
        usual_use, usual_peak, usual_idle = (
            (self._spread(it) or {}).get("Median", 0) for it in ("use", "memory", "idle")
        )
        much_idle = max(MUCH_IDLE * usual_idle, NOTABLE_WASTE * self._seconds[0])
        for use, idle, pickled in self._jobs.database.execute(
            "SELECT use, idle, row FROM rows ORDER BY rowid"
        ):
            row = pickle.loads(pickled)
            own = row["StandsOut"]
            signs = {
                "low-use": use is not None
                and use < LOW_USE * usual_use
                and not {"never-used", "failed"} & {*own},
                "much-idle": not row["Reason"] and (idle or 0) > much_idle,
                "high-memory": (row["Memory"] or 0) > max(HIGH_MEMORY * usual_peak, 1024)
                and "memory-full" not in own,
            }
            own += [sign for sign, holds in signs.items() if holds]
            yield {field: row[field] for field in JOB_FIELDS}


def _missing(jobs: Selection, key: JobKey, first: Job) -> Iterator[str]:
    """Warnings of the parts of a cluster or a DAG that were not found, from its first job's ad."""
    cluster = jobs.wanted.cluster
    if key.cluster != cluster:
        return
    submitted, found = (
        within(first.ad.get("totalsubmitprocs"), 1e9) or 0,
        jobs.count("proc", "cluster = ?", cluster),
    )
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
