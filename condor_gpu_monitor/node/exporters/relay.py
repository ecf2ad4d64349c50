"""Sends the store's samples to a service in order, as means over fixed windows, and resumes where it stopped.

A window's points depend only on the store and the saved position, so one sent again is the same.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.node.exporters.position import Position
from condor_gpu_monitor.node.snapshot import JobEntry
from condor_gpu_monitor.node.store.history import NodeHistory, StoredDevice, StoredSeries, open_history
from condor_gpu_monitor.node.store.rows import SERIES, TIME, Row, figures
from condor_gpu_monitor.node.store.schema import SCALES, period_end

_MOST_AHEAD = 3_600_000


class Point(NamedTuple):
    device: StoredDevice
    job: JobEntry | None  # the job that had the device to itself for the whole window
    metrics: dict[str, float]


class Window(NamedTuple):
    end: int  # Unix milliseconds
    points: list[Point]


class TooLarge(Exception):
    """The destination has lowered its `windows_per_send`, and sent nothing."""


class Postponed(UserError):
    """The service has said how long to wait."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class Declined(UserError):
    """Nothing was taken: either the service has these points already, or our settings are wrong."""


class Destination(Protocol):
    name: str
    metrics: Sequence[str]
    max_age: float  # seconds, past which the service takes no point
    windows_per_send: int

    def send(self, windows: Sequence[Window]) -> str | None:
        """Send the windows, and return what the service refused for good, if anything.

        Raises UserError where they should be sent again.
        """


class Relay:
    """Sends the store's windows to one destination.

    `since` is where to begin if nothing was ever sent; by default, at the latest window.
    """

    def __init__(
        self,
        state_dir: str,
        destination: Destination,
        position: Position,
        interval: float,
        since: float | None,
        warn: Callable[[str], None],
    ) -> None:
        self._state_dir, self._destination, self._position = state_dir, destination, position
        self._interval, self._since, self._warn = round(interval * 1000), since, warn
        self.windows_sent = self.refusals = 0
        if position.destination not in (None, destination.name):
            warn(
                f"{position.path} was for {position.destination}; going on from there for {destination.name}"
            )
        if since is not None and position.sent_until is not None:
            warn(f"--since is ignored, since {position.path} says where to go on")

    def send_next(self) -> bool:
        """Send the oldest windows that are due. False if there were none."""
        now = round(time.time() * 1000)
        with open_history(self._state_dir) as history:
            if not history.latest:
                return False
            latest = min(history.latest, now)
            start = self._start(history, latest, now)
            until = latest - (latest - start) % self._interval
            windows = self._windows(history, start, until)
        if not windows:
            return False
        try:
            refusal = self._destination.send(windows)
        except TooLarge:
            return True
        except Declined as declined:
            # If the next are taken, our settings are right, and these would be declined for ever.
            with open_history(self._state_dir) as history:
                windows = self._windows(history, windows[-1].end, until)
            if not windows:
                raise
            refusal = self._destination.send(windows)
            self._warn(f"going on past an interval that may have been sent before: {declined}")
        self._position.save(windows[-1].end, self._destination.name)
        self.windows_sent += len(windows)
        if refusal:
            self.refusals += 1
            self._warn(refusal)
        return True

    def _start(self, history: NodeHistory, latest: int, now: int) -> int:
        start = self._position.sent_until
        if start is not None and start > now + _MOST_AHEAD:
            self._warn("the clock was set back by over an hour; going on from the present")
            start = latest - self._interval
        if start is None:
            start = latest - self._interval if self._since is None else min(now, round(self._since * 1000))
        oldest = max(round(now - self._destination.max_age * 1000), history.samples_kept_after)
        if start < oldest and history.series(start, oldest):
            skipped = period_end(oldest - start, self._interval)
            self._warn(f"skipping {skipped / 1000:.0f} s that are too old to send")
            start += skipped
        if start != self._position.sent_until:
            self._position.save(start, self._destination.name)
        return start

    def _windows(self, history: NodeHistory, start: int, until: int) -> list[Window]:
        def end_of(time: int) -> int:
            return start + period_end(time - start, self._interval)

        further = (self._destination.windows_per_send - 1) * self._interval
        until = min(until, end_of(history.next_sample(start)) + further)
        series = history.series(start, until)
        by_end = groupby(
            history.samples(self._destination.metrics, start, until), lambda row: end_of(row[TIME])
        )
        return [Window(end, self._points(list(rows), series)) for end, rows in by_end]

    def _points(self, rows: list[Row], series: dict[int, StoredSeries]) -> list[Point]:
        by_device: dict[str, list[Row]] = {}
        for row in rows:
            if row[SERIES] in series:
                by_device.setdefault(series[row[SERIES]].device["id"], []).append(row)
        names, points = self._destination.metrics, []
        for own in by_device.values():
            last = series[own[-1][SERIES]]
            alone = len(last.jobs) == 1 and all(series[row[SERIES]].jobs == last.jobs for row in own)
            metrics = {n: round(f.value) / SCALES[n] for n, f in zip(names, figures(own, names)) if f}
            points.append(Point(last.device, last.jobs[0] if alone else None, metrics))
        return points
