"""A run's figures, from its account. Each is within its tolerance, or undefined, or has a reason."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.idle_policy import LONGEST_GAP_SECONDS
from condor_gpu_monitor.common.model import JOB_COUNTERS, OK, DeviceUsage, RunUsage
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.node.accounting import limits
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.energy import carry_forward
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ownership import sum_if_known
from condor_gpu_monitor.node.accounting.timeline import ProcessTimeline
from condor_gpu_monitor.node.accounting.totals import recent_mean

# A quality flag of the driver's counts once it touches this part of the measured time.
_FLAGGED_PART = 0.05
# A library's start-up on the first GPU that it finds is less than this many seconds and this part of a run.
_WRONG_GPU_SECONDS, _WRONG_GPU_PART = 0.1, 0.01


class _Time(NamedTuple):
    """A holding's seconds of work."""

    busy: float
    measured: float
    due: float  # those that should have been measured by now
    awaited: float  # the latest ones, whose samples are still in the driver

    @property
    def idle(self) -> float:
        return max(0.0, self.measured - self.busy) * (1 + self.awaited / self.measured)


def usage_of(run: RunAccount, now: float) -> RunUsage:
    """The figures at `now`, on the monitor's clock."""
    timeline = run.timeline
    until = min(now, timeline.end or now)
    seconds = timeline.worked_until(until)
    times = [_time_of(holding, timeline, now) for holding in run.holdings]
    devices = tuple(_device_usage(run, holding, time, until) for holding, time in zip(run.holdings, times))
    idle = [_may_be_idle(run, holding, until) for holding in run.holdings]
    used_wrong_gpu = run.wrong_gpu_seconds > _WRONG_GPU_SECONDS + _WRONG_GPU_PART * seconds
    # The average of the GPUs that it left alone would call a working job idle.
    average = None if used_wrong_gpu else sum_if_known(device.average for device in devices)
    peaks = [device.memory for device in devices]
    due = sum(time.due for time in times)
    recent = sum_if_known(recent_mean(holding.minutes, until) for holding in run.holdings)
    return RunUsage(
        start=run.identity.start,
        seconds=seconds,
        final=timeline.end is not None and not run.is_checkpointing,
        average=average,
        memory=None if None in peaks else max(peak or 0.0 for peak in peaks),
        recent=None if average is None else recent,
        counters={
            name: None if used_wrong_gpu else sum_if_known(device.counters.get(name) for device in devices)
            for name in JOB_COUNTERS
        },
        energy=sum_if_known(device.energy for device in devices),
        idle_seconds=None if average is None else sum(time.idle for time in times),
        coverage=min(1.0, sum(time.measured for time in times) / due) if due else 0.0,
        idle_since=_idle_since(run) if average is not None and all(idle) else None,
        reason=Reason.WRONG_GPU if used_wrong_gpu else _worst_reason(devices, run.marks),
        devices=devices,
        suspended_seconds=timeline.suspended_until(until),
        mostly_idle=[
            h.mostly_idle if average is not None and may else None for h, may in zip(run.holdings, idle)
        ],
    )


def is_awaited(holding: Holding, worked: float, now: float) -> bool:
    """Whether the newest seconds of a run that has `worked` so long are in the driver still, and not lost."""
    return (
        holding.health == OK
        and now - max(holding.total("utilization").through, holding.as_expected_at) <= limits.STALL_SECONDS
        and now - max(holding.last_reading, holding.as_expected_at) <= limits.look_lag(worked)
    )


def _time_of(holding: Holding, timeline: ProcessTimeline, now: float) -> _Time:
    total, worked = holding.total("utilization"), timeline.worked_until(now)
    waiting = is_awaited(holding, worked, now)
    due = worked - timeline.worked_between(total.through, now) if waiting else worked
    # What a job did while it had the device alone says little about the time that it shared it.
    if holding.unsplit_seconds > max((1 - limits.ENOUGH) * due, 0.5):
        return _Time(0.0, 0.0, due, 0.0)
    return _Time(total.amount, total.seconds, due, worked - due)


