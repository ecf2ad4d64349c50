"""Finds a machine's roles, and runs the checks of each."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from condor_gpu_monitor.admin.diagnose import access_point, roles
from condor_gpu_monitor.admin.diagnose.finding import Finding, attempt, fail, note, ok
from condor_gpu_monitor.admin.diagnose.node import TOOL_SECONDS, diagnose_node, has_running_monitor
from condor_gpu_monitor.admin.diagnose.pool import check_pool
from condor_gpu_monitor.admin.diagnose.quarantine import check_quarantine
from condor_gpu_monitor.admin.diagnose.roles import Role
from condor_gpu_monitor.common.host.system import IS_WINDOWS
from condor_gpu_monitor.node.startd.config import NodeConfig, environment_knobs, read_config, read_node_config
from condor_gpu_monitor.node.startd.tools import ToolError, ToolMissing

_COLLECTOR_SECONDS = 7.0


def diagnose_machine(state_dir: str | None, local_name: str) -> list[Finding]:
    if IS_WINDOWS:
        from condor_gpu_monitor.admin.diagnose.windows import diagnose_windows

        return diagnose_windows(state_dir)
    try:
        config = read_node_config(local_name, TOOL_SECONDS)
        read = partial(read_config, tool=config.tool("condor_config_val"), seconds=TOOL_SECONDS)
        found = roles.roles_of(read(roles.KNOBS, "MASTER").knobs, local_name)
        schedd = read(access_point.KNOBS, "SCHEDD").knobs if Role.ACCESS_POINT in found else {}
    except ToolError as error:
        if isinstance(error, ToolMissing):
            first = note("config", "HTCondor is not installed here, so only the GPUs are checked")
        else:
            first = fail("config", "bad-config", str(error), "correct HTCondor's configuration")
        return [first, *diagnose_node(NodeConfig(environment_knobs()), state_dir, has_startd=False)]

    findings = [ok("roles", f"this machine is {_in_words(found)}")]
    with ThreadPoolExecutor() as threads:
        pool = [] if found == [Role.EXECUTE] else [threads.submit(check_pool, config, _COLLECTOR_SECONDS)]
        if Role.EXECUTE in found or state_dir or has_running_monitor(config):
            findings += diagnose_node(config, state_dir, has_startd=Role.EXECUTE in found)
        if Role.EXECUTE in found:
            findings += attempt(lambda: check_quarantine(config, TOOL_SECONDS))
        if Role.ACCESS_POINT in found:
            findings += attempt(
                access_point.check_command,
                lambda: access_point.check_history(schedd, time.time()),
                lambda: access_point.check_archive(schedd, time.time()),
            )
        return findings + attempt(*(answer.result for answer in pool))


def _in_words(found: list[Role]) -> str:
    return " and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]])) or "a client of its pool"
