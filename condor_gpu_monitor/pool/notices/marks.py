"""Asking which of this access point's jobs are marked idle now."""

from __future__ import annotations

from functools import partial

from condor_gpu_monitor.common.attributes.reading import text
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.ads.queries import Pool, quoted
from condor_gpu_monitor.pool.history.schedds import HELD_A_GPU, queue_ads
from condor_gpu_monitor.pool.notices.idle import JOB_ATTRIBUTES, MarkedJob, marked_jobs


def own_schedd(timeout: float) -> Ad:
    schedd = Pool(None, timeout=timeout).local_schedd()
    if not schedd:
        raise UserError("no schedd is running on this machine: notify is for an access point")
    return schedd


def find_marked(pool: Pool, ask_startds: bool, notes: list[str]) -> list[MarkedJob]:
    """Find this access point's jobs that are marked idle.

    The collector's copy of a slot may be minutes old, so the startds that run our jobs are asked.
    """
    schedd, running = own_schedd(pool.timeout), []
    question = partial(queue_ads, schedd, f"JobStatus == 2 && {HELD_A_GPU}", JOB_ATTRIBUTES)
    for name, answer in ask_each({schedd["name"]: question}, pool.timeout):
        if isinstance(answer, Failure):
            raise UserError(f"the schedd {name} did not answer: {answer.cause}")
        running += answer
    if not running:
        return []
    # A new slot's ad may not name its job yet, and a parallel job's ad names only its first node.
    startds = {quoted((text(ad.get("remotehost")) or "").split("@", 1)[-1]) for ad in running}
    ours = (
        f"member(splitSlotName(Name)[1], {{{', '.join(startds)}}}) || "
        f'split(GlobalJobId, "#")[0] =?= {quoted(schedd["name"])}'
    )
    slots = pool.gpu_slots(direct=ask_startds, only=ours)
    if slots.unanswered:
        notes.append(f"the collector's older ads stand in for {len(slots.unanswered)} silent startd(s)")
    return marked_jobs(running, map(LiveSlot, slots.ads))
