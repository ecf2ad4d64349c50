"""The GPU-hours that were held and idle over a period, by owner and by the way in which they were lost."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Sequence

from condor_gpu_monitor.common.attributes.reading import UNKNOWN_GPU, Gpu
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, count_column, hours, money, to_hours
from condor_gpu_monitor.leases.lease import LeasedGpu
from condor_gpu_monitor.pool.billing.cost import cost_of
from condor_gpu_monitor.pool.billing.rates import Rates, cents
from condor_gpu_monitor.pool.history.coverage import Coverage, Period
from condor_gpu_monitor.pool.history.run import JobRun
from condor_gpu_monitor.pool.reports.idle.claim import KINDS, IdleRules
from condor_gpu_monitor.pool.reports.idle.spells import spells_of
from condor_gpu_monitor.pool.reports.leases.use import LeaseUse
from condor_gpu_monitor.pool.reports.usage.report import HOURS_COLUMNS, Tally, part_within

_PRICES = {"reserved": "reserved", "unmeasured": "unmeasured"}
# No one price holds for these hours.
_UNPRICED = "suspended", "other"
_NOISE = 1e-6  # seconds, from subtracting floats
_LISTED_LAST = "doubtful", "unmeasured", "other"


class _Loss:
    def __init__(self) -> None:
        self.seconds: defaultdict[LeasedGpu, float] = defaultdict(float)  # by kind of GPU
        self.tally = Tally()
        self.count = 0
        self.worst: tuple[float, str, str] = 0, "", ""  # its seconds, its id and its schedd

    def add(
        self, gpus: Sequence[tuple[Gpu | LeasedGpu, float]], name: str, schedd: str, count: int = 1
    ) -> None:
        for gpu, seconds in gpus:
            self.seconds[LeasedGpu("", gpu.model, gpu.profile, gpu.share)] += seconds
        self.count += count
        self.worst = max(self.worst, (sum(seconds for _, seconds in gpus), name, schedd))


class IdlePast:
    """`source` is the options with which `report job` finds a job of this history."""

    def __init__(self, period: Period, rules: IdleRules, source: Sequence[str]) -> None:
        self._period, self._rules, self._source = period, rules, source
        self._losses: defaultdict[tuple[str | None, str], _Loss] = defaultdict(_Loss)
        self._bad_timelines = 0

    def seen(self, run: JobRun) -> JobRun:
        self.add(run)
        return run

    def add(self, run: JobRun) -> None:
        if not run.selected:
            return
        self._bad_timelines += run.pauses is None
        rest = Tally()
        rest.add(run, part_within(run, self._period), run.gpus, run.average)
        for spell in spells_of(run, self._period, self._rules):
            if spell.gpus and spell.seconds > _NOISE and spell.seconds >= self._rules.longer_than:
                tally = spell.tally(run, self._period)
                self._count(run, spell.kind, [(gpu, n * spell.seconds) for gpu, n, _ in spell.gpus], tally)
                rest.allocated -= tally.allocated
                rest.measured -= tally.measured
                rest.used -= tally.used
        if self._rules.every_hour and rest.allocated > _NOISE:
            self._count(run, "other", [(UNKNOWN_GPU, rest.allocated)], rest)

    def _count(self, run: JobRun, kind: str, gpus: list[tuple[Gpu, float]], tally: Tally) -> None:
        loss = self._losses[run.owner, kind]
        loss.add(gpus, run.job_id, run.schedd, run.stands_for)
        loss.tally = Tally([loss.tally, tally])

    def table(self, leases: LeaseUse, coverage: Coverage, rates: Rates | None) -> Table:
        if self._bad_timelines:
            coverage.notes.append(
                f"{self._bad_timelines} run(s) have a timeline that is damaged, cut short or not their own, "
                "so it is set aside and their pauses are not seen"
            )
        leases.note_unknown(coverage)
        for use in leases.uses:
            lost = use.vacant if leases.is_known(use, coverage) else []
            if any(seconds and seconds >= self._rules.longer_than for _, seconds in lost):
                self._losses[use.lease.owner, "reserved"].add(lost, str(use.lease.id), "")
        rows = [self._row(owner, kind, loss, rates) for (owner, kind), loss in self._losses.items()]
        rows.sort(
            key=lambda row: (
                row["Kind"] in _LISTED_LAST,
                -row["GPUHours"],
                KINDS.index(row["Kind"]),
                row["Owner"] or "",
            )
        )
        columns = [
            Column("Kind", "KIND"),
            Column("Owner", "OWNER"),
            count_column("Count", "COUNT"),
            Column("GPUHours", "GPU-HOURS", hours),
            Column("Cost", "COST" if rates else None, money),
            Column("Worst", "WORST"),
            Column("Command", "COMMAND"),
            *(it if self._rules.every_hour else it._replace(title=None) for it in HOURS_COLUMNS[1:]),
        ]
        return Table("Idle GPUs over the period", columns, rows, None, "No GPU was held idle.")

    def _row(self, owner: str | None, kind: str, loss: _Loss, rates: Rates | None) -> Row:
        _, name, schedd = loss.worst
        if kind == "reserved":
            command = ["lease", "log", name]
        else:
            command = ["report", "job", name, *(["--name", schedd] if schedd else []), *self._source]
        cost = None if kind in _UNPRICED else cost_of(rates, loss.seconds.items(), _PRICES.get(kind, "idle"))
        return {
            "Kind": kind,
            "Owner": owner,
            "Count": loss.count,
            "GPUHours": to_hours(sum(loss.seconds.values())),
            "Cost": None if cost is None else cents(cost),
            "Worst": name,
            "Command": shlex.join(["condor_gpu_monitor", *command]),
            **loss.tally.hours(),
        }
