"""What `dcgmi` prints, and how its rows become spans."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence

from condor_gpu_monitor.common.model import METRICS, Span

# A row is the mean over this long. At the ends of a run, up to one row's worth goes to the wrong side.
ROW_SECONDS = 0.2

# DCGM's field ids, the most needed first.
FIELDS = {
    1001: "graphics_activity",
    1002: "sm_activity",
    1003: "sm_occupancy",
    1004: "tensor_activity",
    1005: "bandwidth",
    1007: "fp32_activity",
    1008: "fp16_activity",
    1006: "fp64_activity",
    1009: "pcie_tx",
    1010: "pcie_rx",
    1011: "nvlink_tx",
    1012: "nvlink_rx",
}
# NVML's plain utilization, which goes on working when DCGM's profiler has stopped.
UTILIZATION_FIELD = 203

BLANK = "N/A"
_MOST_RATIO = 1.02
_MOST_BYTES_A_SECOND = 1e13
_WARM_UP_ROWS = 2
_UTILIZATION_LAG_SECONDS = 2.0

# A whole GPU is (UUID, None), and a MIG GPU instance (its parent's UUID, NVML's id for it).
Key = tuple[str, "int | None"]
Measured = tuple[dict[str, tuple[Span, ...]], dict[str, str]]


def parse_gpus(listing: str) -> dict[Key, str]:
    """Parse `discovery -l`, and return the name that each GPU has in dmon's rows."""
    names: dict[Key, str] = {}
    number = None
    for line in listing.splitlines():
        if first_row := re.match(r"\|\s*([0-9]{1,9})\s*\|", line):
            number = int(first_row[1])
        if (uuid := re.search(r"UUID: (GPU-[0-9a-f-]+)", line)) and number is not None:
            names[uuid[1], None] = f"GPU {number}"
            number = None
    return names


def parse_instances(hierarchy: str) -> dict[Key, str]:
    """Parse `discovery -c`, and return the name that each GPU instance has in dmon's rows."""
    names: dict[Key, str] = {}
    parent = None
    for line in hierarchy.splitlines():
        if re.match(r"\|\s*GPU ", line):
            uuid = re.search(r"GPU-[0-9a-f-]+", line)
            parent = uuid[0] if uuid else None
        instance = re.search(r"-> I [0-9]+/([0-9]{1,9})\s.*\(EntityID: ([0-9]{1,9})\)", line)
        if instance and parent:
            names[parent, int(instance[1])] = f"GPU-I {int(instance[2])}"
    return names


def parse_fields(listing: str) -> list[int]:
    """Parse `profile -l`, and return the fields to watch.

    Subgroups of one letter share hardware. DCGM would take turns among them, which at our rate leaves
    each with false zeros, so only the most needed subgroup of a letter is watched.
    """
    groups: dict[str, dict[str, set[int]]] = {}
    for letter, subgroup, field in re.findall(r"\|\s*([A-Z])\.([0-9]+)\s*\|\s*([0-9]{1,9})\s*\|", listing):
        groups.setdefault(letter, {}).setdefault(subgroup, set()).add(int(field))
    chosen: set[int] = set()
    for subgroups in groups.values():
        chosen |= max(subgroups.values(), key=lambda fields: [field in fields for field in FIELDS])
    return [field for field in FIELDS if field in chosen]


def parse_row(line: str, columns: int) -> tuple[str, list[str]] | None:
    words = line.split()
    if len(words) == columns + 2 and words[0] in ("GPU", "GPU-I"):
        return f"{words[0]} {words[1]}", words[2:]
    return None


def _value(text: str, is_ratio: bool) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    if not 0 <= value <= (_MOST_RATIO if is_ratio else _MOST_BYTES_A_SECOND):
        return None
    return min(value, 1.0) if is_ratio else value


class Rows:
    """One entity's rows, kept until they are taken. The last column is the plain utilization."""

    def __init__(self, fields: Sequence[int]) -> None:
        self._metrics = [FIELDS[field] for field in fields]
        self._rows: deque[tuple[float, Sequence[str]]] = deque(maxlen=300)
        self._suspect: list[tuple[float, Sequence[str]]] = []
        self._seen = 0
        self._taken_until = float("-inf")
        self._reasons = dict.fromkeys(FIELDS.values(), "no-counters")
        self._reasons.update(dict.fromkeys(self._metrics, "not-measured"))
        self.blank = False
        self.profiler_stopped = False
        self.last_time: float | None = None

    def add(self, time: float, values: Sequence[str]) -> None:
        self._seen += 1
        self.last_time = time
        if self._seen <= _WARM_UP_ROWS:
            return
        self.blank = all(value == BLANK for value in values[:-1])
        if _value(values[0], is_ratio=True):
            self.profiler_stopped = False
        elif not self.blank and (_value(values[-1], is_ratio=False) or 0) >= 50:
            # A stopped profiler gives zeros. So does a working one while the plain figure lags: wait to see.
            self._suspect.append((time, values))
            if time - self._suspect[0][0] < _UTILIZATION_LAG_SECONDS:
                return
            self.profiler_stopped = True
        if self.profiler_stopped:
            self._rows.append((time, ["stopped"] * len(values)))
        else:
            self._rows.extend([*self._suspect, (time, values)])
        self._suspect.clear()

    def take(self) -> Measured:
        spans: dict[str, list[Span]] = {}
        bad = set()
        for end, (_, values) in zip(self._ends(), self._rows):
            follows_on = end - self._taken_until < 2.5 * ROW_SECONDS
            start = self._taken_until if follows_on else end - ROW_SECONDS
            if end <= start:
                continue
            self._taken_until = end
            for metric, text in zip(self._metrics, values):
                value = _value(text, METRICS[metric].unit == "ratio")
                if value is not None:
                    _extend(spans.setdefault(metric, []), Span(start, end, value))
                    self._reasons.pop(metric, None)
                elif text == BLANK:
                    self._reasons[metric] = "no-counters"
                else:
                    self._reasons[metric] = "bad-values"
                    bad.add(metric)
        self._rows.clear()
        reasons = {**self._reasons, **dict.fromkeys(bad, "bad-values")}
        return {metric: tuple(found) for metric, found in spans.items()}, reasons

    def _ends(self) -> list[float]:
        """Estimate when each row ended. A row is half a period old, and older if it waited in the pipe."""
        ends, latest = [], float("inf")
        for time, _ in reversed(self._rows):
            latest = min(time - ROW_SECONDS / 2, latest - ROW_SECONDS)
            ends.append(latest)
        return ends[::-1]


def _extend(spans: list[Span], span: Span) -> None:
    if spans and spans[-1].end == span.start and spans[-1].value == span.value:
        spans[-1] = spans[-1]._replace(end=span.end)
    else:
        spans.append(span)
