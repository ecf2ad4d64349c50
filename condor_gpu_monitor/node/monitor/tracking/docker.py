"""Docker's clients and containers. A container is neither under its starter nor in its cgroup."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from condor_gpu_monitor.node.startd.tools import run_tool


class Container(NamedTuple):
    id: str
    pid: int  # of its first process; 0 until that has started


def attached_container(arguments: Sequence[str]) -> str | None:
    """The container that a client attaches to, which lives as long as the job: `start -a HTCJob1_0_...`."""
    attaches = list(arguments[-3:-1]) == ["start", "-a"] and arguments[-1].startswith("HTCJob")
    return arguments[-1] if attaches else None


def is_errand(arguments: Sequence[str], starter: int) -> bool:
    """Whether a process is another Docker client, such as `create`.

    A wrapper may have changed the program's name.
    """
    if attached_container(arguments):
        return False
    if any("HTCJob" in word and word.endswith(f"_PID{starter}") for word in arguments):
        return True
    return "pull" in arguments[1:4] and not {"docker", "podman"}.isdisjoint(map(os.path.basename, arguments))


def inspect(docker: Sequence[str], name: str) -> Container:
    """Ask Docker about a container. Raises ToolError or ValueError."""
    container, pid = run_tool([*docker, "inspect", "--format", "{{.Id}} {{.State.Pid}}", name]).split()
    return Container(container, int(pid))
