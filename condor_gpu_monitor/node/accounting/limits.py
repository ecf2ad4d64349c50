"""How much of a run may go unseen before a figure needs a reason. docs/accounting.md explains each."""

# Memory that is held for this many seconds is seen. A longer wait between two looks is published.
PEAK_SECONDS = 2.0
# Polls come at most 1.6 s apart, so in a longer silence the monitor or the whole driver stood still.
STALL_SECONDS = 2.4
# A restart, a failed poll or a slow driver may leave one device's memory unread for this long.
BLIND_SECONDS = 5.0
# The energy counter is read this seldom at most. Until then, the last power is taken to go on.
ENERGY_LAG_SECONDS = 15.0
# A figure that covers less of the run than this says more about when it was taken than about the run.
ENOUGH = 0.9


def average_slack(seconds: float) -> float:
    """The seconds of a run of this length that can't move its average past the promised accuracy."""
    return 0.5 + 0.02 * seconds


def energy_slack(seconds: float) -> float:
    """The seconds of a run of this length that can't move its energy past the promised accuracy."""
    return 0.5 + 0.05 * seconds


def look_lag(seconds: float) -> float:
    """The greatest age, in seconds, of the last poll of a run of this length.

    A young run is polled twice a second.
    """
    return min(STALL_SECONDS, 0.6 + 0.225 * seconds)
