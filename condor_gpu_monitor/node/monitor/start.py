"""Starts the monitor in the mode that its surroundings call for."""

from __future__ import annotations

import os
import sys
import time

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import proc, signals, system
from condor_gpu_monitor.common.host.python import become, module_command
from condor_gpu_monitor.common.model import ProcessId
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.monitor.shutdown_handoff import inherited_startd
from condor_gpu_monitor.node.monitor.tracking.startd import find_startd, local_name
from condor_gpu_monitor.node.runtime.log import Log
from condor_gpu_monitor.node.startd.config import (
    LOG_NAME,
    NodeConfig,
    environment_knobs,
    node_config_or_environment,
    read_node_config,
)
from condor_gpu_monitor.node.startd.tools import ToolError, ToolMissing

# Our drop-in sets it for our cron job. An environment variable passes through an admin's wrapper script.
MODE_VARIABLE = "GPU_MONITOR_ACCOUNTING"
_CONFIG_RETRY = 3.0


def run_without_arguments() -> int:
    if system.IS_WINDOWS:
        raise UserError(
            "we work with HTCondor only on Linux; on Windows, use `run --standalone`, or see --help"
        )
    if sys.stdout is None:
        raise UserError("stdout is closed, so there is nowhere to print ads")
    inherited = inherited_startd()
    startd = inherited or find_startd()
    if startd and os.environ.get(MODE_VARIABLE):
        _hold_signals()
        return _run_monitor(_await_config(startd), startd, is_detached=inherited is not None)

    from condor_gpu_monitor.node.monitor.stock import StockMonitor

    config = _await_config(startd) if startd else node_config_or_environment()
    log = Log(config.log_file if startd else None)
    return StockMonitor(log, _settings(config, log), config, startd).run()


def run_standalone(state_dir: str | None) -> int:
    _hold_signals()
    knobs = environment_knobs()
    if state_dir:
        knobs["GPU_MONITOR_STATE_DIR"] = os.path.abspath(state_dir)
    return _run_monitor(NodeConfig(knobs), None)


def _await_config(startd: ProcessId) -> NodeConfig:
    """Read the configuration, and retry while an admin's edit leaves it unreadable.

    If we exited, the startd would start us again each second.
    """
    # No knob can say where the log is, but a startd and its cron jobs run in $(LOG).
    log = Log(LOG_NAME)
    while True:
        try:
            config = read_node_config(local_name(startd))
            log.problem("configuration", None)
            return config
        except ToolError as error:
            advice = "; a pilot needs our bundle for pilots" * isinstance(error, ToolMissing)
            log.problem("configuration", f"no job is measured until it can be read: {error}{advice}")
            time.sleep(_CONFIG_RETRY)
            if not proc.is_alive(startd):
                raise


def _hold_signals() -> None:
    """Block signals until the loop runs, so that an early reconfig doesn't kill the monitor."""
    signals.hold(*signals.HANG_UP, signals.NEW_FILE)


def _settings(config: NodeConfig, log: Log) -> Settings:
    settings, complaints = config.settings()
    log.problem("settings", "; ".join(complaints) or None)
    return settings


def _run_monitor(config: NodeConfig, startd: ProcessId | None, is_detached: bool = False) -> int:
    from condor_gpu_monitor.node.monitor.service import Monitor

    os.umask(0o022)
    log = Log(config.log_file if startd else None)
    settings = _settings(config, log)
    log.note("start", f"condor_gpu_monitor {__version__}, pid {os.getpid()}, {settings}")
    try:
        monitor = Monitor(log, settings, config, startd, is_detached)
        monitor.run()
    except Exception as error:
        # The startd shows a cron job's stderr to no one.
        if startd and not isinstance(error, UserError):
            log.internal_error(error)
        raise
    if monitor.wants_restart:
        _restart(config, startd)
    return 0


def _restart(config: NodeConfig, startd: ProcessId | None) -> None:
    """Become the newly installed code with the new settings, which is seconds faster than exiting."""
    _hold_signals()
    if startd:
        configured = _await_config(startd).knobs.get("GPU_MONITOR")
        if configured != config.knobs.get("GPU_MONITOR"):
            # Another program is wanted, and the startd starts it once we are gone.
            return
    if sys.argv[0].endswith("__main__.py"):
        become(module_command("condor_gpu_monitor", *sys.argv[1:]))
    # The command may be a link that now leads to another version.
    become([sys.executable, *sys.argv])
