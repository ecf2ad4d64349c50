"""Reads `GPUsTimelineUsage`, and believes it only if it is whole and agrees with the ad's other figures."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from condor_gpu_monitor.common.attributes.declared import TIMELINE
from condor_gpu_monitor.common.attributes.reading import Detail, Figures, number, read, within
from condor_gpu_monitor.common.attributes.timeline import (
    DIGITS,
    FULL,
    MISSING,
    VERSION,
    checksum,
    memory_unit,
)
from condor_gpu_monitor.common.model import MOST_STEPS

ATTRIBUTE = TIMELINE.key
_ADSTASH_CUTS_AT = 256
_TIME, _STEPS = r"(\d{1,10}\.\d\d)", rf"([^,]{{0,{3 * MOST_STEPS}}})"
_HEAD = rf"{VERSION},{_TIME},{_TIME},([1-9]\d{{0,8}}),([1-9]\d{{0,3}}),(\d{{1,9}})"
_FORM = re.compile(rf"{_HEAD},{_STEPS},{_STEPS},{_STEPS},(\w{{8}})", re.ASCII)
_PARTS = {MISSING * 2: None, **{DIGITS[value >> 6] + DIGITS[value & 63]: value for value in range(FULL + 1)}}
_in_twos, _in_threes = re.compile("..?").findall, re.compile(".{1,3}").findall


class BadTimeline(ValueError):
    """A timeline is damaged or contradicts its ad.

    The message follows words such as "the timeline", and quotes nothing from the ad.
    """


class Step(NamedTuple):
    start: float  # Unix time, by the execute node's clock
    seconds: float
    average: float | None  # summed over the GPUs; None where it wasn't measured
    memory: int | None  # the peak on the fullest GPU, in MiB; None where it wasn't seen


class Timeline(NamedTuple):
    """A run's decoded timeline.

    Its steps follow each other with no gap, and one that was partly measured is split in two.
    """

    gpus: int
    width: int  # the seconds of a whole step
    steps: list[Step]  # never empty

    @property
    def start(self) -> float:
        return self.steps[0].start

    @property
    def seconds(self) -> float:
        """The timeline's length in seconds, suspensions and gaps included."""
        return self.steps[-1].start + self.steps[-1].seconds - self.start


def timeline_of(ad: dict[str, Any]) -> Timeline | None:
    """Decode and check the timeline in a job's or a slot's ad.

    The ad's names are in lower case. Returns None if it has no timeline, and raises BadTimeline.
    """
    if ad.get(ATTRIBUTE) is None:
        return None
    timeline, figures = decode(ad[ATTRIBUTE]), read(ad, Figures)
    detail = figures.detail
    if not isinstance(detail, Detail) or detail.start is None or abs(detail.start - timeline.start) > 1:
        raise BadTimeline("is of another run than its other figures")
    if not (_fits(timeline, detail, figures.memory) and _averages_to(timeline, figures, detail)):
        raise BadTimeline("does not agree with its other figures")
    return timeline


def checked_fields(text: object) -> re.Match[str]:
    """The attribute's fields after its version, if its checksum is right. Raises BadTimeline."""
    found = _FORM.fullmatch(text) if isinstance(text, str) and text.isascii() else None
    if not found or checksum(found.string[:-9]) != found[9]:
        is_cut = isinstance(text, str) and len(text) == _ADSTASH_CUTS_AT
        raise BadTimeline("was cut short, as condor_adstash does by default" if is_cut else "is damaged")
    return found


def decode(text: object) -> Timeline:
    """Decode the attribute's value, without checking it against the other figures. Raises BadTimeline."""
    found = checked_fields(text)
    start, seconds = float(found[1]), float(found[2])
    width, gpus, peak = int(found[3]), int(found[4]), int(found[5])
    count, unit = math.ceil(seconds / width), memory_unit(peak)
    try:
        averages = [_PARTS[pair] for pair in _in_twos(found[6])]
        parts = [_PARTS[pair] for pair in _in_twos(found[8])] or [None] * len(averages)
        memory = [None if digits == MISSING * 3 else _value(*digits) for digits in _in_threes(found[7])]
    except (KeyError, TypeError, ValueError):
        raise BadTimeline("is damaged") from None
    if not 0 < count == len(averages) == len(memory) == len(parts) or 0 in parts:
        raise BadTimeline("is damaged")
    steps: list[Step] = []
    for index, (use, mib, part) in enumerate(zip(averages, memory, parts)):
        step = Step(
            start + index * width,
            min(width, seconds - index * width),
            None if use is None else use * gpus / FULL,
            None if mib is None else round(mib * unit),
        )
        if use is None or part in (None, FULL):
            steps.append(step)
        else:
            next_is_whole = count > 1 and averages[1] is not None and parts[1] is None
            steps += _split_at_gap(step, part / FULL, steps[-1].average is None if steps else next_is_whole)
    return Timeline(gpus, width, steps)


def _value(high: str, middle: str, low: str) -> int:
    return DIGITS.index(high) << 12 | DIGITS.index(middle) << 6 | DIGITS.index(low)


def _split_at_gap(step: Step, measured: float, gap_first: bool) -> list[Step]:
    """Split a partly measured step into its measured part and its gap.

    Where the gap lay is not recorded, so it is put beside the gap of a neighbouring step.
    """
    first = step.seconds * (1 - measured if gap_first else measured)
    before, after = (None, step.average) if gap_first else (step.average, None)
    return [
        Step(step.start, first, before, step.memory),
        Step(step.start + first, step.seconds - first, after, step.memory),
    ]


def _fits(timeline: Timeline, detail: Detail, peak: float | None) -> bool:
    if detail.devices and not detail.cut and len(detail.devices) != timeline.gpus:
        return False
    if detail.updated is not None and timeline.start + timeline.seconds > detail.updated + 1:
        return False
    return max(step.memory or 0 for step in timeline.steps) <= (peak or 0)


def _averages_to(timeline: Timeline, figures: Figures, detail: Detail) -> bool:
    """Whether the timeline agrees with the ad's average.

    A run that began under the first release has measured seconds that its timeline lacks.
    """
    measured = busy = 0.0
    for _, seconds, use, _ in timeline.steps:
        if use is not None:
            measured, busy = measured + seconds, busy + seconds * use
    average = number(figures.average)
    if average is None:
        return not measured
    slack = 0.01 * measured + timeline.seconds / FULL + 0.05
    if detail.seconds is not None and measured > detail.seconds + slack + 1:
        return False
    lacking = max(0.0, (detail.seconds or 0) * (within(figures.coverage, 1) or 0) - measured)
    rest = average * (measured + lacking) - busy
    return -slack * timeline.gpus <= rest <= (lacking + slack) * timeline.gpus
