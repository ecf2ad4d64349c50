"""Limits on how often something is done: exponential backoff, and a token bucket."""

from __future__ import annotations


class Backoff:
    """Gives `first` seconds after one failure, and twice as long after each next, up to `longest`."""

    def __init__(self, first: float, longest: float) -> None:
        self.wait = 0.0  # until the first failure
        self._first, self._longest = first, longest

    def failed(self) -> float:
        """Count one more failure in a row, and return the seconds to wait."""
        self.wait = min(max(2 * self.wait, self._first), self._longest)
        return self.wait

    def reset(self) -> None:
        self.wait = 0.0


class TokenBucket:
    """Allows `burst` events at once, then one for each `refill_seconds`. Times are in seconds."""

    def __init__(self, burst: float, refill_seconds: float) -> None:
        self._burst, self._refill_seconds = burst, refill_seconds
        self._left, self._then = burst, 0.0

    def left(self, now: float) -> float:
        """How many events it allows now, as a fraction."""
        self._left = min(self._burst, self._left + (now - self._then) / self._refill_seconds)
        self._then = now
        return self._left

    def take(self, now: float) -> bool:
        """Spend one event, if there is one to spend."""
        if self.left(now) < 1:
            return False
        self._left -= 1
        return True

    def wait(self, now: float) -> float:
        """The seconds until it allows one more event; 0 if it does now."""
        return max(0.0, 1 - self.left(now)) * self._refill_seconds
