"""Runs HTCondor's command-line tools, each with a deadline."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.system import IS_WINDOWS


class ToolError(UserError):
    """A tool failed, or did not answer in time."""


class ToolMissing(ToolError):
    """A tool is not installed."""


def run_tool(command: Sequence[str], seconds: float = 10.0, text: str = "") -> str:
    name = os.path.basename(command[0])
    if IS_WINDOWS:
        raise ToolMissing(f"this needs {name}, and we work with HTCondor only on Linux")
    # A daemon's inheritance would make a tool take itself for a daemon's child.
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_INHERIT")}
    try:
        done = subprocess.run(
            command, input=text.encode(), capture_output=True, timeout=seconds, env=environment
        )
    except subprocess.TimeoutExpired:
        raise ToolError(f"{name} did not answer in {seconds:g} s") from None
    except OSError as error:
        import shutil  # only here, since it loads every compression library

        if not shutil.which(command[0]):
            raise ToolMissing(f"{name} was not found") from None
        raise ToolError(f"cannot run {name}: {error.strerror}") from None
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).decode(errors="replace").split())[:300]
        raise ToolError(f"{name} failed: {said or f'exit status {done.returncode}'}")
    return done.stdout.decode(errors="replace")
