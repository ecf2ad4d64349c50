"""The questions that `samples` asks of the store, with answers in each metric's own unit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.node.snapshot import JobEntry, RunEntry
from condor_gpu_monitor.node.store.entries import short_name
from condor_gpu_monitor.node.store.history import END_OF_TIME, NodeHistory, StoredDevice, StoredSeries
from condor_gpu_monitor.node.store.rows import MS, SERIES, TIME, VALUES, Row, figures
from condor_gpu_monitor.node.store.schema import COUNTERS, HOURS, SAMPLES, SCALES, Tier, period_end


class SampleLine(NamedTuple):
    time: float  # when its last sample ended
    seconds: float
    series: StoredSeries
    values: list[float | None]


class Summary(NamedTuple):
    device: StoredDevice
    metric: str
    latest: float | None = None
    latest_time: float | None = None
    mean: float | None = None
    peak: float | None = None
    measured_seconds: float = 0.0


def _order(device: StoredDevice) -> tuple[float, int, str]:
    index = float("inf") if device["index"] is None else device["index"]
    return index, -1 if device["instance_id"] is None else device["instance_id"], device["id"]


def _names_device(text: str, device: StoredDevice) -> bool:
    """Whether `text` names the device. A GPU's name also selects its slices."""
    names = [short_name(device), device["index"], device["pci_address"], *device["condor_ids"]]
    uuids = [str(uuid).lower() for uuid in (device["id"], device["parent_id"]) if uuid]
    text = text.lower()
    return text in (str(name).lower() for name in names if name is not None) or any(
        uuid == text or (len(text) >= len("gpu-12345678") and uuid.startswith(text)) for uuid in uuids
    )


def _names_job(text: str, job: JobEntry) -> bool:
    return text in (job["job_id"], job["global_job_id"], job["job_id"].partition(".")[0])


class SampleSelection:
    """The stored samples of some devices and jobs over a range of time."""

    def __init__(
        self, history: NodeHistory, after: int, until: int, gpus: Sequence[str], jobs: Sequence[str]
    ) -> None:
        self._history, self._gpus, self.jobs = history, gpus, jobs
        known = list(history.devices().values())
        for text in gpus:
            if not any(_names_device(text, device) for device in known):
                names = dict.fromkeys(short_name(device) for device in sorted(known, key=_order))
                raise UserError(f"the store has no GPU {text!r}; it has {', '.join(names) or 'none'}")
        self._named = [device for device in known if gpus and self._wants_device(device)]
        self.asked = after, until
        self.after, self.until = history.widen(*self.asked)
        self._series = {
            number: series
            for job in jobs or [""]
            for number, series in history.series(self.after, self.until, job).items()
            if self._wants_device(series.device) and self._wants_jobs(series.jobs)
        }
        # Only these hold rows. Whole hours of them are read from the coarsest tier, which is quickest.
        self._first = min((series.first for series in self._series.values()), default=END_OF_TIME)
        self._last = max((series.last for series in self._series.values()), default=0)
        self._range = (
            max(self.after, period_end(self._first, HOURS.period) - HOURS.period),
            min(self.until, period_end(self._last, HOURS.period)),
        )

    @property
    def length(self) -> int:
        """The part of the range that lies between the first sample and the last."""
        return min(self.until, self._last) - max(self.after, self._first)

    @property
    def shared(self) -> bool:
        """Whether a job that was not asked for was on a selected device too."""
        held = (job for series in self._series.values() for job in series.jobs)
        return bool(self.jobs) and not all(self._wants_jobs([job]) for job in held)

    def lines(self, step: Tier, metrics: Sequence[str], *, peaks: bool = False) -> Iterator[SampleLine]:
        scales, end = [SCALES[metric] for metric in metrics], VALUES + len(metrics)
        order = {number: _order(series.device) for number, series in self._series.items()}
        found = self._history.rows(step, metrics, *self._range, self._series, values_only=not peaks)
        by_time = groupby(found, itemgetter(TIME))
        for row in (row for _, rows in by_time for row in sorted(rows, key=lambda row: order[row[SERIES]])):
            stored = row[VALUES:end]
            if peaks:
                stored = [v if v is None or p is None or p < v else p for v, p in zip(stored, row[end:])]
            values = [v if v is None or scale == 1 else v / scale for v, scale in zip(stored, scales)]
            yield SampleLine(row[TIME] / 1000, row[MS] / 1000, self._series[row[SERIES]], values)

    def summaries(self, metrics: Sequence[str]) -> list[Summary]:
        by_device = self._by_device(self._history.rows(HOURS, metrics, *self._range, self._series))
        devices = {device["id"]: device for device in self._named if not self.jobs}
        devices.update({name: self._series[rows[-1][SERIES]].device for name, rows in by_device.items()})
        finest: dict[int, dict[str, list[Row]]] = {}
        found = []
        for device in sorted(devices.values(), key=_order):
            rows = by_device.get(device["id"])
            totals = figures(rows, metrics) if rows else [None] * len(metrics)
            for position, (metric, figure) in enumerate(zip(metrics, totals)):
                scale = SCALES[metric]
                if not rows or not figure:
                    found.append(Summary(device, metric))
                    continue
                # An hour's row has its mean, so look within that hour for the last value.
                last = _last_with(rows, position, rows[-1])
                hour = period_end(last[TIME], HOURS.period)
                if hour not in finest:
                    within = max(self.after, hour - HOURS.period), min(self.until, hour)
                    finest[hour] = self._by_device(
                        self._history.rows(SAMPLES, metrics, *within, self._series)
                    )
                last = _last_with(finest[hour].get(device["id"], []), position, last)
                mean = None if metric in COUNTERS else round(figure.value) / scale
                latest = last[VALUES + position] / scale, last[TIME] / 1000
                found.append(Summary(device, metric, *latest, mean, figure.peak / scale, figure.ms / 1000))
        return found

    def runs(self) -> list[RunEntry]:
        ids = {device["id"] for device in self._named}
        return [
            run
            for run in self._history.runs(*self.asked)
            if self._wants_jobs([run]) and (not self._gpus or ids.intersection(run["device_ids"]))
        ]

    def _by_device(self, rows: Iterable[Row]) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in rows:
            groups.setdefault(self._series[row[SERIES]].device["id"], []).append(row)
        return groups

    def _wants_device(self, device: StoredDevice) -> bool:
        return not self._gpus or any(_names_device(text, device) for text in self._gpus)

    def _wants_jobs(self, jobs: Sequence[JobEntry]) -> bool:
        return not self.jobs or any(_names_job(text, job) for text in self.jobs for job in jobs)


def _last_with(rows: Sequence[Row], position: int, otherwise: Row) -> Row:
    return next((row for row in reversed(rows) if row[VALUES + position] is not None), otherwise)
