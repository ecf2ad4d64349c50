"""One run's cron ad. The slot's policy reads it, and each collector update copies it to `.update.ad`."""

from __future__ import annotations

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import RunUsage
from condor_gpu_monitor.node.monitor.delivery.output import Output
from condor_gpu_monitor.node.startd import cron
from condor_gpu_monitor.node.startd.slots import Slot

# Each ad makes the startd go through all its slots.
_SHORTEST_GAP, _LONGEST_GAP = 4.5, 30.0
# Without news for this long, or a twentieth of the run, the startd drops figures that a dead monitor left.
_EXPIRY = 120.0


def _discrete_values(usage: RunUsage) -> object:
    errors = [(device.xids, device.ecc_errors) for device in usage.devices]
    idle = usage.idle_since is None, [period and period.recent_work > 0 for period in usage.mostly_idle]
    return usage.average is None, usage.memory, usage.reason, idle, errors


def _average_moved(old: RunUsage, new: RunUsage) -> bool:
    tolerance = (0.01 + 0.15 / max(new.seconds, 1.0)) * len(new.devices)
    return old.average is not None and new.average is not None and abs(old.average - new.average) > tolerance


class RunAd:
    def __init__(self, output: Output, slot: Slot) -> None:
        assert slot.job
        self.tag = cron.slot_tag("Run", slot.name)
        self._output = output
        self._constraint = cron.run_constraint(slot.job, slot.job_start)
        self._sent: RunUsage | None = None
        self._sent_at = 0.0

    def is_due(self, usage: RunUsage, now: float, file_is_due: bool) -> bool:
        """Whether to send a new ad. It keeps up with `.update.ad`, which the startd overwrites with it."""
        sent, waited = self._sent, now - self._sent_at
        if sent is None or waited > _LONGEST_GAP or (sent.average is None and usage.average is not None):
            return True
        if file_is_due and waited > _SHORTEST_GAP:
            return True
        # A young run's first figures may cover a single sample.
        is_allowed = waited > min(_SHORTEST_GAP, usage.seconds / 2)
        has_changed = _discrete_values(sent) != _discrete_values(usage) or _average_moved(sent, usage)
        return is_allowed and has_changed

    def send(self, usage: RunUsage, text: str, expires: bool) -> None:
        self._sent, self._sent_at = usage, clock.now()
        until = int(self._sent_at + clock.wall_offset() + max(_EXPIRY, usage.seconds / 20))
        self._output.send(self.tag, self._constraint + f" && time() < {until}" * expires, text)

    def retire(self) -> None:
        self._output.retire(self.tag)
