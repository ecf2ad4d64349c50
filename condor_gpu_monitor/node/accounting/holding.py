"""One run's account on one device. Only a `Holding` writes its own fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.idle_policy import LONGEST_GAP_SECONDS, extend_idle_period, is_idle
from condor_gpu_monitor.common.model import OK, Device, IdlePeriod, Reading, Span
from condor_gpu_monitor.node.accounting.limits import STALL_SECONDS
from condor_gpu_monitor.node.accounting.memory import MemoryLook, Peak
from condor_gpu_monitor.node.accounting.ownership import BusyShare
from condor_gpu_monitor.node.accounting.step_series import StepSeries
from condor_gpu_monitor.node.accounting.throttling import Throttling
from condor_gpu_monitor.node.accounting.timeline import ProcessTimeline
from condor_gpu_monitor.node.accounting.totals import Minute, Total, integral, with_spans

_MOST_XIDS = 16
_NOTHING = Total()


class Busy(NamedTuple):
    spans: Sequence[Span]
    reason: str | None = None  # their quality flag, or why there are none
    unsplit_seconds: float = 0.0
    dropped: bool = False  # the device's use was measured, but not whose it is
    error: float = 0.0  # the busy seconds by which they may be off


class ReadingCharge(NamedTuple):
    """What one reading adds to one holding."""

    part: BusyShare
    has_foreign_processes: bool
    busy: Busy
    spans: Mapping[str, Sequence[Span]]  # of power and the profiling counters
    causes: Mapping[str, str]  # by metric, why it is missing or estimated
    power_error: float
    memory: MemoryLook | None


class Holding:
    def __init__(self, condor_id: str, share: float) -> None:
        self.condor_id = condor_id
        self.share = share  # of the device, under -repeat or -divide
        self.device: Device | None = None
        self.totals: dict[str, Total] = {}  # by metric
        self.minutes: list[Minute] = []
        self.steps = StepSeries(0.0)
        self.unsplit_seconds = 0.0
        self.busy_error = self.power_error = 0.0  # see Busy and energy.Estimate
        self.peak = Peak()
        self.baseline: float | None = None  # memory that the device shows for no process
        self.had_foreign_processes = False  # the last list of processes had others' in it
        self.last_part: tuple[float, BusyShare] | None = None  # of the last busy batch, with its time
        # Both start later by the time since in which the job's program didn't run or wasn't measured.
        self.idle_since: float | None = None
        self.mostly_idle: IdlePeriod | None = None
        self.last_reading = 0.0
        self.as_expected_at = 0.0  # the driver has been read up to here, but not yet charged
        self.source = ""
        self.by_process = False
        self.health = OK
        self.gap_causes: dict[str, str] = {}  # by metric, why it was last missing
        self.flagged_seconds: dict[str, float] = {}  # by reason, the seconds charged in spite of it
        self.xids: list[int] = []
        self.ecc_errors = 0
        self.throttling = Throttling()

    @property
    def is_busy_now(self) -> bool:
        """Whether the newest sample that was charged shows any work."""
        latest = self.total("utilization").latest
        return bool(latest and latest[-1].value)

    def total(self, metric: str) -> Total:
        """The metric's running total, which is empty if it was never measured. Callers must not change it."""
        return self.totals.get(metric, _NOTHING)

    def begin(self, start: float) -> None:
        """Start the steps at the run's `start`, unless they were restored from the saved state."""
        if not self.steps.start:
            self.steps = StepSeries(start)

    def bind(self, device: Device) -> None:
        if self.device is None:
            self.gap_causes.clear()
            self.peak.miss(None)
        self.device = device

    def note_unresolved(self, cause: str) -> None:
        """Record that the holding's id names no device that can be read now."""
        self.gap_causes["utilization"] = cause
        self.peak.miss(cause)

    def note_before_start(self, reading: Reading) -> None:
        self.baseline = reading.unlisted_memory()

    def note_fault(self, reading: Reading, timeline: ProcessTimeline) -> None:
        if timeline.lives_between(reading.time, reading.time):
            self.health = reading.health
            self.note_unresolved(reading.health)
        self.last_reading = max(self.last_reading, reading.time)

    def note_errors(self, xids: Sequence[int], ecc_errors: int) -> None:
        self.xids = list(dict.fromkeys((*self.xids, *xids)))[:_MOST_XIDS]
        self.ecc_errors += ecc_errors

    def note_as_expected(self, time: float, timeline: ProcessTimeline) -> None:
        """Record a poll that found the memory unchanged, and the busy time at this holding's average."""
        self.as_expected_at = time
        if not self.peak.why_unknown:
            self.peak.see(None, time, timeline)
            if timeline.end is None:
                self.steps.see(self.steps.level, time)

    def note_watched(self, last_poll: float) -> None:
        """Count the peak as watched until `last_poll`.

        The previous monitor saved each new peak or flag on it, but not its samples.
        """
        if not self.peak.why_unknown:
            self.peak.seen_at = max(self.peak.seen_at, last_poll)

    def flag_peak(self, reason: str) -> None:
        self.peak.set_flag(reason)

    def add(self, reading: Reading, charge: ReadingCharge, timeline: ProcessTimeline) -> None:
        self.source = reading.source or self.source
        self.had_foreign_processes = charge.has_foreign_processes
        self._add_busy(reading, charge.busy, charge.part, timeline)
        for metric, spans in charge.spans.items():
            self.totals.setdefault(metric, Total()).add(spans, reading.spans[metric][-1].end)
        self.gap_causes.update(charge.causes)
        self.power_error += charge.power_error
        if reading.clock:
            self.throttling = self.throttling.after(reading.clock, reading.time, timeline)
        if charge.memory:
            self.health = OK
            self._add_memory(charge.memory, reading.time, timeline)
        self.last_reading = max(self.last_reading, reading.time)

    def rewind(self, time: float, with_power: bool) -> None:
        """Take back what was charged after `time`, so that it can be charged afresh."""
        for metric, total in self.totals.items():
            taken = total.rewind(time) if with_power or metric != "power" else ()
            if taken and metric == "utilization":
                self.minutes = with_spans(self.minutes, taken, sign=-1)
                self.steps.add(taken, sign=-1)
        if with_power:
            self.steps.end_level(time)
        if self.idle_since is not None and self.idle_since >= time:
            self.idle_since = None
        if self.mostly_idle and self.mostly_idle.since >= time:
            self.mostly_idle = None

    def skip_idle_time(self, seconds: float) -> None:
        """Leave this many seconds out of the present idle periods."""
        if self.idle_since is not None:
            self.idle_since += seconds
        if self.mostly_idle:
            self.mostly_idle = self.mostly_idle._replace(since=self.mostly_idle.since + seconds)

    def restart_idle_time(self, time: float) -> None:
        """Restart the idle time, since the job was seen to work on another device at `time`."""
        self.idle_since, self.mostly_idle = self.idle_since and time, None

    def end_idle_time(self) -> None:
        self.idle_since = self.mostly_idle = None

    def _add_busy(self, reading: Reading, busy: Busy, part: BusyShare, timeline: ProcessTimeline) -> None:
        self.unsplit_seconds += busy.unsplit_seconds
        self.busy_error += busy.error
        if busy.reason and (busy.dropped or not reading.spans.get("utilization")):
            self.gap_causes["utilization"] = busy.reason
        if busy.dropped:
            self.end_idle_time()
        if not (batch := reading.spans.get("utilization")):
            return
        if not part.unsampled and any(span.value for span in batch):
            self.last_part = reading.time, part
        total = self.totals.setdefault("utilization", Total())
        after = total.through
        total.add(busy.spans, batch[-1].end)
        if not busy.spans:
            return
        amount, seconds = integral(busy.spans)
        self.by_process = self.by_process or (part.by_process and part.fraction != 1)
        self.minutes = with_spans(self.minutes, busy.spans)
        self.steps.add_batch(busy.spans, amount, seconds)
        if busy.reason:
            self.flagged_seconds[busy.reason] = self.flagged_seconds.get(busy.reason, 0.0) + seconds
        unmeasured = timeline.worked_between(after, busy.spans[-1].end) - seconds
        if batch[0].start - after > LONGEST_GAP_SECONDS or unmeasured > LONGEST_GAP_SECONDS:
            self.end_idle_time()
        elif unmeasured > STALL_SECONDS:
            self.skip_idle_time(unmeasured)
        self._add_idle_time(busy.spans[0].start, seconds, amount)

    def _add_idle_time(self, start: float, seconds: float, busy_seconds: float) -> None:
        self.mostly_idle = extend_idle_period(self.mostly_idle, start, seconds, busy_seconds)
        if not is_idle(busy_seconds, seconds):
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = start

    def _add_memory(self, look: MemoryLook, time: float, timeline: ProcessTimeline) -> None:
        self.baseline = look.baseline
        # What is seen only once may be too brief to count as a peak.
        if look.flag and (look.mib is not None or self.peak.why_unknown == look.flag):
            self.peak.set_flag(look.flag)
        if look.mib is None:
            self.peak.miss(look.why_unknown)
            self.steps.end_level(time)
        else:
            self.peak.see(look.mib, time, timeline)
            self.steps.see(look.mib, time)