def _device_usage(run: RunAccount, holding: Holding, time: _Time, until: float) -> DeviceUsage:
    device, timeline, peak = holding.device, run.timeline, holding.peak
    share = holding.share * (device.share if device else 1.0)
    average = min(1.0, time.busy / time.measured) if time.measured > 0 else None
    reasons = _average_reasons(holding, time, run.unseen_seconds)
    memory, memory_reason = peak.figure_at(until, timeline)
    if memory_reason:
        reasons.append(memory_reason)
    main_reason = reasons[0] if reasons else None

    counters = {}
    for name in JOB_COUNTERS:
        total, cause = holding.total(name), holding.gap_causes.get(name)
        lost_some = cause and total.seconds < limits.ENOUGH * time.measured
        if total.seconds > 0 and not lost_some and average is not None:
            counters[name] = min(1.0, total.amount / total.seconds)
        elif cause:
            reasons.append(cause)

    joules = _energy(run, holding, until, trusts_last_power=False)
    is_estimate = holding.gap_causes.get("power") == Reason.ENERGY_ESTIMATED
    if joules is None and main_reason == Reason.PARTIAL:
        # A slow driver has not told of the last seconds yet, and the reason says so.
        joules, is_estimate = _energy(run, holding, until, trusts_last_power=True), True
    if joules is not None and (share < 1 or holding.by_process or is_estimate):
        reasons.append(Reason.ENERGY_ESTIMATED)
    gap = peak.gap_at(until, timeline)
    usage = DeviceUsage(
        condor_id=holding.condor_id,
        device=device,
        share=share,
        average=average,
        memory=memory,
        counters=counters,
        energy=None if joules is None else joules * share,
        source=holding.source + ("-process" if holding.by_process else ""),
        main_reason=main_reason,
        reasons=tuple(dict.fromkeys(reasons)),
        xids=tuple(holding.xids),
        ecc_errors=holding.ecc_errors,
        memory_gap=gap if gap > limits.PEAK_SECONDS and memory is not None else None,
        throttled=holding.throttling.parts(),
    )
    if run.start_seen:
        return usage
    unseen = Reason.START_UNSEEN
    return usage._replace(
        average=None, memory=None, counters={}, energy=None, main_reason=unseen, reasons=(unseen,)
    )


def _average_reasons(holding: Holding, time: _Time, unseen_seconds: float) -> list[str]:
    cause, reasons = holding.gap_causes.get("utilization"), []
    if time.measured <= 0:
        reasons.append(cause or Reason.NOT_MEASURED)
    elif time.due - time.measured + holding.busy_error + unseen_seconds > limits.average_slack(time.due):
        reasons += [cause or Reason.PARTIAL, Reason.PARTIAL]
    flagged = holding.flagged_seconds.items()
    return reasons + [flag for flag, seconds in flagged if seconds > _FLAGGED_PART * time.measured]


def _energy(run: RunAccount, holding: Holding, until: float, trusts_last_power: bool) -> float | None:
    """The board's joules while the run lived. Seconds without a reading are filled in, if they are few."""
    timeline, power = run.timeline, holding.total("power")
    if power.seconds <= 0:
        return None
    joules, error = power.amount, holding.power_error + run.unseen_seconds
    lived = timeline.lived_until(until)
    awaited = lived - timeline.lived_until(min(power.through, until))
    if 0 < awaited <= limits.ENERGY_LAG_SECONDS and holding.health == OK:
        busy = holding.total("utilization")
        carried = carry_forward(power, busy, (), timeline, until)
        as_expected = max(0.0, holding.as_expected_at - max(power.through, busy.through))
        unknown = 0.0 if trusts_last_power else carried.unknown - as_expected - limits.look_lag(lived)
        error += carried.error + max(0.0, unknown)
        joules += carried.watts * awaited
    else:
        awaited = 0.0
    missing = max(0.0, lived - power.seconds - awaited)
    if error + missing > limits.energy_slack(lived):
        return None
    return joules + missing * power.amount / power.seconds


def _may_be_idle(run: RunAccount, holding: Holding, now: float) -> bool:
    """Whether the job's program runs, works on no other job's GPU, and has this device measured."""
    return (
        not (run.timeline.suspended or run.is_checkpointing)
        and now - (run.wrong_gpu_at or -now) > LONGEST_GAP_SECONDS
        and now - holding.total("utilization").through <= LONGEST_GAP_SECONDS
        and holding.health == OK
    )


def _idle_since(run: RunAccount) -> float | None:
    starts = [holding.idle_since for holding in run.holdings if holding.idle_since is not None]
    return max(run.wrong_gpu_at or 0.0, *starts) if len(starts) == len(run.holdings) else None


def _worst_reason(devices: Sequence[DeviceUsage], marks: Sequence[str]) -> str | None:
    """The run's reason. One for a missing figure comes before one for a doubtful figure."""
    missing = [d.main_reason for d in devices if d.average is None or d.memory is None]
    return next(filter(None, [*missing, *marks, *[device.main_reason for device in devices]]), None)
