"""The leases that a node goes by: those of its file, or the last good ones while that can't be read."""

from __future__ import annotations

import contextlib
import os

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.files import replace_file
from condor_gpu_monitor.common.names import same_machine
from condor_gpu_monitor.leases.copies import LeaseCopy, as_bytes, read_copy
from condor_gpu_monitor.leases.database import DEFAULT_LEASES
from condor_gpu_monitor.node.startd.config import NodeConfig

# A file's dates can miss a change, where they are coarse or a network file system caches them.
_READ_ANYWAY_AFTER = 300


def leases_file(config: NodeConfig) -> str:
    return config.get("GPU_MONITOR_LEASES").strip('"') or DEFAULT_LEASES


class LeaseSource:
    """Keeps this machine's leases from the file `path` in `copy`, and the last good ones in `saved`."""

    def __init__(self, path: str, saved: str, machine: str, now: float) -> None:
        self._path, self._saved, self._machine = path, saved, machine
        self._stamp: object = None
        self.copy = LeaseCopy([], 0)
        self.problem: str | None = None
        with contextlib.suppress(UserError, OSError):
            self.copy = read_copy(saved, now) or self.copy

    def refresh(self, now: float) -> None:
        stamp = self._stamp_now(), now // _READ_ANYWAY_AFTER
        if stamp == self._stamp and not self.problem:
            return
        self._stamp, self.problem = stamp, None
        try:
            copy = read_copy(self._path, now)
        except (UserError, OSError) as error:
            self.problem = str(error)
            return
        if copy:
            ours = [lease for lease in copy.leases if same_machine(lease.machine, self._machine)]
            self._keep(copy._replace(leases=ours))
        elif self.copy.revision:  # Before the first lease, there is no file.
            self.problem = f"{self._path} is missing or empty"

    def _stamp_now(self) -> object:
        try:
            # Opening it makes NFS ask the server.
            with open(self._path, "rb") as file:
                status = os.fstat(file.fileno())
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _keep(self, copy: LeaseCopy) -> None:
        is_new, self.copy = copy != self.copy, copy
        if is_new:
            # A full disk must not keep a lease from being enforced.
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(self._saved), 0o755, exist_ok=True)
                replace_file(self._saved, as_bytes(copy))
