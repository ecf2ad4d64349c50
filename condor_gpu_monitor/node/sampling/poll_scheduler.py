"""Decides which board of one driver to read next, and how deeply. It does no I/O and reads no clock.

Our calls hold a lock that jobs need, so they get an allowance of the driver's time. Beyond it, a board
gets only what its figures can't do without: a look at its memory, which nothing replays, a reading before
the driver's ring of samples turns over, and one at each run's start and end.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum, auto
from operator import attrgetter

from condor_gpu_monitor.node.sampling.pace import SLOWEST_POLL
from condor_gpu_monitor.node.sampling.states import (
    SET_ASIDE_AFTER,
    BoardEvent,
    BoardState,
    board_after,
    call_timeout,
)

_ALLOWED_PART, _MOST_SAVED, _MOST_OWED = 0.25, 2.0, 0.25
_LOOKS_PART = 0.35  # of the driver's time, at most, for looks at memory beyond the allowance
# An allocation that is held for 2 s must be seen.
_SHORTEST_LOOK_GAP, _LONGEST_LOOK_GAP = 0.5, 1.8
_LONG_READING = 0.1
# The ring holds 12 s.
_LONGEST_READ_GAP, _LONGEST_THOROUGH_GAP = 8.0, 30.0
# Jobs start and end together, and their boards then queue for seconds.
_LONGEST_READ_GAP_AT_AN_EDGE = 5.0
_LIST_EVERY, _RETRY_LIST_EVERY = 10.0, 4.0
# A reading that starts this long after a call got stuck, and ends, shows that the call holds no lock.
_OVERTAKING_AFTER = 3.0
_NEVER = float("-inf")


class PollTask(IntEnum):
    LIST = auto()  # the source's boards
    MEMORY = auto()
    LOOK = auto()  # and read it, if it has news
    READ = auto()
    THOROUGH = auto()


class BoardSchedule:
    """What is wanted of one board, and when it was last read."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.state = BoardState.STARTING
        self.is_slow = False
        self.wants_look = self.wants_thorough = self.urgent = False
        self.began: float | None = None  # its present task
        self.is_awaited = False  # that task is urgent
        self.call_began = _NEVER  # the present call of that task, once it has been set aside
        self.looked_at = self.read_at = self.thorough_at = _NEVER
        self.look_costs = (0.0, 0.0)

    def move(self, event: BoardEvent) -> None:
        self.state = board_after(self.state, event)
        self.is_slow = self.state is BoardState.SLOW


_precedence = attrgetter("is_slow", "read_at")


def _longest_unseen(schedules: Iterable[BoardSchedule], before: float) -> BoardSchedule | None:
    due = [schedule for schedule in schedules if _NEVER < schedule.looked_at < before]
    return min(due, key=lambda schedule: schedule.looked_at, default=None)


