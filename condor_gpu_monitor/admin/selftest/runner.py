"""Runs a selftest: chooses a GPU, puts each load on it, and stops at the first sign of trouble."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from typing import NamedTuple

from condor_gpu_monitor.admin.selftest import load
from condor_gpu_monitor.admin.selftest.foreign_processes import ForeignProcesses, why_busy
from condor_gpu_monitor.admin.selftest.local_monitor import LocalMonitor
from condor_gpu_monitor.admin.selftest.permission import Permission
from condor_gpu_monitor.admin.selftest.smi import Smi, SmiSample
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.host.python import module_command
from condor_gpu_monitor.common.host.signals import ending_with_us
from condor_gpu_monitor.common.model import OK, Device, Reading, RunUsage
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.accounting.usage import usage_of
from condor_gpu_monitor.node.devices.ids import own_ids

# With what follows the loads, the command ends within three minutes.
DEADLINE_SECONDS = 135.0
# A driver that has just started reads as busy for a second.
_SETTLE_SECONDS = 1.5
_SMI_START_SECONDS = 8.0
# A run's last samples reach the driver's ring within a period of its end.
_LAST_LOOK_SECONDS = 1.3


class Run(NamedTuple):
    name: str
    work: load.Work
    usage: RunUsage


class LoadRunner:
    def __init__(
        self,
        settings: Settings,
        permission: Permission,
        wanted: str | None,
        seconds: float,
        tell: Callable[[str], None],
    ) -> None:
        self.device: Device | None = None
        self.runs: list[Run] = []
        self.samples: list[SmiSample] = []
        self.why_no_samples = ""
        self.foreign = ForeignProcesses()
        self.monitor = LocalMonitor(settings)
        self._settings, self._permission, self._tell = settings, permission, tell
        self._wanted, self._seconds = wanted, seconds
        self._deadline = clock.now() + DEADLINE_SECONDS
        self._trouble: str | None = None
        self._children = contextlib.ExitStack()

    def run(self) -> None:
        """Run all loads. Raises UserError if it refuses, or stops; only after a stop is `device` set."""
        with self._children:
            self.monitor.follow(self._guarded(self._script()))

    def _guarded(self, script: Iterator[None]) -> Iterator[None]:
        for _ in script:
            log = self.monitor.log
            if log.last_internal_error:
                raise UserError(f"the monitor met an internal error: {log.last_internal_error[1]}")
            if self._trouble or "worker" in log.problems:
                raise UserError(self._trouble or log.problems["worker"])
            if clock.now() > self._deadline:
                raise UserError(f"the driver or a load hangs: {DEADLINE_SECONDS:g} s have passed")
            yield

    def _script(self) -> Iterator[None]:
        while not self.monitor.inventory.settled:
            yield
        candidates = self._candidates()
        yield from _pause(_SETTLE_SECONDS)
        since = clock.now()
        yield from _pause(_SETTLE_SECONDS)
        yield from self.monitor.look_at([device.id for device in candidates])
        reasons = {device: why_busy(device, self.monitor.readings[device.id], since) for device in candidates}
        device = self.device = _first_without(reasons)
        self.monitor.on_reading = self._check
        smi, deadline = Smi(device.parent_id or device.id), clock.now() + _SMI_START_SECONDS
        self._children.callback(self._keep_samples, smi)
        while smi.is_starting and clock.now() < deadline:
            yield
        for name, steps in load.plan(self._seconds, device.memory_total).items():
            self._tell(f"{name} load, {sum(step.seconds for step in steps):g} s, on {label(device)}")
            yield from self._measure(name, steps, device)

    def _candidates(self) -> list[Device]:
        inventory = self.monitor.inventory
        devices = [state.device for state in inventory.states.values()]
        found = [device for device in devices if device.vendor == "nvidia" and not device.partitioned]
        if not found:
            source = inventory.sources.get("nvml")
            raise UserError(
                f"selftest needs an NVIDIA GPU: {source and source.error or 'none can take a job'}"
            )
        if self._wanted is not None:
            named = [device for device in found if self._wanted in (str(device.number), *own_ids(device))]
            if not named:
                raise UserError(f"no GPU is {self._wanted!r}; there are:\n" + "\n".join(map(label, found)))
            found = named
        reasons = {d: self._permission.objection(d, devices, self._settings.device_map) for d in found}
        _first_without(reasons)
        return [device for device, reason in reasons.items() if not reason]

    def _measure(self, name: str, steps: list[load.LoadStep], device: Device) -> Iterator[None]:
        start = clock.now()
        process = subprocess.Popen(
            module_command(load.__name__, json.dumps(steps)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env={**os.environ, "CUDA_VISIBLE_DEVICES": device.id, "CUDA_CACHE_DISABLE": "1"},
            preexec_fn=ending_with_us(),
        )
        self._children.callback(process.kill)
        self.foreign.load_began(process.pid)
        run = self.monitor.begin_run(name, device, start)
        while process.poll() is None:
            yield
        run.stop(clock.now())
        output, errors = process.communicate()
        if process.returncode:
            cause = errors.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
            raise UserError(f"the {name} load failed: {cause}")
        yield from self.monitor.look_at([device.id])
        yield from _pause(_LAST_LOOK_SECONDS)
        yield from self.monitor.look_at([device.id])
        self.foreign.load_ended()
        if self._trouble:
            raise UserError(self._trouble)
        work = load.Work(*json.loads(output.splitlines()[-1]))
        self.runs.append(Run(name, work, usage_of(run, clock.now())))
        self.monitor.release(run)

    def _check(self, reading: Reading) -> None:
        if self._trouble or not self.device or reading.device_id != self.device.id:
            return
        if reading.health != OK:
            self._trouble = reading.error or reading.health
        elif foreign := self.foreign.among([process.pid for process in reading.processes or ()]):
            self._trouble = f"another process ({foreign[0]}) appeared on the GPU"

    def _keep_samples(self, smi: Smi) -> None:
        self.samples, self.why_no_samples = smi.finish()


def label(device: Device) -> str:
    return f"GPU {device.number}, {device.model} ({device.id})"


def _pause(seconds: float) -> Iterator[None]:
    end = clock.now() + seconds
    while clock.now() < end:
        yield


def _first_without(reasons: dict[Device, str | None]) -> Device:
    for device, reason in reasons.items():
        if not reason:
            return device
    by_reason: dict[str | None, list[str]] = {}
    for device, reason in reasons.items():
        by_reason.setdefault(reason, []).append(label(device))
    lines = (f"{' and '.join(labels)}: {reason}" for reason, labels in by_reason.items())
    raise UserError("\n".join(["no GPU can be tested", *lines]))
