"""The `dcgmi` children. They are only ever asked to end: killing a DCGM client has wedged GPUs."""

from __future__ import annotations

import subprocess
import threading
from collections.abc import Mapping, Sequence

from condor_gpu_monitor.common.host import clock, signals
from condor_gpu_monitor.node.devices.nvidia.dcgm_output import (
    ROW_SECONDS,
    UTILIZATION_FIELD,
    Key,
    Rows,
    parse_row,
)

ANSWER_SECONDS = 15.0


class DcgmError(Exception):
    """`dcgmi` failed. The message names the cause."""


def _complaint(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    return (errors or lines or ["it printed nothing"])[0][:300]


class Dcgmi:
    """Starts `dcgmi` commands. Use it from one lasting thread: they get SIGTERM when that thread ends."""

    def __init__(self, program: str) -> None:
        self._program = program
        self._unanswered: subprocess.Popen[str] | None = None

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        try:
            return subprocess.Popen(
                [self._program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="ascii",
                errors="replace",
                preexec_fn=signals.ending_with_us(),
                start_new_session=True,  # out of reach of a SIGKILL to the worker's group
            )
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            raise DcgmError(f"can't run dcgmi ({error}); install DCGM or set GPU_MONITOR_DCGMI") from error

    def ask(self, *arguments: str) -> str:
        """The table that a command prints."""
        silence = DcgmError(f"dcgmi gave no answer in {ANSWER_SECONDS:.0f} s; restart nv-hostengine")
        if self._unanswered and self._unanswered.poll() is None:
            raise silence
        child = self.start(*arguments)
        try:
            output, _ = child.communicate(timeout=ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            child.terminate()
            self._unanswered = child
            raise silence from None
        # Listing the GPUs goes on to switches and network cards, and may fail only there.
        if child.returncode and "|" not in output:
            raise DcgmError(f"dcgmi {' '.join(arguments)} failed: {_complaint(output)}")
        return output


class DmonProcess:
    """One running `dcgmi dmon`. Hold `lock` to use `rows`."""

    def __init__(
        self, dcgmi: Dcgmi, names: Mapping[Key, str], fields: Sequence[int], lock: threading.Lock
    ) -> None:
        self.names = names
        self.rows = {name: Rows(fields) for name in names.values()}
        self.last_row = self.started = clock.now()
        self._lock = lock
        self._columns = [*fields, UTILIZATION_FIELD]
        self._last_words = ""
        self._child = dcgmi.start(
            "dmon",
            *("-i", ",".join(name.replace("GPU-I ", "i:").replace("GPU ", "") for name in self.rows)),
            *("-e", ",".join(map(str, self._columns))),
            *("-d", str(round(ROW_SECONDS * 1000))),
        )
        self._reader = threading.Thread(target=self._read, name="dcgmi dmon", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            while line := output.readline(4096):
                row = parse_row(line, len(self._columns))
                if row and row[0] in self.rows:
                    with self._lock:
                        self.last_row = clock.now()
                        self.rows[row[0]].add(self.last_row, row[1])
                elif "error" in line.lower():
                    self._last_words = self._last_words or line
        self._child.wait()

    def failure(self) -> str | None:
        if not self._reader.is_alive():
            return f"dcgmi dmon ended with status {self._child.returncode}: {_complaint(self._last_words)}"
        if clock.now() - self.last_row > ANSWER_SECONDS:
            return f"dcgmi dmon gave no values for {ANSWER_SECONDS:.0f} s; restart nv-hostengine"
        return None

    def stop(self) -> bool:
        """Ask the process to end, and return whether it has. Call it again if not."""
        self._child.terminate()
        self._reader.join(0.5)
        return not self._reader.is_alive()
