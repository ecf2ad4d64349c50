"""Carries each run's figures to its job ad. The post-job hook is here.

Whatever we wrote last may be what the job keeps: the monitor or the courier can die at any moment. So all
figures say that they stop early, until the final ones replace them.
"""

from __future__ import annotations

from typing import Any

from condor_gpu_monitor.common.attributes.job import NOT_MEASURED, job_attributes, only_in_job_ad
from condor_gpu_monitor.common.attributes.text import lines
from condor_gpu_monitor.common.attributes.timeline import timeline_attribute
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import RunUsage
from condor_gpu_monitor.common.reasons import Reason
from condor_gpu_monitor.node.accounting.steps import steps_of
from condor_gpu_monitor.node.accounting.usage import usage_of
from condor_gpu_monitor.node.monitor.delivery.job_file import JobFile
from condor_gpu_monitor.node.monitor.delivery.output import Output
from condor_gpu_monitor.node.monitor.delivery.run_ad import RunAd
from condor_gpu_monitor.node.monitor.delivery.states import CronState, StartdEvent, next_cron_state
from condor_gpu_monitor.node.monitor.delivery.update_ad_writers import UpdateAdWriter
from condor_gpu_monitor.node.monitor.tracking.starter import Starter
from condor_gpu_monitor.node.runtime.loop import Loop
from condor_gpu_monitor.node.startd import cron
from condor_gpu_monitor.node.startd.config import NodeConfig

_NEW_STARTER = 120.0


class Publisher:
    """Writes each run's figures to its job's `.update.ad` and to its slot's ad."""

    def __init__(self, loop: Loop, output: Output, writer: UpdateAdWriter, config: NodeConfig) -> None:
        self.cron_state = CronState.RUNNING
        self._loop, self._output, self._writer, self._config = loop, output, writer, config
        self._with_timeline = config.settings()[0].timeline
        self._files: dict[str, JobFile] = {}  # by run
        self._ads: dict[str, RunAd] = {}
        self._final: dict[str, RunUsage] = {}
        output.send(cron.BASE_TAG, cron.ANY_GPU_JOB, lines(NOT_MEASURED))

    def take(self, event: StartdEvent) -> None:
        self.cron_state = next_cron_state(self.cron_state, event)

    def open(self, starter: Starter) -> None:
        """Begin to publish for a starter that may have a GPU. Call it again once its slot is known."""
        if starter.key not in self._files:
            file = JobFile(self._loop, self._writer, starter, self._config.nested_scratch)
            self._files[starter.key] = file
            # An old starter with no process may be sending output, with final figures in its file.
            is_new = clock.now() - starter.process.started < _NEW_STARTER
            if starter.run is None and (is_new or starter.may_be_running()):
                file.clear()
        if starter.slot:
            ad = RunAd(self._output, starter.slot)
            # A slot's next starter may come before we have seen the last one's exit.
            self._ads = {key: other for key, other in self._ads.items() if other.tag != ad.tag}
            self._ads[starter.key] = ad

    def close(self, starter: Starter) -> None:
        self._final.pop(starter.key, None)
        if file := self._files.pop(starter.key, None):
            file.close()
        if ad := self._ads.pop(starter.key, None):
            ad.retire()

    def post_job_hook(self, starter: Starter) -> None:
        """Write the figures at once at the job's exit, since the starter's last read may be 20 ms away."""
        self.update(starter, at_once=True)

    def update(self, starter: Starter, at_once: bool = False) -> None:
        """Publish the run's present figures wherever they are due, or with `at_once` everywhere."""
        file, slot = self._files.get(starter.key), starter.slot
        if not (file and starter.run and slot and slot.job):
            return
        now = clock.now()
        usage = usage_of(starter.run, now)
        starter.latest = now, usage
        if usage.final:
            if usage == self._final.get(starter.key) and not at_once:
                return
            self._final[starter.key], at_once = usage, True
        ad = None if self.cron_state is CronState.ENDED else self._ads.get(starter.key)
        to_file = at_once or file.is_due(usage.seconds, now)
        to_slot = ad and (at_once or ad.is_due(usage, now, to_file))
        if not (to_slot or to_file):
            return

        offset = clock.wall_offset()
        attributes = job_attributes(usage, slot.job.backfill, now, offset)
        steps = steps_of(starter.run, usage, now) if self._with_timeline else None
        attributes["GPUsTimelineUsage"] = timeline_attribute(steps, offset)
        reason = self._reason_of_delivery(usage, slot.parallel)
        # The file comes first: the starter may read it sooner than the startd can overwrite it.
        if to_file:
            file.write(lines(_with_reason(attributes, reason)))
        if ad and to_slot:
            # A checkpoint looks like the job's end, and the startd may keep this ad for long.
            is_last = usage.final and not (slot.checkpoints and starter.state.expects_job)
            reason = reason or (None if is_last or usage.reason else Reason.STOPS_EARLY)
            # The slot's own figures are current and whole, and sites' policies go by its reason.
            hidden = reason and file.is_reached
            text = lines(_with_reason(attributes, only_in_job_ad(reason) if reason and hidden else reason))
            ad.send(usage, text, expires=not is_last and self.cron_state is CronState.RUNNING)

    def _reason_of_delivery(self, usage: RunUsage, parallel: bool) -> Reason | None:
        """Why figures that are sound in themselves may not describe the job."""
        if usage.reason:
            return None
        if not usage.final:
            return Reason.SHUTDOWN if self.cron_state is CronState.SHUTTING_DOWN else Reason.STOPS_EARLY
        return Reason.ONE_NODE if parallel else None


def _with_reason(attributes: dict[str, Any], reason: object) -> dict[str, Any]:
    return {**attributes, "GPUsReasonUsage": reason} if reason else attributes
