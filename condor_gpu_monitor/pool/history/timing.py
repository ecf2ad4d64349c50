"""When a job's latest run began, how long it took and how it ended, from one ad."""

from __future__ import annotations

from msgspec import Struct

from condor_gpu_monitor.pool.history.job_ad import (
    COMPLETED,
    EPOCH,
    FINISHED,
    HELD,
    HOLDING_A_SLOT,
    QUEUED,
    REMOVED,
    JobAd,
)
from condor_gpu_monitor.pool.history.run import Outcome

# A run's last second and its starter's exit take up to this long, and are not worth a word.
WIND_DOWN = 5
# A removed job is dated at once, but keeps its slot until it has vacated.
VACATING = 3600
LONGEST = 2 * 366 * 86400  # of all of a job's runs
MOST_STARTS = 1_000_000
EARLIEST_DATE = 1e9  # in 2001

# Values of `VacateReasonCode` and `HoldReasonCode`, from HTCondor's condor_holdcodes.h.
_FIRST_VACATE_CODE = 1000  # A run that was vacated with a lower code was put on hold.
_CLAIM_DEACTIVATED, _JOB_REMOVED = 1009, 1023
_CLAIM_REFUSED = {1006, *range(1026, 1037)}
_HELD_BY_POLICY = 3, 26
_INPUT_FAILED = 13


class Timing(Struct, gc=False):
    """When a job's latest run began, and how long it and the runs before it took."""

    start: float  # 0 if the ad has no dates
    seconds: float
    earlier: float  # the seconds of all the job's runs before this one
    number: int  # of the run
    first_start: float  # 0 if it isn't known
    ongoing: bool = False
    reconnected: bool = False  # a restarted schedd gave the run a second shadow, which `number` counts
    by_dates: bool = False  # its wall time is missing or absurd


def timing_of(ad: JobAd, source: int, written: float) -> Timing | None:
    """The timing in an ad from `source`, recorded at `written`; None if it has no believable time."""
    starts = ad.shadow_starts or ad.job_starts or 1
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
    if source == QUEUED and not ongoing:
        written = ad.entered_status or written  # Its run was over by then, however much later it was asked.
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
        whole = _reconnected_run(ad, live, written, Timing(start, seconds, earlier, starts, first, ongoing))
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
    return Timing(start, seconds, earlier, starts, first, ongoing, bool(whole), by_dates)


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


def _reconnected_run(ad: JobAd, live: bool, written: float, recorded: Timing) -> tuple[float, float] | None:
    """The true `seconds` and `earlier` of a run that outlived its schedd, or None for any other.

    The schedd counts the time before its restart as if it were an earlier run, but keeps the run's start.
    """
    start, seconds, earlier = recorded.start, recorded.seconds, recorded.earlier
    last_shadow = written - max(ad.shadow_start, start) if live else seconds
    if ad.status == COMPLETED and ad.completed:
        end = ad.completed
    elif recorded.ongoing or (live and ad.reconnects):
        end = written
    elif ad.reconnects:
        # A job that was held may have been removed or released long after its run.
        end = max(ad.vacated, written if ad.last_status in HOLDING_A_SLOT else 0)
    else:
        end = 0  # The new shadow never found the job, which may have stopped while the schedd was down.
    if start == recorded.first_start and earlier + (0 if live else seconds) <= written - start + WIND_DOWN:
        return (end - start if end > start else min(earlier + last_shadow, written - start)), 0
    before_restart = end - start - last_shadow
    if (ad.reconnects or recorded.ongoing) and before_restart > WIND_DOWN:
        return end - start, max(earlier - before_restart, 0)
    return None


def never_started(ad: JobAd) -> bool:
    """Whether the job's shadows all ended before any node gave it a starter, so that it held no GPU.

    `NumJobStarts` alone can't tell: it stays 0 after a failed input transfer, or a restart of the schedd.
    """
    return (
        ad.job_starts == 0
        and not (ad.assigned or ad.executing or ad.transfer_queued or ad.transfer_started or ad.reconnects)
        and ad.status != COMPLETED
        and ad.detail is ad.average is None
        and _INPUT_FAILED not in (ad.hold_code, ad.last_hold_code, ad.vacate_code)
    )


def was_refused(ad: JobAd, start: float) -> bool:
    """Whether the node refused to activate the claim for the run that began at `start`."""
    return ad.vacate_code in _CLAIM_REFUSED and max(ad.executing, ad.transfer_started) <= start


def outcome_of(ad: JobAd, source: int, timing: Timing) -> tuple[Outcome | None, int | None, int | None]:
    """How the job's latest run ended, and the exit code or the signal if its program ended by itself.

    The outcome is None for an epoch ad that says only that the schedd stopped the run.
    """
    if timing.ongoing:
        return Outcome.RUNNING, None, None
    # An epoch ad's status is from before the run's end.
    status = None if source == EPOCH else ad.status
    ended_by_status = ad.last_status in HOLDING_A_SLOT or ad.last_status is None
    if status == COMPLETED:
        return program_exit(ad)
    if status == REMOVED and ended_by_status:
        return Outcome.REMOVED, None, None
    code = ad.vacate_code
    if status is None:
        hold_code, is_held = ad.hold_code, ad.hold_code is not None
    elif ad.last_status == HELD:  # and since released or removed
        hold_code, is_held = ad.last_hold_code, True
    else:
        hold_code, is_held = ad.hold_code, status == HELD and ended_by_status
    is_vacated = code is not None or ad.vacated > timing.start
    has_exit = ad.by_signal or ad.exit_code is not None
    if has_exit and not is_vacated and (not is_held or (hold_code in _HELD_BY_POLICY and ad.exits)):
        # It ended by itself, and its policy then put it back in the queue or on hold.
        ending = program_exit(ad)
        return (Outcome.HELD, *ending[1:]) if is_held and ending[0] is Outcome.COMPLETED else ending
    if code == _JOB_REMOVED:
        return Outcome.REMOVED, None, None
    is_eviction = code is not None and code >= _FIRST_VACATE_CODE and code != _CLAIM_DEACTIVATED
    if (code and code < _FIRST_VACATE_CODE) or (is_held and (not is_eviction or status == HELD)):
        return Outcome.HELD, None, None
    if source == FINISHED and status is None:
        return Outcome.COMPLETED if ad.completed else None, None, None
    return None if source == EPOCH and code == 0 else Outcome.EVICTED, None, None


def program_exit(ad: JobAd) -> tuple[Outcome, int | None, int | None]:
    """The outcome, exit code and signal of a run whose program ended by itself."""
    if ad.by_signal:
        return Outcome.FAILED, None, int(ad.exit_signal) if ad.exit_signal else None
    code = ad.exit_code
    if code is None:
        return Outcome.COMPLETED, None, None
    return Outcome.COMPLETED if code == ad.success_code else Outcome.FAILED, int(code), None
