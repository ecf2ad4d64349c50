"""Checks a Windows machine: its GPUs, its monitor, and the tasks that `autostart` registered."""

from __future__ import annotations

from collections.abc import Iterator

from condor_gpu_monitor.admin.diagnose.finding import Finding, attempt, fail, note, ok
from condor_gpu_monitor.admin.diagnose.node import diagnose_node
from condor_gpu_monitor.common.host.windows import tasks
from condor_gpu_monitor.node.startd.config import NodeConfig, environment_knobs


def diagnose_windows(state_dir: str | None) -> list[Finding]:
    config = NodeConfig(environment_knobs())
    if tasks.MONITOR in tasks.registered():
        # With a folder named, a monitor that doesn't write there is a fault.
        state_dir = state_dir or config.settings()[0].state_dir
    return [*diagnose_node(config, state_dir, has_startd=False), *attempt(check_tasks)]


def check_tasks() -> Iterator[Finding]:
    registered = tasks.registered()
    if not registered:
        yield note("tasks", "nothing starts the monitor at boot", "run `condor_gpu_monitor autostart`")
    for task in registered:
        if task.is_running():
            yield ok("tasks", f"{task.name} is running, and logs to {task.log}")
        else:
            fix = f"read {task.log}; if it has nothing new, see the task's last result in Task Scheduler"
            yield fail("tasks", "task-down", f"{task.name} is not running", fix)
