"""Whether one claimed slot's GPUs are idle now, and in which way."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Gpu, number
from condor_gpu_monitor.common.model import IDLE_BELOW
from condor_gpu_monitor.common.reasons import ReportReason, explain
from condor_gpu_monitor.common.tables.columns import mebibytes
from condor_gpu_monitor.leases.lease import LeasedGpu
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import NOT_STARTED, Activity, LiveSlot
from condor_gpu_monitor.pool.history.run import schedd_of
from condor_gpu_monitor.pool.reports.idle.assessment import IdleRules

# In the order in which they are listed.
KINDS = """
    went-idle stalled slow-start never-used barely-used partly-idle surplus not-requested stale-context
    reserved claimed starting suspended doubtful unmeasured closed free underused busy transfer no-readings
""".split()  # noqa: SIM905


class Viewpoint(NamedTuple):
    """Where the suggested commands will be typed."""

    pool: str | None = None  # if it isn't that machine's own
    schedd: str | None = None  # that machine's own

    def options(self, schedd: str | None = None) -> list[str]:
        name = ["-name", schedd] if schedd and schedd != self.schedd else []
        return [*name, *(["-pool", self.pool] if self.pool else [])]


class Idleness(NamedTuple):
    """GPUs of one machine that are idle now, in one way."""

    kind: str
    machine: str
    gpus: Sequence[Gpu | LeasedGpu]
    detail: str
    command: str | None
    owner: str | None = None
    job: str | None = None
    seconds: float | None = None
    lease: int | None = None
    schedd: str | None = None


def on_machine(machine: str, *command: str) -> str:
    """The shell line that runs the command on that machine."""
    return shlex.join(["ssh", machine.lstrip("-"), *command])


def judge_claim(slot: LiveSlot, queued: Ad | None, rules: IdleRules, view: Viewpoint) -> Iterator[Idleness]:
    """The ways in which a claimed slot's GPUs are idle. `queued` is its job's ad, if the schedd answered."""
    entered = number(slot.ad.get("jobstart" if slot.global_job_id else "enteredcurrentactivity"))
    held_for = max(slot.now - entered, 0) if entered else None
    schedd = schedd_of(slot.global_job_id or "") or None
    job = [*view.options(schedd), str(slot.job_id)]
    look = shlex.join(["condor_gpu_monitor", "report", "job", *job])
    gpus = [live.gpu for live in slot.gpus]

    def found(kind: str, detail: str, command: str = look) -> Idleness:
        return Idleness(
            kind, slot.machine, gpus, detail, command, slot.owner, slot.job_id, held_for, None, schedd
        )

    activities = [slot.activity(live, rules.below) for live in slot.gpus]
    asked = math.inf
    if queued is not None and not queued.get("requestgpus_expr"):
        asked = number(queued.get("requestgpus")) or 0
    problem = next((activity.unmeasured for activity in activities if activity.unmeasured), None)
    if not slot.global_job_id:
        vacate = shlex.join(["condor_vacate", *view.options(), "-name", str(slot.ad.get("name"))])
        yield found("claimed", "the slot is claimed, and runs no job", vacate)
    elif not asked and not all(it.busy for it in activities):
        detail = "the job asked for no GPU, and its slot has one; START can keep such jobs out"
        yield found("not-requested", detail, shlex.join(["condor_vacate_job", *job]))
    elif problem == NOT_STARTED or (problem == "not-measured" and (held_for or 0) < rules.starting):
        yield found("starting", "its program has yet to be seen; it may be transferring input")
    elif problem == ReportReason.SUSPENDED:
        since = number(slot.ad.get("enteredcurrentactivity"))
        paused = found("suspended", "the job is suspended, and keeps its GPUs")
        yield paused._replace(seconds=since and max(slot.now - since, 0))
    elif problem:
        diagnose = on_machine(slot.machine, "condor_gpu_monitor", "diagnose")
        yield found("unmeasured", explain(problem), diagnose)
    else:
        idle = [(gpu, activity) for gpu, activity in zip(gpus, activities) if activity.idle]
        idle.sort(key=lambda pair: pair[0].average or 0)
        extra = min(int(max(len({gpu.id for gpu in gpus}) - asked, 0)), len(idle))
        for is_surplus, pairs in (True, idle[:extra]), (False, idle[extra:]):
            if not pairs:
                continue
            dates = [activity.since for _, activity in pairs if activity.since]
            since = max(dates) if len(dates) == len(pairs) else None
            kind, detail, worth_holding = _kind_of_idleness(
                slot, [it for _, it in pairs], len(gpus) - extra, since, rules
            )
            if is_surplus:
                kind, detail = "surplus", f"the job asked for {asked:g} GPU(s), and its slot has {len(gpus)}"
            hold = shlex.join(["condor_hold", "-reason", "its GPUs were idle", *job])
            yield found(kind, detail, hold if worth_holding and not is_surplus else look)._replace(
                gpus=[gpu for gpu, _ in pairs], seconds=since and max(slot.now - since, 0)
            )


def _kind_of_idleness(
    slot: LiveSlot, idle: list[Activity], gpus: int, since: float | None, rules: IdleRules
) -> tuple[str, str, bool]:
    """The kind of a job's idle GPUs, its detail, and whether holding the job would lose no work."""
    measure = "SM activity" if all(activity.by_sm for activity in idle) else "utilization"
    detail = f"{measure} is under {rules.below * 100:g}%"
    if len(idle) < gpus:
        return "partly-idle", f"{detail} on {len(idle)} of its {gpus} GPUs", False
    if slot.detail.final:
        return "went-idle", "its program has ended; it may be transferring output", False
    if not slot.detail.idle_since:
        return "barely-used", f"it runs kernels, but {detail}", False
    started, average = slot.started or slot.now, number(slot.figures.average) or 0
    # Creating a context keeps a GPU busy for a moment, and the first reading comes a moment after the start.
    a_moment = average * (slot.detail.seconds or slot.now - started) < 1
    unused = a_moment or (since is not None and since - started < 1.5 and average < IDLE_BELOW * len(idle))
    if unused and slot.now - started < rules.starting:
        return "starting", "its program has done next to nothing on the GPU so far", False
    memory = sum(number(live.status.get("Memory")) or 0 for live in slot.gpus)
    detail += f", with {mebibytes(memory)} in use" if memory else ""
    notes = detail, slot.policy_note
    return "never-used" if unused else "went-idle", "; ".join(filter(None, notes)), True
