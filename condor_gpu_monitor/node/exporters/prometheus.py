"""A Prometheus collector that reads the snapshot at each scrape."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.node.exporters import names_condor, names_dcgm, names_gpud
from condor_gpu_monitor.node.exporters.series import Family, Value, valid_text
from condor_gpu_monitor.node.snapshot import Snapshot, is_current, read_snapshot

NAME_SETS: dict[str, Callable[[Snapshot, float], Iterable[Value]]] = {
    "condor": names_condor.values,
    "dcgm": names_dcgm.values,
    "dcgm-once": names_dcgm.values_once,
    "gpud": names_gpud.values,
}

_UP = Family("condor_gpu_monitor_up", "1 while the monitor's readings are current")
_UPDATED = Family("condor_gpu_monitor_last_update_timestamp_seconds", "When the monitor last wrote")
_INFO = Family("condor_gpu_monitor_info", "The monitor's release and mode")
_PAUSED = Family("condor_gpu_monitor_paused", "1 while the monitor has let go of the driver")
_SOURCE_UP = Family("condor_gpu_monitor_source_up", "1 while a source that this node has is working")
_PROBLEM = Family("condor_gpu_monitor_problem", "Something that the monitor can't do now")
_ERRORS = Family("condor_gpu_monitor_internal_errors", "Faults in the monitor's own code", kind="counter")
_LAST_ERROR = Family("condor_gpu_monitor_last_internal_error_timestamp_seconds", "When the latest came")


class SnapshotCollector(Collector):
    """Turns the snapshot into metrics. `problem` says why the last collection had no readings, if so."""

    def __init__(self, state_dir: str, name_sets: Sequence[str]) -> None:
        self._state_dir, self._name_sets = state_dir, name_sets
        self.problem: str | None = None

    def collect(self) -> list[Metric]:
        try:
            return _group(self._values(read_snapshot(self._state_dir), time.time()))
        except UserError as error:
            self.problem = str(error)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            self.problem = f"the snapshot in {self._state_dir} is damaged: {error!r}"
        return _group([Value(_UP, {}, 0)])

    def _values(self, snapshot: Snapshot, now: float) -> Iterator[Value]:
        current = is_current(snapshot["time"], now)
        yield Value(_UP, {}, current)
        yield Value(_UPDATED, {}, snapshot["time"])
        if not current:
            age = now - snapshot["time"]
            when = f"{age:.0f} s old" if age > 0 else f"dated {-age:.0f} s ahead"
            self.problem = f"the monitor is silent: its snapshot in {self._state_dir} is {when}"
            return
        about = {"version": snapshot["program_version"], "mode": snapshot["mode"], "host": snapshot["host"]}
        yield Value(_INFO, about, 1)
        yield Value(_PAUSED, {}, snapshot["paused"])
        for name, source in snapshot["sources"].items():
            if source["health"] != "absent":
                yield Value(_SOURCE_UP, {"source": name}, source["health"] == "ok")
        for subject in snapshot["problems"]:
            yield Value(_PROBLEM, {"subject": subject}, 1)
        if errors := snapshot.get("internal_errors"):
            yield Value(_ERRORS, {}, errors["count"])
            yield Value(_LAST_ERROR, {}, errors["time"])
        for name in self._name_sets:
            yield from NAME_SETS[name](snapshot, now)
        self.problem = None


def _group(values: Iterable[Value]) -> list[Metric]:
    metrics: dict[str, Metric] = {}
    seen = set()
    for family, raw_labels, number in values:
        if number is None or not math.isfinite(number):
            continue
        labels = {name: valid_text(text) for name, text in raw_labels.items() if text not in (None, "")}
        # Compute instances of one GPU instance have the same labels in dcgm-exporter's names.
        key = (family.name, *labels.items())
        if key in seen:
            continue
        seen.add(key)
        if family.name not in metrics:
            metrics[family.name] = Metric(family.name, family.help, family.kind)
        name = f"{family.name}_total" if family.kind == "counter" else family.name
        metrics[family.name].add_sample(name, labels, round(float(number) * family.factor, 6))
    return list(metrics.values())
