"""Starting our own code in a new interpreter."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import condor_gpu_monitor
from condor_gpu_monitor.common.errors import UserError


def module_command(module: str, *arguments: str) -> list[str]:
    """As `python -m`, which would also run files from the working folder. Root may be in anyone's."""
    first = os.path.dirname(condor_gpu_monitor.__path__[0])
    paths = [first, *(path for path in sys.path[1:] if os.path.isabs(path) and path != first)]
    start = (
        f"import sys, runpy; sys.path[:] = {paths!r}; runpy.run_module({module!r}, None, '__main__', True)"
    )
    return [sys.executable, "-I", "-c", start, *arguments]


def start_with_pipes(
    arguments: Callable[[list[str]], list[str]], passed: Sequence[int], stderr: int
) -> subprocess.Popen[bytes]:
    """Run Python with `arguments(names)`. There, `pipes.inherited` turns each name into one of `passed`."""
    if sys.platform == "win32":
        from condor_gpu_monitor.common.host.windows import pipes

        return pipes.start_python(arguments, passed, stderr)
    command, quiet = [sys.executable, *arguments(list(map(str, passed)))], subprocess.DEVNULL
    return subprocess.Popen(command, pass_fds=passed, stdin=quiet, stdout=quiet, stderr=stderr)


def become(command: list[str]) -> NoReturn:
    """Run `command`, which starts with this Python, in place of this process."""
    if sys.platform == "win32":
        # Its exec starts another process, of which Task Scheduler and the terminal would lose track.
        raise UserError("Windows can't restart it in place; start it again, unless Task Scheduler does")
    os.execv(sys.executable, command)
