"""The startd's cron protocol, on a pipe that we never wait for."""

from __future__ import annotations

import os
import re

from condor_gpu_monitor.common.attributes.text import plain, quoted
from condor_gpu_monitor.common.model import SlotJob

# The untagged ad is merged first, so every tagged one overrides it.
BASE_TAG = ""
ANY_GPU_JOB = "(TARGET.GPUs > 0 || size(TARGET.AssignedGPUs) > 0) && TARGET.GlobalJobId =!= undefined"
NO_SLOT = "false"


def run_constraint(job: SlotJob, job_start: int | None) -> str:
    """A constraint that matches one run.

    Slot names are reused, and a job's runs and parallel nodes share its GlobalJobId.
    """
    exact = plain(job.global_job_id) == job.global_job_id
    name, value = ("GlobalJobId", job.global_job_id) if exact else ("JobId", job.job_id)
    terms = [f"TARGET.{name} =?= {quoted(value)}"]
    if job_start:
        terms.append(f"TARGET.JobStart =?= {job_start}")
    return " && ".join([*terms, named(job.slot)])


def named(slot: str) -> str:
    """A constraint that matches the slot of this name. A machine's only slot may go by the machine's name."""
    return f'(substr(TARGET.Name, 0, {len(slot) + 1}) == {quoted(slot + "@")} || !regexp("@", TARGET.Name))'


def slot_tag(kind: str, slot: str) -> str:
    """The tag of a slot's cron ad.

    It is the same in each monitor process, so that a new one replaces the ads of the last.
    """
    return f"{kind}_" + re.sub(r"\W", "_", slot)


class CronOutput:
    """Writes cron ads to the startd's pipe. While that is full, only each tag's latest ad waits."""

    def __init__(self, descriptor: int = 1) -> None:
        self.descriptor = descriptor
        self._waiting: dict[str, bytes] = {}
        self._unfinished = b""
        # A terminal's mode is shared with its shell.
        if not os.isatty(descriptor):
            os.set_blocking(descriptor, False)

    @property
    def blocked(self) -> bool:
        return bool(self._waiting or self._unfinished)

    def discard_half_ad(self) -> None:
        """End whatever the process before us left half written on this pipe."""
        self._unfinished = f"\nSlotMergeConstraint = {NO_SLOT}\n- Discarded\n".encode()

    def send(self, tag: str, constraint: str, text: str, update: bool = False) -> None:
        end = " ".join(filter(None, ("-", tag, "update:true" if update else "")))
        self._waiting[tag] = f"SlotMergeConstraint = {constraint}\n{text}{end}\n".encode()
        self.flush()

    def retire(self, tag: str) -> None:
        self.send(tag, NO_SLOT, "")

    def flush(self) -> None:
        """Write as much as the pipe takes. Raises OSError once the reader has gone."""
        while self.blocked:
            if not self._unfinished:
                self._unfinished = self._waiting.pop(next(iter(self._waiting)))
            try:
                self._unfinished = self._unfinished[os.write(self.descriptor, self._unfinished) :]
            except BlockingIOError:
                return
