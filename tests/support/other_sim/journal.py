"""Reads the journal that tests/support/nvidia.py describes. It runs in pools too, so it stands alone."""

from collections import defaultdict
from dataclasses import dataclass

FOREVER = float("inf")


@dataclass
class Stretch:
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
        self.stretches = defaultdict(list)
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
                self._load(self.stretches[int(cells[0])], *map(float, cells[1].split()))
        return self

    @staticmethod
    def _load(stretches, time, pid, kind, busy, sm, memory, _managed):
        for stretch in stretches:
            if stretch.pid == pid:
                stretch.end = min(stretch.end, time)
        if kind >= 0:
            stretches.append(Stretch(int(pid), time, FOREVER, busy, sm, memory))

    def busy_seconds(self, number, start, end, what="busy", pid=None):
        own = [stretch for stretch in self.stretches[number] if pid in (None, stretch.pid)]
        return sum(getattr(stretch, what) * stretch.seconds(start, end) for stretch in own)

    def running(self, number, time):
        return [stretch for stretch in self.stretches[number] if stretch.start <= time < stretch.end]
