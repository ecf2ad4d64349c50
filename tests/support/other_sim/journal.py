"""Reads the journal that tests/support/nvidia.py describes. It runs in pools too, so it stands alone."""

from collections import defaultdict
from dataclasses import dataclass

FOREVER = float("inf")


@dataclass
class LoadInterval:
    pid: int
    start: float
    end: float
    busy: float
    sm: float
    memory: float

    def seconds(self, start, end):
        return max(0.0, min(self.end, end) - max(self.start, start))


class Journal:
    def __init__(self, path):
        self.driver = {}
        self.devices = defaultdict(dict)
        self.intervals = defaultdict(list)
        self._path = path
        self._position = 0

    def replay(self):
        with open(self._path, "rb") as file:
            file.seek(self._position)
            whole_lines = file.read().rpartition(b"\n")[0]
        self._position += len(whole_lines) + bool(whole_lines)
        for line in whole_lines.decode().splitlines():
            what, *cells = line.split("\t")
            if what == "driver":
                self.driver.update(cell.split("=", 1) for cell in cells)
            elif what == "device":
                self.devices[int(cells[0])].update(cell.split("=", 1) for cell in cells[1:])
            else:
                self._load(self.intervals[int(cells[0])], *map(float, cells[1].split()))
        return self

    @staticmethod
    def _load(intervals, time, pid, kind, busy, sm, memory, _managed):
        for interval in intervals:
            if interval.pid == pid:
                interval.end = min(interval.end, time)
        if kind >= 0:
            intervals.append(LoadInterval(int(pid), time, FOREVER, busy, sm, memory))

    def busy_seconds(self, number, start, end, what="busy", pid=None):
        own = [interval for interval in self.intervals[number] if pid in (None, interval.pid)]
        return sum(getattr(interval, what) * interval.seconds(start, end) for interval in own)

    def running(self, number, time):
        return [interval for interval in self.intervals[number] if interval.start <= time < interval.end]
