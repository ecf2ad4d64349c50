"""What is remembered of one board's hardware, to say whether it is fit for new jobs."""

from __future__ import annotations

from condor_gpu_monitor.common.model import LOST, OK, Reading
from condor_gpu_monitor.node import fitness


class Hardware:
    def __init__(self) -> None:
        self.signs: dict[str, float] = {}  # the last known value of each of `fitness.SIGNS`
        self.xids: list[int] = []  # those since the last reset that bar new jobs
        self.slowed_at: list[float] = []
        self.slowed_for_long = False
        self.dead_of: str | None = None  # an error that only a reset ends
        self.resets = 0  # that this monitor has seen
        self.unfit: fitness.Unfit | None = None

    def add(self, reading: Reading) -> None:
        """Update the verdict from a reading that has a check-up, an Xid or a change of health."""
        if reading.health == OK:
            signs = {name: reading.gauges[name] for name in fitness.SIGNS if name in reading.gauges}
            if reading.quirks is not None:
                signs["fabric_down"] = reading.quirks.get("fabric_down", 0)
            if (self.dead_of or "").startswith(fitness.UNRESPONSIVE):
                self.dead_of = None  # It may have come back without a reset.
            if self.dead_of or fitness.was_reset(self.signs, signs):
                self.resets += 1
                # A failure to remap is for life, and can't be read while there are MIG instances.
                self.signs = {name: value for name, value in self.signs.items() if name == "remap_failed"}
                self.xids, self.dead_of = [], None
            self.signs.update(signs)
        elif reading.health == LOST or (reading.error or "").startswith(fitness.NEEDS_RESET):
            self.dead_of = reading.error
        if reading.checked_up:
            now, slowed = reading.time, bool(reading.gauges.get("throttle_hardware"))
            self.slowed_at = fitness.recent_slowdowns(self.slowed_at + [now] * slowed, now)
            self.slowed_for_long = fitness.is_slowed_for_long(self.slowed_at, now)
        self.xids += [x for x in reading.xids if x in fitness.BARRING_XIDS and x not in self.xids]
        self._judge()

    def note_unresponsive(self, error: str) -> None:
        """Mark the board as unfit until it answers again, since its calls have failed for too long."""
        self.dead_of = self.dead_of or error
        self._judge()

    def forgive(self) -> None:
        """Forget the device's Xids, after a reset or at an admin's request."""
        self.xids = []
        self._judge()

    def _judge(self) -> None:
        self.unfit = fitness.verdict(self.xids, self.signs, self.slowed_for_long, self.dead_of)
