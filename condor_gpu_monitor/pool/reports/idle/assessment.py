"""The rules by which a run's GPUs count as idle. `report idle`, `report job` and sweeps all use them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.timeline import DIGITS, FULL
from condor_gpu_monitor.common.model import IDLE_BELOW
from condor_gpu_monitor.pool.ads.live import is_sure
from condor_gpu_monitor.pool.allocation.runs import RunRow, own_timeline

# The columns of `runs` that `assess` reads.
ASSESSED_COLUMNS = """
    run position started ended run_seconds run_suspended run_measured run_gpus requested reason run_average
    run_sm_average idle_at_end figures_start timeline gpus surplus average sm_average
""".split()  # noqa: SIM905
UNTOUCHED = 0.01  # Below this use, a job can do without a GPU.
UNDERUSED = 0.5  # Below this use, a GPU mostly waits for work.
STARTING = 900  # seconds for which a job may be loading its data
_SHORTEST = 5  # seconds of an idle period
_RECURRING = 3  # stalls
# Work before or after the real work, such as making a context, is under this part of all of it.
_NEGLIGIBLE = 0.01
_UNSEEN_START = 0.05  # If more of a run's start is unmeasured, it may have worked then.
_STALL_DEPTH = 0.2  # A stall is at least this far below the usual use, and under half of it.
# A timeline's pairs of digits, as numbers from 0 to 1.
_VALUES = {DIGITS[value >> 6] + DIGITS[value & 63]: value / FULL for value in range(FULL + 1)}


class IdleRules(NamedTuple):
    below: float = IDLE_BELOW  # the use under which a GPU is idle
    starting: float = STARTING
    longer_than: float = 0  # seconds; shorter idleness is not listed


DEFAULT_RULES = IdleRules()


class IdleInterval(NamedTuple):
    kind: str  # slow-start, stalled or went-idle
    since: float  # Unix time, within the run's dates
    until: float
    seconds: float  # that each working GPU lost


class Assessment(NamedTuple):
    """Where a run's GPU time went. Without `is_sure`, its figures say too little for the other fields."""

    is_sure: bool
    devices: Sequence[RunRow]
    kinds: Sequence[str | None]  # how each device was idle throughout, apart from its `surplus`; or None
    working: float = 0.0  # the number of GPUs that did work
    use: float = 0.0  # of each of those, outside the idle periods
    periods: Sequence[IdleInterval] = ()
    stalls_recur: bool = False  # The `stalled` periods are then dips in the use, which may not reach idle.
    has_bad_timeline: bool = False

    @property
    def is_untouched(self) -> bool:
        return self.is_sure and self.use < UNTOUCHED

    @property
    def partly_idle(self) -> list[RunRow]:
        """The GPUs that the job asked for and left idle, while it worked on others."""
        return [it for it, kind in zip(self.devices, self.kinds) if kind == "partly-idle" and not it.surplus]


class _Step(NamedTuple):
    since: float
    seconds: float
    use: float  # per working GPU


def assess(devices: Sequence[RunRow], rules: IdleRules = DEFAULT_RULES) -> Assessment:
    """Judges one run, from its rows in `runs`, by its averages, its timeline and its idle end."""
    run, count = devices[0], len(devices)
    is_low = (run.run_average or 0) < rules.below
    if run.run_average is None or not is_sure(run.reason, run.run_measured / run.run_seconds):
        kind = None if not is_low else "doubtful" if run.requested else "not-requested"
        return Assessment(False, devices, [kind] * count)
    own = [gpu.gpus * (1 - gpu.surplus) for gpu in devices]
    uses = [(gpu.average or 0) * gpu.gpus / gpus if gpus else 0.0 for gpu, gpus in zip(devices, own)]
    # In a run that was mostly idle, a GPU that did its share of the work is under the threshold too.
    limit = min(rules.below, max(uses) / 2)
    steps = _steps(run, sum(gpus for gpus, use in zip(own, uses) if use >= limit), rules)
    periods, stalls_recur = _idle_periods(run, steps or [], rules)
    outside_periods = max(run.run_measured - sum(it.seconds for it in periods), 1)
    speed_up = run.run_measured / outside_periods if periods else 1

    run_sm = None if run.run_sm_average is None else run.run_sm_average * run.run_gpus / sum(own)
    levels = [
        speed_up * next(it for it in (gpu.sm_average, run_sm, use) if it is not None)
        for gpu, use in zip(devices, uses)
    ]
    kinds: Sequence[str | None]
    if is_low and not run.requested:
        kinds, periods = ["not-requested"] * count, []
    elif max(levels) < rules.below:
        unused = "starting" if run.run_measured < rules.starting else "never-used"
        kinds = ["barely-used" if max(uses) * speed_up >= IDLE_BELOW else unused] * count
        periods, speed_up = [], 1
    else:
        kinds = ["partly-idle" if level < min(rules.below, max(levels) / 2) else None for level in levels]
    at_work = [(gpus, use) for gpus, use, kind in zip(own, uses, kinds) if kind != "partly-idle"]
    working = sum(gpus for gpus, _ in at_work)
    use = min(sum(gpus * use for gpus, use in at_work) / working * speed_up, 1) if working else 0.0
    return Assessment(True, devices, kinds, round(working, 6), use, periods, stalls_recur, steps is None)


def _shortest_pause(run: RunRow, rules: IdleRules) -> float:
    return max(min(rules.starting, run.run_measured / 10), _SHORTEST)


