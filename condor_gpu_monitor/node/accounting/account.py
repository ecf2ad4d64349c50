"""One run's account: when it ran, what it holds, and what is known to be wrong with its figures."""

from __future__ import annotations

from collections.abc import Sequence

from condor_gpu_monitor.common.model import RunIdentity
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.limits import STALL_SECONDS
from condor_gpu_monitor.node.accounting.timeline import ProcessTimeline


class RunAccount:
    """All that has been charged to one run. Times are seconds on the monitor's clock."""

    def __init__(self, identity: RunIdentity, holdings: Sequence[Holding]) -> None:
        self.identity = identity
        self.timeline = ProcessTimeline(identity.start)
        self.holdings = list(holdings)
        for holding in holdings:
            holding.begin(identity.start)
        self.marks: list[str] = []  # reasons that hold for the whole run
        self.start_seen = True
        self.is_checkpointing = False  # its process has exited, and its starter is known to start another
        self.unseen_seconds = 0.0  # for which it may have gone on after an end that no one saw
        # Busy seconds on GPUs that it was not given, and when it was last seen to compute there.
        self.wrong_gpu_seconds = 0.0
        self.wrong_gpu_at: float | None = None

    @property
    def irreplaceable(self) -> object:
        """The values that no driver can replay after a crash. Save the state when they change."""
        peaks = [(holding.peak.mib, holding.peak.flag) for holding in self.holdings]
        return peaks, len(self.marks), self.timeline.suspensions[-1:], self.wrong_gpu_at is None

    def mark(self, reason: str) -> None:
        """Attach a reason to the run's figures permanently. They stay defined."""
        if reason not in self.marks:
            self.marks.append(reason)

    def flag_working_time(self) -> None:
        """Mark the run as partial and end its idle periods, since its suspensions are not known exactly."""
        self.mark(Reason.PARTIAL)
        for holding in self.holdings:
            holding.end_idle_time()

    def skip_idle_time(self, seconds: float) -> None:
        """Take seconds in which the job's program did not run out of the run's idle periods."""
        for holding in self.holdings:
            holding.skip_idle_time(seconds)

    def miss_start(self) -> None:
        """Record that the run began before any monitor watched.

        Its figures stay undefined, with the reason `start-unseen`.
        """
        self.start_seen = False

    def stop(self, time: float) -> None:
        """Record that the job's process was seen to exit at `time`."""
        time = self.timeline.stop(time)
        for holding in self.holdings:
            holding.rewind(time, with_power=True)

    def stop_unseen(self, last_seen: float, now: float) -> None:
        """End a run whose exit no monitor saw, at the last time at which it is known to have run."""
        self.stop(last_seen)
        self.unseen_seconds += max(0.0, now - last_seen)
        if now - last_seen > STALL_SECONDS:
            self.flag_peak()

    def note_watched(self, last_poll: float) -> None:
        """Record that the monitor that saved this account went on polling until `last_poll`."""
        for holding in self.holdings:
            holding.note_watched(last_poll)

    def note_silence(self, start: float, end: float) -> None:
        """Record that no device was polled from `start` to `end`, which may have hidden the peak."""
        if self.timeline.worked_between(start, end) > STALL_SECONDS:
            self.flag_peak()

    def note_wrong_gpu(self, busy_seconds: float, time: float) -> None:
        """Record that one of the run's processes computed on a GPU that it was not given."""
        self.wrong_gpu_seconds += busy_seconds
        self.wrong_gpu_at = time
        for holding in self.holdings:
            holding.restart_idle_time(time)

    def flag_peak(self) -> None:
        for holding in self.holdings:
            holding.flag_peak(Reason.PARTIAL)
