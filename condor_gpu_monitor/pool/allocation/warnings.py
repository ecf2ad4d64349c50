"""Warnings about runs whose figures are missing, doubtful or assumed."""

from __future__ import annotations

from typing import Any

from condor_gpu_monitor.common.inputs.times import show_duration
from condor_gpu_monitor.common.reasons import ReportReason
from condor_gpu_monitor.pool.allocation.database import Database
from condor_gpu_monitor.pool.history.runs import SHADOW_EXIT

_LATE = "run_gpus * greatest(until - greatest(since, ended - after_update), 0)"
_NO_RECORD = f"reason = '{ReportReason.NO_RECORD}'"
# Each sentence, with the SQL for one run's part of its number of runs or of its GPU-seconds.
_WARNINGS = {
    "{runs} run(s) have an impossible average, and count as unmeasured": (
        f"reason = '{ReportReason.IMPOSSIBLE}'"
    ),
    "{runs} earlier run(s) of restarted jobs have no ad in an epoch history, and count as unmeasured": (
        f"if({_NO_RECORD} AND run_average ISNULL, stands_for, 0)"
    ),
    "{time} of GPU time in earlier runs has no dates, so its part in this period is a guess": (
        f"""if({_NO_RECORD} AND ended - started > run_seconds + {SHADOW_EXIT}
            AND (started < since OR until < ended), run_gpus * run_seconds, 0)"""
    ),
    "{time} of GPU time came after its jobs' figures were last updated, and counts as unmeasured: "
    "they still run, or their figures stopped early": f"if(extended, 0, {_LATE})",
    "{time} of GPU time came after the last update of steady jobs on flat scratch, and counts at their "
    "averages": f"if(extended, {_LATE}, 0)",
    "{time} of GPU time was suspended, and counts as unmeasured": (
        "run_gpus * run_suspended * (until - since) / (ended - started)"
    ),
    "{runs} run(s) have no believable wall time, and count by their dates": "by_dates",
    "{runs} run(s) of parallel jobs count as unmeasured on all nodes but one": "stands_for = 0",
    "{runs} run(s) held a MIG slice of unknown size, which counts as a whole GPU": (
        "share = 1 AND profile ISNULL AND starts_with(gpu_id, 'MIG-')"
    ),
}
# Most runs have none of these, and are passed over.
_UNUSUAL = """reason NOTNULL OR after_update > 0 OR run_suspended > 0 OR by_dates OR stands_for = 0
    OR starts_with(gpu_id, 'MIG-')"""


def run_warnings(database: Database) -> list[str]:
    """The warnings about all selected runs."""
    return warnings_by(database, "true", "period_runs").get(True, [])


def warnings_by(
    database: Database, key: str, source: str = "respelled('period_runs')"
) -> dict[Any, list[str]]:
    """The warnings for each value of `key`, which is SQL on the columns of `runs`."""
    sums = ", ".join(f"sum(({amount})::DOUBLE)" for amount in _WARNINGS.values())
    return {
        value: [
            sentence.format(runs=round(amount), time=show_duration(amount))
            for sentence, amount in zip(_WARNINGS, amounts)
            if amount and amount >= 1
        ]
        for value, *amounts in database.rows(
            f"SELECT {key}, {sums} FROM {source} WHERE selected AND position = 0 AND ({_UNUSUAL}) GROUP BY 1"
        )
    }