class PollScheduler:
    def __init__(self, name: str) -> None:
        self.listing = BoardSchedule(name)
        self.schedules: dict[str, BoardSchedule] = {}
        self.over_budget = False  # the allowance has run out
        self.aside: list[BoardSchedule] = []
        self._list_due = _NEVER
        self._allowance, self._allowance_at = _MOST_SAVED, _NEVER
        self._costs = {PollTask.READ: 0.0, PollTask.THOROUGH: 0.0}  # the seconds that the last of each took
        self._last_answered = self._last_read = _NEVER  # when the latest tasks that have ended began

    @property
    def settled(self) -> bool:
        """The source and each of its boards have answered, or are hung."""
        return all(
            schedule.state is not BoardState.STARTING for schedule in (self.listing, *self.schedules.values())
        )

    def note_listed(self, boards: Iterable[str] | None, now: float) -> None:
        """Record the source's list of boards. None means that it failed, and leaves them as they were."""
        self._list_due = now + (_RETRY_LIST_EVERY if boards is None else _LIST_EVERY)
        if boards is not None:
            self.schedules = {name: self.schedules.get(name) or BoardSchedule(name) for name in boards}

    def take(self, now: float) -> tuple[BoardSchedule, PollTask] | None:
        """Return the next task, which counts as begun. None if all that is wanted is done or must wait."""
        if self.aside and self._is_jammed(now):
            return None
        if now >= self._list_due and self.listing.began is None:
            self.listing.began = now
            return self.listing, PollTask.LIST
        if not self.schedules:
            return None
        self._spend(0.0, now)
        self.over_budget = self._allowance < max(self._costs.values())
        free = sorted(
            [schedule for schedule in self.schedules.values() if schedule.began is None], key=_precedence
        )
        chosen = self._choose_needed(free, now) if self.over_budget else self._choose_wanted(free, now)
        if chosen and (cost := self._costs.get(chosen[1], 0.0)) > _LONG_READING:
            chosen = self._look_that_cannot_wait(free, cost, now) or chosen
        if chosen:
            schedule, task = chosen
            schedule.began, schedule.wants_look = now, False
            schedule.is_awaited = schedule.urgent and task is PollTask.THOROUGH
            if task is PollTask.THOROUGH:
                schedule.wants_thorough = schedule.urgent = False
        return chosen

    def finish(self, schedule: BoardSchedule, task: PollTask, now: float) -> None:
        """Record that a task has ended. Pass READ for a LOOK that found news."""
        began, late = schedule.began, schedule in self.aside
        assert began is not None
        self._spend(now - began, now)
        schedule.began, schedule.looked_at = None, began
        if late:
            schedule.move(BoardEvent.ANSWERED_LATE)
            self.aside.remove(schedule)
        elif schedule.state is not BoardState.PROMPT:
            schedule.move(BoardEvent.ANSWERED)
        if task is not PollTask.LIST:
            self._last_answered = max(self._last_answered, began)
        if task is PollTask.MEMORY:
            schedule.look_costs = schedule.look_costs[1], now - began
        elif task in (PollTask.READ, PollTask.THOROUGH):
            schedule.read_at, self._last_read = began, max(self._last_read, began)
            if not late:
                self._costs[task] = min(now - began, _MOST_SAVED / 2)
            if task is PollTask.THOROUGH:
                schedule.thorough_at = began

    def set_aside(self, schedule: BoardSchedule, call_began: float) -> None:
        schedule.move(BoardEvent.SET_ASIDE)
        schedule.call_began = call_began
        self.aside.append(schedule)

    def mark_hung(self, now: float) -> bool:
        """Mark each board whose present call is overdue as hung. True if the whole driver is hung."""
        all_hung = False
        for schedule in self.aside:
            overtaken = self._is_overtaken(schedule)
            if now - schedule.call_began > call_timeout(schedule.state, overtaken):
                schedule.move(BoardEvent.OVERDUE)
                all_hung |= not overtaken
        return all_hung

    def _is_overtaken(self, schedule: BoardSchedule) -> bool:
        return self._last_read > schedule.call_began + _OVERTAKING_AFTER

    def _is_jammed(self, now: float) -> bool:
        """Whether to wait before the next task. Calls that are stuck on one lock double the wait each."""
        stuck = [schedule.call_began for schedule in self.aside if schedule.call_began > self._last_answered]
        return bool(stuck) and now - max(stuck) < SET_ASIDE_AFTER * 2 ** (len(stuck) - 1)

    def _spend(self, seconds: float, now: float) -> None:
        earned = (now - self._allowance_at) * _ALLOWED_PART
        self._allowance = max(min(self._allowance + earned, _MOST_SAVED) - seconds, -_MOST_OWED)
        self._allowance_at = now

    def _choose_wanted(self, free: list[BoardSchedule], now: float) -> tuple[BoardSchedule, PollTask] | None:
        for schedule in free:
            if schedule.urgent:
                return schedule, PollTask.THOROUGH
        for schedule in free:
            if schedule.wants_thorough or schedule.state is BoardState.STARTING:
                return schedule, PollTask.THOROUGH
            if schedule.wants_look:
                return schedule, PollTask.READ if self.aside and self._needs_overtaking(
                    now
                ) else PollTask.LOOK
        return None

    def _choose_needed(self, free: list[BoardSchedule], now: float) -> tuple[BoardSchedule, PollTask] | None:
        # A look that is put off waits for the next poll.
        looked_before = now - (max(self._look_gap(), _LONGEST_LOOK_GAP) - SLOWEST_POLL)
        if due := _longest_unseen([schedule for schedule in free if schedule.wants_look], looked_before):
            return due, PollTask.READ if self._needs_overtaking(now) else PollTask.MEMORY
        overdue = [
            schedule
            for schedule in free
            if now - schedule.read_at
            > (_LONGEST_READ_GAP_AT_AN_EDGE if schedule.urgent else _LONGEST_READ_GAP)
        ]
        if overdue:
            return overdue[0], PollTask.THOROUGH if self._may_be_thorough(
                overdue, free, now
            ) else PollTask.READ
        return next(((schedule, PollTask.THOROUGH) for schedule in free if schedule.urgent), None)

    def _may_be_thorough(self, overdue: list[BoardSchedule], free: list[BoardSchedule], now: float) -> bool:
        """Whether the first of `overdue` may be read thoroughly, without another's ring turning over."""
        schedule = overdue[0]
        if schedule.state is BoardState.STARTING or (schedule.urgent and len(overdue) == 1):
            return True
        is_next = schedule.thorough_at == min(other.thorough_at for other in free)
        recent = sum(now - other.thorough_at < _LONGEST_READ_GAP for other in free)
        return is_next and now - schedule.thorough_at > _LONGEST_THOROUGH_GAP and recent < len(free) / 4

    def _look_that_cannot_wait(
        self, free: list[BoardSchedule], seconds: float, now: float
    ) -> tuple[BoardSchedule, PollTask] | None:
        looked_before = now - max(self._look_gap(), _LONGEST_LOOK_GAP - seconds)
        due = _longest_unseen(free, looked_before)
        return (due, PollTask.MEMORY) if due else None

    def _look_gap(self) -> float:
        # One costly look is a change of memory. Only a run of them slows the looks down.
        return max(
            _SHORTEST_LOOK_GAP,
            sum([min(schedule.look_costs) for schedule in self.schedules.values()]) / _LOOKS_PART,
        )

    def _needs_overtaking(self, now: float) -> bool:
        """Whether another board must be read, to tell a hung board from a stalled driver."""
        return any(now - s.call_began > _OVERTAKING_AFTER and not self._is_overtaken(s) for s in self.aside)
