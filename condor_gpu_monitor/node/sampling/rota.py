"""Which board of one driver to read next, and how deeply. It does no I/O and reads no clock.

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
    patience,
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


class Task(IntEnum):
    LIST = auto()  # the source's boards
    MEMORY = auto()
    LOOK = auto()  # and read it, if it has news
    READ = auto()
    THOROUGH = auto()


class Seat:
    """A board's place in the rota."""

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


def _longest_unseen(seats: Iterable[Seat], before: float) -> Seat | None:
    due = [seat for seat in seats if _NEVER < seat.looked_at < before]
    return min(due, key=lambda seat: seat.looked_at, default=None)


class Rota:
    def __init__(self, name: str) -> None:
        self.listing = Seat(name)
        self.seats: dict[str, Seat] = {}
        self.strained = False  # the allowance has run out
        self.aside: list[Seat] = []
        self._list_due = _NEVER
        self._allowance, self._allowance_at = _MOST_SAVED, _NEVER
        self._costs = {Task.READ: 0.0, Task.THOROUGH: 0.0}  # the seconds that the last of each took
        self._last_answered = self._last_read = _NEVER  # when the latest tasks that have ended began

    @property
    def settled(self) -> bool:
        """The source and each of its boards have answered, or are hung."""
        return all(seat.state is not BoardState.STARTING for seat in (self.listing, *self.seats.values()))

    def note_listed(self, boards: Iterable[str] | None, now: float) -> None:
        """`boards` is None if the source failed, which leaves them as they were."""
        self._list_due = now + (_RETRY_LIST_EVERY if boards is None else _LIST_EVERY)
        if boards is not None:
            self.seats = {name: self.seats.get(name) or Seat(name) for name in boards}

    def take(self, now: float) -> tuple[Seat, Task] | None:
        """The next thing to do, which counts as begun. None if all that is wanted is done or must wait."""
        if self.aside and self._is_jammed(now):
            return None
        if now >= self._list_due and self.listing.began is None:
            self.listing.began = now
            return self.listing, Task.LIST
        if not self.seats:
            return None
        self._spend(0.0, now)
        self.strained = self._allowance < max(self._costs.values())
        free = sorted([seat for seat in self.seats.values() if seat.began is None], key=_precedence)
        chosen = self._choose_needed(free, now) if self.strained else self._choose_wanted(free, now)
        if chosen and (cost := self._costs.get(chosen[1], 0.0)) > _LONG_READING:
            chosen = self._look_that_cannot_wait(free, cost, now) or chosen
        if chosen:
            seat, task = chosen
            seat.began, seat.wants_look = now, False
            seat.is_awaited = seat.urgent and task is Task.THOROUGH
            if task is Task.THOROUGH:
                seat.wants_thorough = seat.urgent = False
        return chosen

    def finish(self, seat: Seat, task: Task, now: float) -> None:
        """A LOOK that found news is finished as a READ."""
        began, late = seat.began, seat in self.aside
        assert began is not None
        self._spend(now - began, now)
        seat.began, seat.looked_at = None, began
        if late:
            seat.move(BoardEvent.ANSWERED_LATE)
            self.aside.remove(seat)
        elif seat.state is not BoardState.PROMPT:
            seat.move(BoardEvent.ANSWERED)
        if task is not Task.LIST:
            self._last_answered = max(self._last_answered, began)
        if task is Task.MEMORY:
            seat.look_costs = seat.look_costs[1], now - began
        elif task in (Task.READ, Task.THOROUGH):
            seat.read_at, self._last_read = began, max(self._last_read, began)
            if not late:
                self._costs[task] = min(now - began, _MOST_SAVED / 2)
            if task is Task.THOROUGH:
                seat.thorough_at = began

    def set_aside(self, seat: Seat, call_began: float) -> None:
        seat.move(BoardEvent.SET_ASIDE)
        seat.call_began = call_began
        self.aside.append(seat)

    def judge(self, now: float) -> bool:
        """Mark those as hung whose present call is overdue. True if the whole driver is hung."""
        all_hung = False
        for seat in self.aside:
            overtaken = self._is_overtaken(seat)
            if now - seat.call_began > patience(seat.state, overtaken):
                seat.move(BoardEvent.OVERDUE)
                all_hung |= not overtaken
        return all_hung

    def _is_overtaken(self, seat: Seat) -> bool:
        return self._last_read > seat.call_began + _OVERTAKING_AFTER

    def _is_jammed(self, now: float) -> bool:
        """Behind one lock, more threads would only queue. So each next one waits twice as long."""
        stuck = [seat.call_began for seat in self.aside if seat.call_began > self._last_answered]
        return bool(stuck) and now - max(stuck) < SET_ASIDE_AFTER * 2 ** (len(stuck) - 1)

    def _spend(self, seconds: float, now: float) -> None:
        earned = (now - self._allowance_at) * _ALLOWED_PART
        self._allowance = max(min(self._allowance + earned, _MOST_SAVED) - seconds, -_MOST_OWED)
        self._allowance_at = now

    def _choose_wanted(self, free: list[Seat], now: float) -> tuple[Seat, Task] | None:
        for seat in free:
            if seat.urgent:
                return seat, Task.THOROUGH
        for seat in free:
            if seat.wants_thorough or seat.state is BoardState.STARTING:
                return seat, Task.THOROUGH
            if seat.wants_look:
                return seat, Task.READ if self.aside and self._needs_overtaking(now) else Task.LOOK
        return None

    def _choose_needed(self, free: list[Seat], now: float) -> tuple[Seat, Task] | None:
        # A look that is put off waits for the next poll.
        looked_before = now - (max(self._look_gap(), _LONGEST_LOOK_GAP) - SLOWEST_POLL)
        if due := _longest_unseen([seat for seat in free if seat.wants_look], looked_before):
            return due, Task.READ if self._needs_overtaking(now) else Task.MEMORY
        overdue = [
            seat
            for seat in free
            if now - seat.read_at > (_LONGEST_READ_GAP_AT_AN_EDGE if seat.urgent else _LONGEST_READ_GAP)
        ]
        if overdue:
            return overdue[0], Task.THOROUGH if self._may_be_thorough(overdue, free, now) else Task.READ
        return next(((seat, Task.THOROUGH) for seat in free if seat.urgent), None)

    def _may_be_thorough(self, overdue: list[Seat], free: list[Seat], now: float) -> bool:
        """For the first of `overdue`. Many such readings in a row would let the last one's ring turn over."""
        seat = overdue[0]
        if seat.state is BoardState.STARTING or (seat.urgent and len(overdue) == 1):
            return True
        is_next = seat.thorough_at == min(other.thorough_at for other in free)
        recent = sum(now - other.thorough_at < _LONGEST_READ_GAP for other in free)
        return is_next and now - seat.thorough_at > _LONGEST_THOROUGH_GAP and recent < len(free) / 4

    def _look_that_cannot_wait(
        self, free: list[Seat], seconds: float, now: float
    ) -> tuple[Seat, Task] | None:
        looked_before = now - max(self._look_gap(), _LONGEST_LOOK_GAP - seconds)
        due = _longest_unseen(free, looked_before)
        return (due, Task.MEMORY) if due else None

    def _look_gap(self) -> float:
        # One costly look is a change of memory. Only a run of them slows the looks down.
        return max(
            _SHORTEST_LOOK_GAP, sum([min(seat.look_costs) for seat in self.seats.values()]) / _LOOKS_PART
        )

    def _needs_overtaking(self, now: float) -> bool:
        """A mere look may not need the lock, so only a reading tells a hung board from a stalled driver."""
        return any(now - s.call_began > _OVERTAKING_AFTER and not self._is_overtaken(s) for s in self.aside)
