"""A selftest on this machine, from the guards to the result."""

from __future__ import annotations

import json
import os
import platform
import subprocess
from collections.abc import Callable, Iterator

from condor_gpu_monitor import __version__
from condor_gpu_monitor.admin.selftest import facts, questions
from condor_gpu_monitor.admin.selftest.checks import check_runs, totals_of
from condor_gpu_monitor.admin.selftest.permission import find_permission
from condor_gpu_monitor.admin.selftest.recording import recording
from condor_gpu_monitor.admin.selftest.result import FAIL, Result
from condor_gpu_monitor.admin.selftest.runner import LoadRunner
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import clock, proc
from condor_gpu_monitor.common.host.python import module_command
from condor_gpu_monitor.common.model import Device
from condor_gpu_monitor.node.startd.config import node_config_or_environment

_QUESTION_SECONDS = 15.0


def selftest(wanted: str | None, seconds: float, record: str | None, tell: Callable[[str], None]) -> Result:
    """Test one GPU of this machine with known loads. Raises UserError if no GPU may be tested."""
    permission = find_permission()
    runner = LoadRunner(node_config_or_environment().settings()[0], permission, wanted, seconds, tell)
    stopped = None
    with recording(record) as recorded:
        try:
            runner.run()
        except UserError as error:
            if runner.device is None:
                raise
            stopped = str(error)
        device = runner.device
        assert device
        calls = recorded.calls()
        found = dict(facts.ring_facts(calls, device.id, recorded.header["clocks"]))
        found.update(_facts_of_loads(runner, device))
        found.update(facts.quirk_facts(runner.monitor.readings[device.parent_id or device.id]))
        if not stopped:
            found.update(_ask_questions(device))
        recorded.header["device"] = device.id
        recorded.header["loads"] = [
            {
                "start": run.usage.start,
                "seconds": run.usage.seconds,
                "busy_seconds": run.work.busy_seconds,
                "mib": run.work.mib,
            }
            for run in runner.runs
        ]

    readings = runner.monitor.readings[device.id]
    utilization = [span for reading in readings for span in reading.spans.get("utilization", ())]
    checks = list(check_runs(runner.runs, device, runner.samples, utilization))
    setting = {
        "Program": f"condor_gpu_monitor {__version__}, Python {platform.python_version()}",
        "System": f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}",
        "GPU": f"{device.model}, driver {device.driver_version}",
        "Run": f"{permission.basis}, {'not ' * bool(os.geteuid())}as root",
    }
    passed = not stopped and all(check.verdict != FAIL for check in checks)
    process = None if stopped else proc.stat(os.getpid())
    totals = totals_of(runner.runs, runner.samples, process.id.started, clock.now()) if process else None
    return Result(passed, setting, stopped, checks, found, facts.timings(calls), totals)


def _facts_of_loads(runner: LoadRunner, device: Device) -> Iterator[tuple[str, str]]:
    if runner.why_no_samples:
        yield "nvidia-smi", runner.why_no_samples
    if not runner.runs:
        return
    pids = {True: "yes", False: "no, it lists them under others", None: "no, it doesn't list them"}
    yield "The driver lists our pids", pids[runner.foreign.has_our_pids]
    yield (
        "Memory is a NUMA node",
        "yes" if runner.monitor.readings[device.id][-1].memory_holds_cache else "no",
    )
    last = runner.runs[-1]
    yield "Utilization comes from", last.usage.devices[0].source or "nowhere"
    activity = last.usage.counters.get("sm_activity")
    if device.share < 1 and activity is not None and last.work.busy_seconds:
        full = activity * last.usage.seconds / last.work.busy_seconds
        scale = "the slice" if full > (1 + device.share) / 2 else "the whole GPU"
        yield "Full SM activity stands for", f"{scale}: a full slice of {device.share:.2f} reads {full:.2f}"


def _ask_questions(device: Device) -> dict[str, str]:
    """Run `questions` in a process of its own, since a driver may crash or hang on those calls."""
    command = module_command(questions.__name__, str(device.number), device.id)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        output, ending = process.communicate(timeout=_QUESTION_SECONDS)[0], ""
        if process.returncode:
            ending = f"ended with status {process.returncode}"
    except subprocess.TimeoutExpired as expiry:
        output, ending = expiry.output or b"", "got no answer"
    finally:
        process.kill()
    found = dict(json.loads(line) for line in output.splitlines() if line.startswith(b'["'))
    return {**found, "The next question": ending} if ending else found
