"""The jobs that the idle policy would have held under each of some limits, and the report's tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from condor_gpu_monitor.common.idle_policy import HOLD_SUBCODE, IDLE, INTERACTIVE, RULES, IdleRule
from condor_gpu_monitor.common.inputs.times import show_duration, show_time
from condor_gpu_monitor.common.tables.columns import Column, Row, Table, count_column, hours, to_hours
from condor_gpu_monitor.pool.ads.classads import Constraint
from condor_gpu_monitor.pool.allocation.table import visit_runs
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.history.reader import JobHistory
from condor_gpu_monitor.pool.history.run import JobRun, Outcome
from condor_gpu_monitor.pool.reports.policy import replay
from condor_gpu_monitor.pool.reports.policy.replay import Hold, RunReplay, replay_of

Limits = Mapping[IdleRule, float]  # seconds until the hold, for the rules that hold

_SUBCODES = "holdreasonsubcode", "lastholdreasonsubcode", "vacatereasonsubcode"
_WHY_UNJUDGED = {
    replay.NO_FIGURES: "it has no GPU average",
    replay.NO_TIMELINE: "it has no sound timeline",
    replay.DOUBTFUL: "its figures are doubtful, so the policy leaves it alone",
    replay.COARSE: "an idle period of this length may lie across its timeline's steps",
    replay.STOPS_EARLY: "its figures stop before its end",
}
_JOB = Column("JobId", "JOB"), Column("GlobalJobId"), Column("Owner", "OWNER")
_HOURS = Column("GPUHoursSaved", "SAVED-H", hours), Column("GPUHoursLost", "LOST-H", hours)
_SUMMED = "GPUHoursSaved", "GPUHoursLost", "GPUHoursUsedBefore"


class Rehearsal:
    """What one set of limits would have done."""

    def __init__(self, limits: Limits, period: Period) -> None:
        self.limits, self._period = limits, period
        self.held: dict[str, Row] = {}  # by GlobalJobId, as are the next two
        self.exempt: dict[str, Row] = {}  # those that would have been held otherwise
        self.spared: dict[IdleRule, set[str]] = defaultdict(set)  # by a rule that has no limit
        self.unjudged: list[Row] = []

    def add(self, run: JobRun, replayed: RunReplay | str, rules: Sequence[IdleRule]) -> None:
        """Replay one run under the `rules` that apply to its job. An exempt job has none."""
        limits = {rule: self.limits[rule] for rule in rules if rule in self.limits}
        if isinstance(replayed, str):
            if limits and run.seconds >= min(limits.values()):
                self._add_unjudged(run, replayed)
        elif hold := self._first_hold(replayed, limits):
            _add_hold(self.held, replayed, hold)
        else:
            self._add_spared(replayed, rules, limits)

    def _add_spared(self, replayed: RunReplay, rules: Sequence[IdleRule], limits: Limits) -> None:
        run, main_limit = replayed.run, self.limits[IDLE]
        if not limits and (hold := self._first_hold(replayed, {IDLE: main_limit})):
            _add_hold(self.exempt, replayed, hold)
        for rule in rules:
            if rule not in limits and self._first_hold(replayed, {rule: main_limit}):
                self.spared[rule].add(run.global_job_id)
        limit = limits.get(IDLE) or limits.get(INTERACTIVE)
        if limit and not replayed.hold(IDLE, limit) and (why := replayed.why_unsure(limit)):
            self._add_unjudged(run, why)

    def _first_hold(self, replayed: RunReplay, limits: Limits) -> Hold | None:
        """The run's first hold, or None if there is none in the report's period.

        Of two in one step, the plainer rule is named.
        """
        holds = list(filter(None, (replayed.hold(rule, limit) for rule, limit in limits.items())))
        first = min((hold.time for hold in holds), default=0.0)
        near = [hold for hold in holds if hold.time <= first + replayed.step_seconds]
        hold = min(near, key=lambda hold: hold.is_doubtful, default=None)
        return hold if hold and self._period.since <= hold.time < self._period.until else None

    def _add_unjudged(self, run: JobRun, why: str) -> None:
        row = {"Start": run.start or None, "GPUHoursAllocated": to_hours(run.gpus * run.seconds), "Why": why}
        self.unjudged.append({**_job_fields(run), **row})


def _job_fields(run: JobRun) -> Row:
    return {"JobId": run.job_id, "GlobalJobId": run.global_job_id, "Owner": run.owner}


def _add_hold(rows: dict[str, Row], replayed: RunReplay, hold: Hold) -> None:
    """A job's row has its first hold, and the hours of each of its runs that would have been held."""
    before, after, idle = map(to_hours, replayed.seconds_around(hold.time))
    row = {
        **_job_fields(replayed.run),
        "Rule": hold.rule,
        "HoldTime": round(hold.time),
        "StepSeconds": round(replayed.step_seconds),
        "Certain": not hold.is_doubtful,
        "GPUHoursSaved": idle,
        "GPUHoursLost": after,
        "GPUHoursUsedBefore": before,
    }
    if other := rows.get(row["GlobalJobId"]):
        row = {**min(row, other, key=lambda it: it["HoldTime"]), **_sums([row, other], _SUMMED)}
    rows[row["GlobalJobId"]] = row


