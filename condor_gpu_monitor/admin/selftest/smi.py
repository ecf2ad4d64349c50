"""nvidia-smi's own readings of a board, ten times a second, as a second opinion."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.host.signals import ending_with_us

_QUERY = "--query-gpu=timestamp,utilization.gpu,memory.used,power.draw"
# Samples that leave a longer hole say too little about a run.
_LONGEST_HOLE = 1.5


class SmiSample(NamedTuple):
    time: float
    percent: float | None
    mib: float | None
    watts: float | None


class SmiFigures(NamedTuple):
    """nvidia-smi's figures for an interval. What it didn't measure is None."""

    average: float | None = None
    peak: float | None = None  # over what was in use just before
    joules: float | None = None
    watts_swing: float = 0.0


class Smi:
    def __init__(self, board_id: str) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._wall_offset = clock.wall_offset()
        self._process: subprocess.Popen[bytes] | None = None
        self._absence = ""
        try:
            self._process = subprocess.Popen(
                ["nvidia-smi", f"--id={board_id}", _QUERY, "--format=csv,noheader,nounits", "-lms", "100"],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env={**os.environ, "TZ": "UTC", "LC_ALL": "C"},
                preexec_fn=ending_with_us(),
            )
        except OSError as error:
            self._absence = f"it can't be run: {error.strerror}"

    @property
    def is_starting(self) -> bool:
        is_running = self._process is not None and self._process.poll() is None
        return is_running and not os.fstat(self._output.fileno()).st_size

    def finish(self) -> tuple[list[SmiSample], str]:
        """End nvidia-smi, and return its samples, and the cause if there are none."""
        if self._process:
            # On this signal it ends in good order, and so writes what it has buffered.
            self._process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            self._process.kill()
        with self._output:
            self._output.seek(0)
            text = self._output.read().decode(errors="replace")
        samples = parse(text, self._wall_offset)
        return samples, "" if samples else self._absence or f"it gave no samples: {text.strip()[:200]!r}"


def parse(text: str, wall_offset: float) -> list[SmiSample]:
    samples = []
    # The last line is empty, or cut short.
    for line in text.split("\n")[:-1]:
        with contextlib.suppress(ValueError):
            stamp, percent, mib, watts = line.split(",")
            time = datetime.strptime(stamp, "%Y/%m/%d %H:%M:%S.%f").replace(tzinfo=timezone.utc).timestamp()
            samples.append(SmiSample(time - wall_offset, _number(percent), _number(mib), _number(watts)))
    return samples


def _number(text: str) -> float | None:
    """Parse one of nvidia-smi's values; None for "[N/A]" and its like."""
    try:
        return float(text)
    except ValueError:
        return None


def summarize(samples: Sequence[SmiSample], start: float, end: float, settled: float = 0.0) -> SmiFigures:
    """Return nvidia-smi's figures from `start` to `end`.

    The peak is taken from `settled` on: a new context may take more for an instant than it keeps.
    """
    busy = _integral([(s.time, s.percent / 100) for s in samples if s.percent is not None], start, end)
    power = [(s.time, s.watts) for s in samples if s.watts is not None]
    watts = [value for time, value in power if start <= time <= end]
    before = [s.mib for s in samples if s.mib is not None and s.time <= start]
    during = [s.mib for s in samples if s.mib is not None and max(start, settled) < s.time <= end]
    return SmiFigures(
        average=None if busy is None else busy / (end - start),
        peak=max(during) - before[-1] if before and during else None,
        joules=_integral(power, start, end),
        watts_swing=max(watts) - min(watts) if watts else 0.0,
    )


def _integral(points: Sequence[tuple[float, float]], start: float, end: float) -> float | None:
    """Integrate values that each stand for the time since the one before; None if they leave a gap."""
    if not points or points[0][0] > start or points[-1][0] < end:
        return None
    total = 0.0
    for (earlier, _), (later, value) in zip(points, points[1:]):
        seconds = min(later, end) - max(earlier, start)
        if seconds > _LONGEST_HOLE:
            return None
        total += value * max(0.0, seconds)
    return total