def _steps(run: RunRow, working: float, rules: IdleRules) -> list[_Step] | None:
    """The measured steps of the run's timeline; none if they can't show an idle period; None if it is bad."""
    if run.timeline is None:
        return []
    if not (timeline := own_timeline(run.timeline, run.figures_start)):
        return None
    start, length, width, averages, parts = timeline.split(",")
    seconds, digits = float(length), averages[::2]
    if len(averages) != 2 * math.ceil(seconds / int(width)):
        return None
    # Decoding takes longer than all else, and the first digit of each step rules most runs out.
    values = {digit: DIGITS.find(digit) for digit in set(digits)}
    limit = max(int(rules.below * FULL) >> 6, (max(values.values(), default=0) + 1) // 2)
    low = sum(digits.count(digit) for digit, value in values.items() if 0 <= value <= limit)
    if low * int(width) < _shortest_pause(run, rules):
        return []
    # The node's clock may differ from the access point's.
    origin, steps = max(run.started, min(float(start), run.ended - seconds)), []
    for at, place in zip(range(0, math.ceil(seconds), int(width)), range(0, len(averages), 2)):
        if (use := _VALUES.get(averages[place : place + 2])) is not None:
            measured = min(int(width), seconds - at) * _VALUES.get(parts[place : place + 2], 1)
            steps += [_Step(origin + at, measured, use * run.run_gpus / working)] if measured else []
    measured, used = sum(it.seconds for it in steps), sum(it.seconds * it.use for it in steps)
    if not measured or abs(used / measured * working / run.run_gpus - (run.run_average or 0)) > 0.01:
        return None
    if steps[0].since - origin > _UNSEEN_START * seconds:
        # A step of no length at full use keeps idleness after an unseen start from counting as a slow start.
        steps.insert(0, _Step(steps[0].since, 0, 1))
    return steps


def _idle_periods(run: RunRow, steps: list[_Step], rules: IdleRules) -> tuple[list[IdleInterval], bool]:
    """The run's long idle periods in order, and whether its stalls recur."""
    periods, recur, end = [], False, None
    # Every job takes a while to load its data and to write its results.
    usual_delay = max(min(rules.starting, run.run_measured / 5), _SHORTEST)
    work = sum(step.seconds * step.use for step in steps if step.use >= rules.below)
    if work > 1 and work >= sum(step.seconds * step.use for step in steps) / 4:
        first = _steps_before_work(steps, work, rules.below) if steps[0].seconds else 0
        last = len(steps) - _steps_before_work(steps[::-1], work, rules.below)
        if first and (start := _period("slow-start", steps[:first])).seconds >= usual_delay:
            periods.append(start)
        stalls, recur = _stalls(run, steps[first:last], rules)
        periods += stalls
        end = _period("went-idle", steps[last:]) if steps[last:] else None
    # The monitor dates the idle end more exactly, but a moment's work starts its count afresh.
    idle, used = run.idle_at_end, (run.run_average or 0) * run.run_gpus * run.run_measured
    if (end.seconds if end else 0) < idle < run.run_measured - 3 and used > 1:
        figures_end = (run.figures_start or run.started) + run.run_measured + run.run_suspended
        until = min(max(end.until if end else figures_end, run.started + idle), run.ended)
        end = IdleInterval("went-idle", until - idle, until, idle)
    return [*periods, end] if end and end.seconds >= usual_delay else periods, recur


def _period(kind: str, steps: Sequence[_Step], usual: float = 0) -> IdleInterval:
    """The steps as one period. All their time is lost, or with `usual` what they fall short of that use."""
    lost = sum(step.seconds * (1 - step.use / usual if usual else 1) for step in steps)
    return IdleInterval(kind, steps[0].since, steps[-1].since + steps[-1].seconds, lost)


def _steps_before_work(steps: Sequence[_Step], work: float, below: float) -> int:
    done, count = 0.0, 0
    for number, step in enumerate(steps, 1):
        if step.use < below:
            count = number
        elif (done := done + step.seconds * step.use) > max(_NEGLIGIBLE * work, min(1.0, work / 4)):
            break
    return count


def _stalls(run: RunRow, steps: Sequence[_Step], rules: IdleRules) -> tuple[list[IdleInterval], bool]:
    """The recurring dips in the use if they cost a tenth of the run, and else its long pauses."""

    def under(limit: float) -> list[list[_Step]]:
        return [list(group) for is_low, group in groupby(steps, lambda step: step.use < limit) if is_low]

    # Half of the work was done at the usual use or above.
    ranked = sorted(steps, key=lambda step: step.use)
    done = list(accumulate(step.seconds * step.use for step in ranked))
    usual = next((step.use for step, amount in zip(ranked, done) if amount >= done[-1] / 2), 0)
    limit = max(min(usual / 2, usual - _STALL_DEPTH), rules.below if usual > 2 * rules.below else 0)
    dips = [it for it in under(limit) if it[0] is not steps[0] and it[-1] is not steps[-1]]
    stalls = [_period("stalled", dip, usual) for dip in dips]
    if len(stalls) >= _RECURRING and sum(stall.seconds for stall in stalls) >= run.run_measured / 10:
        return stalls, True
    pauses = (_period("stalled", pause) for pause in under(rules.below))
    return [pause for pause in pauses if pause.seconds >= _shortest_pause(run, rules)], False