def rehearse(history: JobHistory, limit_sets: Sequence[Limits], exempt: Constraint) -> list[Rehearsal]:
    rehearsals = [Rehearsal(limits, history.period) for limits in limit_sets]
    shortest = min(limit for limits in limit_sets for limit in limits.values())
    names = sorted({*map(str.lower, exempt.references), "interactivejob", *_SUBCODES})

    def add(run: JobRun) -> None:
        # The policy never holds a job that asked for no GPU. A run's seconds are rounded down.
        if not (run.selected and run.requested and run.seconds + 1 >= shortest):
            return
        ad = dict(zip(names, run.extra))
        rules = [rule for rule in RULES if rule is not INTERACTIVE]
        if exempt.selects(ad):
            as_batch = {**ad, "interactivejob": False}
            rules = [INTERACTIVE] if ad["interactivejob"] is True and not exempt.selects(as_batch) else []
        was_held = run.outcome is Outcome.HELD and HOLD_SUBCODE in map(ad.get, _SUBCODES)
        replayed = replay_of(run, was_held)
        for rehearsal in rehearsals:
            rehearsal.add(run, replayed, rules)

    visit_runs(history, names, add)
    return rehearsals


def _sums(rows: Collection[Row], fields: Sequence[str] = _SUMMED[:2]) -> Row:
    return {field: round(sum(row[field] for row in rows), 9) for field in fields}


def _holds_table(title: str, rows: Iterable[Row], when_empty: str) -> Table:
    ordered = sorted(rows, key=lambda row: (-row["GPUHoursSaved"], row["HoldTime"], row["GlobalJobId"]))
    columns = (
        *_JOB,
        Column("Rule", "RULE"),
        Column("HoldTime", "HELD-AT", show_time),
        Column("StepSeconds", "STEP", show_duration),
        Column("Certain", "CERTAIN", lambda is_certain: "yes" if is_certain else "no"),
        *_HOURS,
        Column("GPUHoursUsedBefore", "USED-BEFORE-H", hours),
    )
    return Table(title, columns, ordered, {"JobId": "total", **_sums(ordered, _SUMMED)}, when_empty)


def jobs_table(rehearsal: Rehearsal) -> Table:
    limits = ", ".join(f"{rule.name} after {show_duration(it)}" for rule, it in rehearsal.limits.items())
    title = f"Jobs that the idle policy would have held ({limits})"
    return _holds_table(title, rehearsal.held.values(), "It would have held no job.")


def exempt_table(rehearsal: Rehearsal) -> Table:
    return _holds_table("Exempt jobs that were idle for as long", rehearsal.exempt.values(), "None.")


def owners_table(rehearsal: Rehearsal) -> Table:
    jobs = defaultdict(list)
    for row in rehearsal.held.values():
        jobs[row["Owner"]].append(row)
    rows = [{"Owner": owner, "Jobs": len(theirs), **_sums(theirs)} for owner, theirs in jobs.items()]
    rows.sort(key=lambda row: (-row["GPUHoursSaved"], row["Owner"] or ""))
    return Table("Totals by owner", (_JOB[2], count_column("Jobs", "JOBS"), *_HOURS), rows, None, "None.")


def unjudged_table(rehearsal: Rehearsal) -> Table:
    columns = (
        *_JOB,
        Column("Start", "START", show_time),
        Column("GPUHoursAllocated", "GPU-HOURS", hours),
        Column("Why", "WHY"),
    )
    rows = sorted(rehearsal.unjudged, key=lambda row: (-row["GPUHoursAllocated"], row["GlobalJobId"]))
    return Table("Runs that lasted as long, and can't be judged", columns, rows, None, "None.")


def limits_table(rehearsals: Iterable[Rehearsal]) -> Table:
    rows = [
        {
            "HoldAfter": round(it.limits[IDLE]),
            "Jobs": len(it.held),
            "JobsUncertain": sum(not row["Certain"] for row in it.held.values()),
            "Owners": len({row["Owner"] for row in it.held.values()}),
            **_sums(it.held.values()),
            "JobsExempt": len(it.exempt),
            "RunsUnjudged": len(it.unjudged),
        }
        for it in rehearsals
    ]
    columns = (
        Column("HoldAfter", "HOLD-AFTER", show_duration),
        count_column("Jobs", "JOBS"),
        count_column("JobsUncertain", "UNCERTAIN"),
        count_column("Owners", "OWNERS"),
        *_HOURS,
        count_column("JobsExempt", "EXEMPT"),
        count_column("RunsUnjudged", "UNJUDGED"),
    )
    return Table("What the idle policy would have done under each limit", columns, rows)


def notes(rehearsals: Sequence[Rehearsal]) -> Iterator[str]:
    """Sentences on how exact the rows are, and on what they leave out."""
    rows = [row for rehearsal in rehearsals for row in rehearsal.held.values()]
    if rows:
        steps = sorted({row["StepSeconds"] for row in rows})
        lengths = " to ".join(dict.fromkeys(map(show_duration, (steps[0], steps[-1]))))
        yield f"Their timelines have steps of {lengths}. A hold's time and hours may be off by one step."
    if not all(row["Certain"] for row in rows):
        yield "A hold is not certain where a use of under 5% may have been moments of full work."
    first = rehearsals[0]
    prefix = f"Under the limit of {show_duration(first.limits[IDLE])}, " * (len(rehearsals) > 1)
    for why, count in Counter(row["Why"] for row in first.unjudged).most_common():
        yield f"{prefix}{count:,} run(s) can't be judged, each because {_WHY_UNJUDGED[why]} ({why})."
    for rule, jobs in first.spared.items():
        if more := len(jobs - first.held.keys()):
            option = f"{option_of(rule)} {round(first.limits[IDLE])}s"
            yield f"The rule {rule.name} only marks. With {option} it would have held {more:,} more job(s)."


def option_of(rule: IdleRule) -> str:
    """The option that gives the rule's limit."""
    return "--hold-after" if rule is IDLE else f"--{rule.name}-hold-after"
