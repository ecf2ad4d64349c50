"""A selftest as a real job, whose figures in the history are then held against what it did."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sysconfig
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from condor_gpu_monitor.admin.selftest.checks import check_history
from condor_gpu_monitor.admin.selftest.recording import check_destination
from condor_gpu_monitor.admin.selftest.result import FAIL, Result, from_json
from condor_gpu_monitor.common.attributes.text import quoted
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.host.files import save_output
from condor_gpu_monitor.node.startd.slots import parse_ads
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

_IDLE, _COMPLETED, _HELD = 1, 4, 5
_POLL_SECONDS = 2.0
_RUN_SECONDS = 180
_HISTORY_SECONDS = 20.0
_RECORDING = "calls.jsonl"


class Order(NamedTuple):
    seconds: float
    record: str | None
    machine: str | None
    commands: Sequence[str]  # more lines for the submit file
    wait: float  # for a slot


def selftest_as_job(order: Order, tell: Callable[[str], None]) -> Result:
    if os.geteuid() == 0:
        raise UserError("HTCondor takes no jobs from root; run this as a user who may submit")
    if order.record is not None:
        check_destination(order.record)
    if not os.access(".", os.W_OK):
        raise UserError("the job's files go under the present folder, which you can't write")
    # Not in /tmp, of which a login may have its own, unseen by the schedd.
    with tempfile.TemporaryDirectory(prefix="gpu-selftest-", dir=os.getcwd()) as name:
        folder = Path(name)
        (folder / "job.sh").write_text(_script(order))
        (folder / "job.sh").chmod(0o755)
        submitted = run_tool(["condor_submit", "-terse", "-"], 30.0, _description(order, folder))
        job = re.findall(r"^\d+\.\d+", submitted, re.MULTILINE)[0]
        tell(f"submitted job {job}; it may wait {order.wait:g} s for a GPU")
        try:
            _await_end(job, order.wait, tell)
        except BaseException:
            with contextlib.suppress(ToolError):
                run_tool(["condor_rm", job.partition(".")[0]])
            raise
        if order.record is not None and (folder / _RECORDING).exists():
            save_output(order.record, (folder / _RECORDING).read_bytes())
        result = _read_result(job, folder)
    if result.totals:
        ad = _history_ad(job)
        result.checks.extend(check_history(ad, result.totals))
        result.setting["Run"] += (
            f", submitted with HTCondor {' '.join(str(ad.get('condorversion')).split()[1:2])}"
        )
    return result._replace(passed=result.passed and all(check.verdict != FAIL for check in result.checks))


def _script(order: Order) -> str:
    """Return the job's script. A job has no PATH, so it looks where this machine has our command."""
    places = shlex.quote(f":{sysconfig.get_path('scripts')}:/usr/local/bin:/usr/bin:/bin")
    record = "" if order.record is None else f" --record {_RECORDING}"
    return (
        f'#!/bin/sh\nexport PATH="$PATH"{places}\n'
        f"exec condor_gpu_monitor selftest --json --seconds {order.seconds:g}{record}\n"
    )


def _description(order: Order, folder: Path) -> str:
    lines = [
        f"executable = {folder}/job.sh",
        f"initialdir = {folder}",
        "output = out",
        "error = err",
        "should_transfer_files = yes",
        "batch_name = gpu-selftest",
        "request_gpus = 1",
        "request_cpus = 1",
        "request_memory = 1024",
        "request_disk = 102400",
        # It also leaves the queue if this command is killed.
        f"periodic_remove = time() - QDate > {round(order.wait) + 2 * _RUN_SECONDS}",
        *order.commands,
    ]
    if order.machine:
        lines.append(f"requirements = ($(requirements:true)) && TARGET.Machine == {quoted(order.machine)}")
    return "\n".join([*lines, "queue\n"])


def _await_end(job: str, wait: float, tell: Callable[[str], None]) -> None:
    deadline, started = clock.now() + wait, False
    while ads := parse_ads(run_tool(["condor_q", job, "-json", "-attributes", "JobStatus,HoldReason"])):
        status = ads[0].get("jobstatus")
        if status == _COMPLETED:
            return
        if status == _HELD:
            raise UserError(f"job {job} was held, and is removed: {ads[0].get('holdreason')}")
        if status != _IDLE and not started:
            tell(f"job {job} has started")
            deadline, started = clock.now() + _RUN_SECONDS, True
        if clock.now() > deadline and started:
            raise UserError(f"job {job} did not end in {_RUN_SECONDS} s, and is removed")
        if clock.now() > deadline:
            raise UserError(f"job {job} got no GPU in {wait:g} s, and is removed; --wait gives it longer")
        time.sleep(_POLL_SECONDS)


def _read_result(job: str, folder: Path) -> Result:
    with contextlib.suppress(OSError, ValueError):
        # A site's job wrapper may print a greeting first.
        output = (folder / "out").read_bytes()
        return from_json(output[output.find(b"{\n") :])
    errors = (folder / "err").read_text(errors="replace").strip() if (folder / "err").exists() else ""
    raise UserError(f"job {job} gave no result. It said:\n{errors[-2000:] or '(nothing)'}")


def _history_ad(job: str) -> dict[str, Any]:
    deadline = clock.now() + _HISTORY_SECONDS
    while not (ads := parse_ads(run_tool(["condor_history", job, "-limit", "1", "-json"], _HISTORY_SECONDS))):
        if clock.now() > deadline:
            raise UserError(f"job {job} has ended, but is not in the history; is HISTORY set on the schedd?")
        time.sleep(_POLL_SECONDS)
    return ads[0]
