"""`autostart`: has Windows' Task Scheduler keep the monitor and the exporters running."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Sequence

from condor_gpu_monitor.cli.node import export
from condor_gpu_monitor.cli.task import read_settings
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import replace_file
from condor_gpu_monitor.common.host.windows import places, scheduler, tasks
from condor_gpu_monitor.common.host.windows.tasks import Task
from condor_gpu_monitor.node.exporters import destinations

_LAUNCHER = sys.executable, "-I", "-m", "condor_gpu_monitor.cli.task"
_EXPORTERS = "prometheus", *destinations.DESTINATIONS
_START_SECONDS = 20.0
# A wrong option or a missing key ends a task within this time.
_SETTLE_SECONDS = 5.0
_SETTINGS = b"""\
# Environment variables for condor_gpu_monitor's tasks, one a line. Only administrators and the tasks can
# read this folder. After a change, run `condor_gpu_monitor autostart` again.
# _CONDOR_GPU_MONITOR_STORE_DAYS=14
""".replace(b"\n", b"\r\n")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--remove", action="store_true", help="stop and remove all the tasks, or only EXPORTER's"
    )
    parser.add_argument(
        "exporter",
        nargs="?",
        metavar="EXPORTER",
        choices=_EXPORTERS,
        help="also start this exporter: %(choices)s",
    )
    parser.add_argument(
        "options", nargs=argparse.REMAINDER, metavar="...", help="its options, as for `export EXPORTER`"
    )


def run(arguments: argparse.Namespace) -> int:
    if sys.platform != "win32":
        raise UserError(
            "`autostart` is for Windows. On Linux, use the systemd unit that "
            "`condor_gpu_monitor configure --show condor_gpu_monitor.service` prints"
        )
    from condor_gpu_monitor.common.host.windows import set_up

    set_up.check_administrator()
    options = [word for word in arguments.options if word != "--remove"]
    if arguments.remove or options != arguments.options:
        if options:
            raise UserError("--remove takes no options of an exporter")
        return _remove(arguments.exporter)
    if arguments.exporter:
        _check_export(arguments.exporter, options)
    set_up.check_installation()
    set_up.make_folders()
    return _register(arguments.exporter, options)


def _check_export(exporter: str, options: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="condor_gpu_monitor autostart")
    export.add_arguments(parser)
    given = vars(parser.parse_args([exporter, *options]))
    if given["once"]:
        raise UserError("a task keeps running, so it takes no --once")
    for option in "state_dir", "textfile", "position_file":
        if given.get(option) and not os.path.isabs(given[option]):
            raise UserError(
                f"a task has no working folder, so --{option.replace('_', '-')} needs a full path"
            )
    if exporter in destinations.DESTINATIONS:
        destinations.load(exporter)


def _register(exporter: str | None, options: Sequence[str]) -> int:
    if not os.path.exists(places.SETTINGS):
        replace_file(places.SETTINGS, _SETTINGS)
    read_settings(places.SETTINGS)
    given = {tasks.MONITOR: ["run", "--standalone"]}
    if exporter:
        given[tasks.exporter(exporter)] = ["export", exporter, *options]
    wanted = {**given, **{task: task.arguments() for task in tasks.registered() if task not in given}}
    for task, words in wanted.items():
        task.register(_LAUNCHER, words)
        print(f"Registered the task {task.name}, which logs to {task.log}", flush=True)
    failed = _not_running(list(wanted))
    for task in failed:
        print(
            f"{task.name} is not running; Task Scheduler tries it each minute. Read its log.", file=sys.stderr
        )
    print(f"Settings go in {places.SETTINGS}\nNext: run condor_gpu_monitor diagnose")
    return int(bool(failed))


def _not_running(started: list[Task]) -> list[Task]:
    deadline = time.monotonic() + _START_SECONDS
    while not all(task.is_running() for task in started) and time.monotonic() < deadline:
        time.sleep(0.2)
    time.sleep(_SETTLE_SECONDS)
    return [task for task in started if not task.is_running()]


def _remove(exporter: str | None) -> int:
    registered = tasks.registered()
    every = {tasks.MONITOR, *map(tasks.exporter, _EXPORTERS), *registered}
    said = "No such task."
    for task in [tasks.exporter(exporter)] if exporter else sorted(every, reverse=True):
        if task in registered:
            task.remove()
        # Its file may have been deleted by hand.
        elif not scheduler.delete_if_there(task.name):
            continue
        print(f"Removed the task {task.name}", flush=True)
        said = f"The history, the logs and the settings stay in {places.ROOT}"
    print(said)
    return 0
