"""Polling a source, and summing what it gave."""

import math
import re

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import METRICS
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.devices.rates import Gauge
from tests.support.cache import CHECKOUT
from tests.support.cards import Cards


def spans_of(readings, metric="utilization"):
    return [span for reading in readings for span in reading.spans.get(metric, ())]


def seconds(spans, start=float("-inf"), end=float("inf")):
    return sum(max(0, min(span.end, end) - max(span.start, start)) for span in spans)


def mean(spans, start=float("-inf"), end=float("inf")):
    return sum(span.value * seconds([span], start, end) for span in spans) / seconds(spans, start, end)


def peak(readings):
    return max(reading.gauges["memory_used"] for reading in readings if "memory_used" in reading.gauges)


def assert_sound(readings, longest_read=0):
    """What holds for every source's readings, whatever the load. A reading's calls go on past its time."""
    documented = re.findall(
        r"`([a-z-]+)`", (CHECKOUT / "docs/attributes.md").read_text().partition("## Reasons")[2]
    )
    most = {"ratio": 1, "W": 10_000, "C": 200, "MiB": 2**24}
    ends = {}
    for reading in readings:
        assert set(reading.reasons) <= set(METRICS) and set(reading.reasons.values()) <= set(documented)
        values = list(reading.gauges.items())
        values += [("memory_used", process.memory or 0) for process in reading.processes or ()]
        for metric, spans in reading.spans.items():
            for span in spans:
                assert ends.get((reading.device_id, metric), -math.inf) <= span.start < span.end, (
                    metric,
                    reading,
                )
                assert span.end <= reading.time + longest_read + 0.1
                ends[reading.device_id, metric] = span.end
                values.append((metric, span.value))
        for metric, value in values:
            assert 0 <= value <= most.get(METRICS[metric].unit, 2**63), (metric, reading)


class Bench:
    """A source over simulated cards, on a clock that moves only from poll to poll."""

    def __init__(self, monkeypatch, folder, open_source, cards):
        self.cards = Cards(folder, cards, start=1000.0)
        monkeypatch.setattr(clock, "now", lambda: self.cards.time)
        monkeypatch.setattr(Gauge, "sample_a_while", lambda self, read: None)  # it sleeps on the real clock
        self.source = open_source(Settings(sysfs=str(self.cards.sysfs)))
        self.before_poll = lambda: None
        self._polls = 0

    def board(self, number):
        return next(
            board for board in self.source.boards() if board.name.endswith(self.cards.address(number))
        )

    def devices(self):
        return [device for board in self.source.boards() for device in board.devices]

    def wait(self, seconds):
        self.cards.write(self.cards.time + seconds)

    def run(self, seconds, every=0.25):
        """The readings of each unit."""
        found = {}
        for _ in range(round(seconds / every)):
            self.wait(every)
            self.before_poll()
            for number in range(len(self.cards.cards)):
                units = self.cards.units(number)
                readings = self.board(number).read(self._polls % 20 == 0)
                for unit, reading in zip(units, readings[-len(units) :]):
                    found.setdefault(unit, []).append(reading)
            self._polls += 1
        return found
