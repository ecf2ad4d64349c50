"""How long to wait before trying again."""

from __future__ import annotations


class Backoff:
    """It waits `first` seconds after one failure, and twice as long after each next, up to `longest`."""

    def __init__(self, first: float, longest: float) -> None:
        self.wait = 0.0  # until the first failure
        self._first, self._longest = first, longest

    def failed(self) -> float:
        """Count one more failure in a row, and return the seconds to wait."""
        self.wait = min(max(2 * self.wait, self._first), self._longest)
        return self.wait

    def reset(self) -> None:
        self.wait = 0.0
