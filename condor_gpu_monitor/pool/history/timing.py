"""When a job's latest run began and how long it and the earlier ones took, from wall times and dates."""

from __future__ import annotations

from typing import NamedTuple

from condor_gpu_monitor.pool.history.job_ad import COMPLETED, EPOCH, HOLDING_A_SLOT, QUEUED, JobAd

# A run's last second and its starter's exit take up to this long, and are not worth a word.
WIND_DOWN = 5
# A removed job is dated at once, but keeps its slot until it has vacated.
VACATING = 3600
LONGEST = 2 * 366 * 86400  # of all of a job's runs
MOST_STARTS = 1_000_000
EARLIEST_DATE = 1e9  # in 2001


class Timing(NamedTuple):
    start: float  # 0 if the ad has no dates
    seconds: float
    earlier: float  # the seconds of all the job's runs before this one
    number: int  # of the run
    first_start: float  # 0 if it isn't known
    ongoing: bool = False
    reconnected: bool = False  # a restarted schedd gave the run a second shadow, which `number` counts
    by_dates: bool = False  # its wall time is missing or absurd


def timing_of(ad: JobAd, source: int, written: float) -> Timing | None:
    """None if nothing in the ad gives a believable time."""
    starts = ad.shadow_starts or ad.job_starts
    starts = int(starts) if 1 <= starts <= MOST_STARTS else 1
    start = ad.start or (ad.first_start if starts == 1 else 0)
    # A start before the submission or after the end would put the run, and the period covered, years away.
    earliest = ad.submitted - VACATING if EARLIEST_DATE < ad.submitted <= written else EARLIEST_DATE
    if start < earliest or (ad.completed and start > ad.completed + VACATING and ad.status == COMPLETED):
        start = 0
    first = ad.first_start if earliest <= ad.first_start <= (start or written) else 0
    # The schedd adds a run to RemoteWallClockTime only once its shadow has gone.
    ongoing = source == QUEUED and ad.status in HOLDING_A_SLOT
    live = ongoing or source == EPOCH
    began = first or (start if starts == 1 else ad.submitted)
    most = written - began + VACATING if 0 <= written - began < LONGEST else LONGEST
    total, by_dates, seconds = ad.wall, False, None
    if live:
        if total is None or total > most:
            total, by_dates = 0, total is not None
        earlier = total if starts > 1 else 0
        seconds = max(written - start, 0) if start else total
    elif total is not None and 1 <= total <= most:
        seconds = total if starts == 1 else _last_run_seconds(ad, start, written, total)
        earlier = total - seconds
    else:
        seconds, earlier = _seconds_without_wall_time(ad, start, written, most), 0
        if seconds is None:
            return None
        by_dates = seconds > WIND_DOWN
    whole = None
    if starts > 1 and start:
        whole = _reconnected_run(ad, live, written, Timing(start, seconds, earlier, starts, first))
    if whole:
        seconds, earlier = whole
        starts = 1 if start == first else starts
    if seconds > LONGEST:
        return None
    if not start and written - seconds >= EARLIEST_DATE:
        start = written - seconds
    if starts == 1 and not first:
        first = start
    seconds, earlier = seconds if seconds > 1e-3 else 0, earlier if earlier > 1e-3 else 0
    # A named tuple's own constructor is a Python function, and this runs for each ad.
    return tuple.__new__(Timing, (start, seconds, earlier, starts, first, ongoing, bool(whole), by_dates))


def _seconds_without_wall_time(ad: JobAd, start: float, written: float, most: float) -> float | None:
    if ad.last_wall is not None and 1 <= ad.last_wall <= most:
        return ad.last_wall
    is_zero = ad.wall is not None and ad.wall < 1
    # A job that was held or removed while it waited has no date for the end of its run.
    ended_running = ad.last_status in HOLDING_A_SLOT or (ad.last_status is None and not is_zero)
    end = ad.completed or (written if ended_running or ad.status == COMPLETED else 0)
    if start and end >= start:
        return end - start
    return 0 if is_zero else None


def _last_run_seconds(ad: JobAd, start: float, written: float, total: float) -> float:
    last = ad.last_wall
    if last is None and start and written >= start:
        last = (ad.completed or written) - start
    return total if last is None else min(max(last, 0), total)


def _reconnected_run(ad: JobAd, live: bool, written: float, booked: Timing) -> tuple[float, float] | None:
    """The true `seconds` and `earlier` of a run that outlived its schedd, or None for any other.

    The schedd books the time before its restart as if it were an earlier run, but keeps the run's start.
    """
    start, seconds, earlier = booked.start, booked.seconds, booked.earlier
    completed = ad.completed if ad.status == COMPLETED else 0
    span = (completed or written) - start
    if start == booked.first_start and earlier + (0 if live else seconds) <= span + WIND_DOWN:
        # One that was held or removed may have stopped long before its ad was written.
        return span if live or completed else earlier + seconds, 0
    if not ad.reconnects:
        return None
    last_shadow = written - (ad.shadow_start or start) if live else seconds
    before_restart = span - last_shadow if live or completed else 0
    return (span, max(earlier - before_restart, 0)) if before_restart > WIND_DOWN else None
