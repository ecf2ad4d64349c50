"""`status`: each GPU of this node, from the monitor's snapshot."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time

from condor_gpu_monitor.cli.node.state_dir import add_state_dir_option, state_dir
from condor_gpu_monitor.cli.node.status_health import health_notes, health_table
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.system import allow_escapes
from condor_gpu_monitor.common.tables.text import format_table, printable
from condor_gpu_monitor.node.monitor.quarantine import SWITCH
from condor_gpu_monitor.node.monitor.quarantine.offline_list import OfflineList, in_words
from condor_gpu_monitor.node.snapshot import (
    DeviceEntry,
    QuarantineEntry,
    Snapshot,
    StaleContext,
    describe_internal_errors,
    is_current,
    read_snapshot,
)
from condor_gpu_monitor.node.startd.config import read_node_config

_WATCH_EVERY = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_HEADER = "GPU", "MODEL", "JOB", "OWNER", "USE", "SM", "MEMORY (MiB)", "POWER", "STALE", "HEALTH"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", "-watch", action="store_true", help="repeat until interrupted")
    parser.add_argument(
        "--json", "-json", action="store_true", help="print the snapshot; with --watch, one a line"
    )
    parser.add_argument(
        "--health", action="store_true", help="show each board's hardware in place of its use"
    )
    add_state_dir_option(parser)


def run(arguments: argparse.Namespace) -> int:
    folder = state_dir(arguments)
    if not arguments.watch:
        try:
            snapshot = _current(folder)
        except UserError as error:
            raise UserError("\n".join([str(error), *_quarantine_without_monitor(folder)])) from None
        print(json.dumps(snapshot, indent=2) if arguments.json else render(snapshot, arguments.health))
        return 0
    allow_escapes()
    shown = None
    while True:
        try:
            snapshot = _current(folder)
            text = json.dumps(snapshot) if arguments.json else render(snapshot, arguments.health) + "\n"
            stream = sys.stdout
        except UserError as error:
            text, stream = str(error), sys.stderr
        if text != shown:
            print(
                _CLEAR_SCREEN * (sys.stdout.isatty() and not arguments.json) + text, file=stream, flush=True
            )
            shown = text
        time.sleep(_WATCH_EVERY)


def _current(folder: str) -> Snapshot:
    advice = "; `condor_gpu_monitor diagnose` says why"
    try:
        snapshot = read_snapshot(folder)
    except UserError as error:
        raise UserError(f"{error}{advice}") from None
    if not is_current(snapshot["time"], time.time()):
        raise UserError(f"the monitor has been silent since {_clock_time(snapshot)}{advice}")
    return snapshot


def _quarantine_without_monitor(folder: str) -> list[str]:
    """Describe the quarantine while no monitor runs. It stays in force in the startd that uses `folder`."""
    try:
        config = read_node_config(os.path.basename(folder).partition("gpu_monitor.")[2])
        is_kept = config.is_true(SWITCH) and config.settings()[0].state_dir == folder
        return list(map(_quarantined, OfflineList(config, seconds=3).read())) if is_kept else []
    except UserError:
        return []


def _quarantined(entry: QuarantineEntry) -> str:
    return f"In quarantine: {in_words(entry)}"


def _clock_time(snapshot: Snapshot) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(snapshot["time"]))


def render(snapshot: Snapshot, health: bool = False) -> str:
    devices = snapshot["devices"]
    boards = [device for device in devices if not device["parent_id"]]
    ordered = [d for board in boards for d in devices if board["id"] in (d["id"], d["parent_id"])]
    title = f"{snapshot['host']}  {_clock_time(snapshot)}" + "  PAUSED" * snapshot["paused"]
    named = [(_name(board), board) for board in boards]
    notes = [*health_notes(named)]
    notes += [f"Stale on {_name(d)}: {_stale(context)}" for d in ordered for context in d["stale_contexts"]]
    notes += [_wrong_gpu(d, process) for d in ordered for process in d.get("wrong_gpu_processes", ())]
    notes += map(_quarantined, snapshot.get("quarantine", ()))
    notes += [f"Problem: {subject}: {cause}" for subject, cause in snapshot["problems"].items()]
    if errors := describe_internal_errors(snapshot):
        notes.append(f"Problem: {errors}")
    table = (
        health_table(named) if health else format_table(_HEADER, map(_row, ordered), right=(4, 5, 6, 7, 8))
    )
    return "\n".join([printable(title), table, *[""] * bool(notes), *map(printable, notes)])


def _name(device: DeviceEntry) -> str:
    name = (device["condor_ids"] or [device["id"]])[0]
    return name[:12] if name.startswith(("GPU-", "MIG-")) and "/" not in name else name


def _row(device: DeviceEntry) -> list[str]:
    metrics, jobs = device["metrics"], device["jobs"]

    def shown(metric: str, form: str) -> str:
        return format(metrics[metric], form) if metric in metrics else "-"

    xids = "".join(f", Xid {xid}" for xid in device["xids"][-1:])
    ecc = f", ECC {shown('ecc_uncorrected', '.0f')}" if metrics.get("ecc_uncorrected") else ""
    return [
        "  " * bool(device["parent_id"]) + _name(device),
        device["profile"] or device["model"],
        ",".join(job["job_id"] for job in jobs) or "-",
        ",".join(dict.fromkeys(job["owner"] for job in jobs)) or "-",
        shown("utilization", ".0%"),
        shown("sm_activity", ".0%"),
        f"{shown('memory_used', '.0f')} / {shown('memory_total', '.0f')}",
        shown("power", ".0f") + " W" * ("power" in metrics),
        str(len(device["stale_contexts"]) or "-"),
        _health(device) + xids + ecc,
    ]


def _health(device: DeviceEntry) -> str:
    health = "unfit" if device["health"] == "ok" and device.get("unfit") else device["health"]
    return health if not device.get("offline") else "offline" if health == "ok" else f"offline, {health}"


def _wrong_gpu(device: DeviceEntry, process: StaleContext) -> str:
    job = f"job {process['job_id']}" if process["job_id"] else "a job without GPUs"
    return f"Wrong GPU: {job} was not given {_name(device)}, but has {_process(process)} on it"


def _stale(context: StaleContext) -> str:
    return _process(context) + f", left by job {context['job_id']}" * bool(context["job_id"])


def _process(context: StaleContext) -> str:
    facts = [f"pid {context['pid']} ({context['name'] or '?'}) of {context['owner'] or '?'}"]
    facts += [f"{context['memory']:.0f} MiB"] if context["memory"] is not None else []
    facts += [f"{context['age']:.0f} s old"] if context["age"] is not None else []
    return ", ".join(facts)
