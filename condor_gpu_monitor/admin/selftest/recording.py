"""A recording of the calls into NVIDIA's driver. docs/selftest.md describes the file."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import tempfile
from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

from condor_gpu_monitor import __version__
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.host.files import checked_path, save_output
from condor_gpu_monitor.node.devices import TRACE_VARIABLE

FORMAT = 1
_HUNG_SECONDS = 1.0


class Call(NamedTuple):
    name: str
    client: int  # counts the processes that made calls, from 0
    time: float
    arguments: list[Any]  # a buffer is {"out": what the driver left in it}
    seconds: float = 0.0
    code: int | None = None  # None if it had not returned after `seconds`, when its process ended

    @property
    def was_cut_off(self) -> bool:
        """Whether its process ended during the call, too soon for the call to count as hung."""
        return self.code is None and self.seconds < _HUNG_SECONDS

    def out(self, position: int) -> Any:
        return self.arguments[position]["out"]


class Recording:
    def __init__(self, trace_file: str) -> None:
        self._trace_file = trace_file
        now = clock.now()
        self.header: dict[str, Any] = {
            "format": FORMAT,
            "version": __version__,
            "python": platform.python_version(),
            "machine": platform.machine(),
            # What to add to a call's time to get each clock's.
            "clocks": {"unix": clock.wall_offset(), "monotonic": monotonic() - now},
        }

    def calls(self) -> list[Call]:
        """Return the calls so far, in the order in which they began."""
        clients: dict[int, int] = {}
        found, last_alive = {}, {}
        with open(self._trace_file, "rb") as file:
            for text in file:
                # A process that is killed may leave half a line.
                with contextlib.suppress(ValueError):
                    line = json.loads(text)
                    line["client"] = clients.setdefault(line["client"], len(clients))
                    last_alive[line["client"]] = line["time"]
                    if (number := line.pop("number", None)) is not None:
                        found[line["client"], number] = Call(**line)
        return [
            c if c.code is not None else c._replace(seconds=round(max(0.0, last_alive[c.client] - c.time), 1))
            for c in found.values()
        ]

    def text(self) -> str:
        lines = [self.header, *(call._replace(time=round(call.time, 6))._asdict() for call in self.calls())]
        return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)


def check_destination(path: str) -> None:
    """Raise UserError unless a recording can be written to `path`. An earlier one is left as it is."""
    is_device = os.path.exists(path) and not os.path.isfile(path)
    if not path or os.path.isdir(path) or not os.access(path if is_device else _folder_of(path), os.W_OK):
        raise UserError(f"cannot write the recording to {path!r}: give a file in a folder that you may write")


def _folder_of(path: str) -> str:
    """Return the real folder of `path`; empty if it is missing. Another user's link on the way is refused."""
    try:
        return os.path.dirname(checked_path(path))
    except (FileNotFoundError, NotADirectoryError):
        return ""


@contextlib.contextmanager
def recording(path: str | None) -> Iterator[Recording]:
    """Records the processes that start inside the block, and saves to `path` however the block ends."""
    if path is not None:
        check_destination(path)
    descriptor, trace_file = tempfile.mkstemp(prefix="gpu-calls-")
    os.close(descriptor)
    found, os.environ[TRACE_VARIABLE] = Recording(trace_file), trace_file
    try:
        yield found
    finally:
        del os.environ[TRACE_VARIABLE]
        text = "" if path is None else found.text()
        # Windows keeps a file that a hung worker has open.
        with contextlib.suppress(OSError):
            os.unlink(trace_file)
        if path is not None:
            save_output(path, text.encode())
