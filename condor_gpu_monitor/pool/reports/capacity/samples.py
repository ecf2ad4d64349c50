"""What an archive's samples add to the capacity report: the installed GPUs, and the jobs that waited."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import classad2

from condor_gpu_monitor.common.attributes.reading import UNKNOWN_GPU
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.names import board_of
from condor_gpu_monitor.pool.history.coverage import Period
from condor_gpu_monitor.pool.reports.capacity.inventory import GpuInventory, Installed
from condor_gpu_monitor.pool.reports.capacity.verdict import LONG_WAIT
from condor_gpu_monitor.pool.reports.hours.table import HoursTable


class GpuRequirement(NamedTuple):
    """What waiting jobs ask of a GPU. Memory is in MiB, and `expression` is their RequireGPUs."""

    min_memory: float | None
    min_capability: float | None
    max_capability: float | None
    expression: str | None

    @property
    def words(self) -> str:
        """The request in a submit file's terms."""
        names = (
            "gpus_minimum_memory = {:g}MB",
            "gpus_minimum_capability = {:g}",
            "gpus_maximum_capability = {:g}",
        )
        lines = [name.format(value) for name, value in zip(names, self[:3]) if value is not None]
        return " and ".join(lines) or f"require_gpus = {self.expression}"

    def accepts(self, model: str | None, memory: float | None, capability: float | None) -> bool:
        """Whether such a GPU may do. It does unless something that is known of it rules it out."""
        facts = {"DeviceName": model, "GlobalMemoryMb": memory, "Capability": capability}
        facts.update(zip(("GPUsMinMemory", "GPUsMinCapability", "GPUsMaxCapability"), self[:3]))
        ad = classad2.ClassAd({name: value for name, value in facts.items() if value is not None})
        try:
            ad["Accepts"] = classad2.ExprTree(self.expression or "true")
        except (classad2.ClassAdException, ValueError):
            return True
        return ad.eval("Accepts") is not False


class QueuedDemand(NamedTuple):
    """The jobs that waited with one request in one span of the period."""

    request: GpuRequirement
    span: Period
    gpu_seconds: float  # the GPUs that they asked for, times their wait
    at_end: int  # jobs
    throughout_last_hour: int  # the fewest that waited at any time in the span's last hour


def sampled_inventory(found: HoursTable, sheet: GpuInventory | None) -> GpuInventory:
    """The archive's GPUs, and the sheet's for the time before the first sample."""
    first = found.sampled.since if found.sampled else found.period.until
    rows, devices, source = [], {}, "the archive"
    for machine, model, profile, gpu, share, *during in found.table.database.stream(
        f"SELECT machine, model, profile, gpu, gpus, since, until FROM {found.installed_devices()}"
    ):
        rows.append(Installed(machine, board_of(model), share, Period(*during), gpu))
        if model:
            devices[gpu] = UNKNOWN_GPU._replace(model=model, profile=profile, share=share)
    if found.period.since >= first:
        return GpuInventory(rows, source, [], devices)
    if not sheet:
        return GpuInventory(rows, f"{source}, which has them since {show_time(first)}", [], devices)
    earlier = (row for row in sheet.rows if row.during.since < first)
    rows += [row._replace(during=row.during._replace(until=min(row.during.until, first))) for row in earlier]
    return GpuInventory(
        rows, f"{sheet.source} until {show_time(first)}, and then {source}", sheet.warnings, devices
    )


def demands(found: HoursTable, spans: Sequence[Period]) -> Iterator[QueuedDemand]:
    """The demand in each span. A span that outlasts the samples ends, for this, at the last one."""
    database, last = found.table.database, found.sampled.until if found.sampled else 0
    rows = ((number, span.since, min(span.until, last)) for number, span in enumerate(spans))
    database.create_table("demand_spans", "span INT, opens DOUBLE, closes DOUBLE", rows)
    for span, *request, gpu_seconds, at_end, throughout in database.rows(
        """SELECT span, min_memory, min_capability, max_capability, require_gpus,
            sum(gpu_seconds), sum(at_end)::BIGINT, sum(throughout)::BIGINT
        FROM (
            SELECT span, d.* EXCLUDE (jobs, since, until),
                sum(jobs * gpus * (least(until, closes) - greatest(since, opens))) AS gpu_seconds,
                sum(if(until >= closes, jobs, 0)) AS at_end,
                if(sum(greatest(least(until, closes) - greatest(since, closes - $1), 0)) >= $1,
                    min(jobs) FILTER (until > closes - $1), 0) AS throughout
            FROM demand d JOIN demand_spans ON since < closes AND opens < until
            WHERE jobs > 0 GROUP BY ALL)
        GROUP BY ALL""",
        LONG_WAIT,
    ):
        yield QueuedDemand(GpuRequirement(*request), spans[span], gpu_seconds, at_end, throughout)
