"""Whether this node enforces the leases that its file has for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.names import same_machine
from condor_gpu_monitor.leases.copies import read_copy
from condor_gpu_monitor.leases.enforcement.source import leases_file
from condor_gpu_monitor.leases.lease import SILENT_AFTER
from condor_gpu_monitor.node.startd.config import NodeConfig

_OLD_EXPORT = 86400


def check_leases(startd: NodeConfig, ads: Sequence[dict[str, Any]], now: float) -> Iterator[Finding]:
    """Findings on this node's leases. `ads` are its GPU slots' ads, with `Start` as text."""
    path = leases_file(startd)
    slots = [ad for ad in ads if ad.get("slottype") != "Dynamic" and ad.get("backfillslot") is not True]
    if not slots:
        return
    if "GPU_LEASES" not in startd.words("STARTD_CRON_JOBLIST"):
        yield from _unenforced(path, str(slots[0].get("machine")), now)
        return
    lax = [str(ad.get("name")) for ad in slots if "gpusleaserefuses" not in str(ad.get("start")).lower()]
    if lax:
        fix = (
            "run condor_reconfig; if a later file or a slot type sets START, add && $(GPU_LEASES_ALLOW) to it"
        )
        yield fail("leases", "leases-not-enforced", f"the START of {', '.join(lax)} ignores leases", fix)
    elif (worklife := startd.get("CLAIM_WORKLIFE")) and "GPUsLeaseClosesClaim" not in worklife:
        message = "CLAIM_WORKLIFE ignores leases, so older claims refuse jobs, which raises their JobRunCount"
        fix = "run `condor_gpu_monitor configure`, set CLAIM_WORKLIFE only in a file that is read before ours"
        yield fail("leases", "leases-not-enforced", message, f"{fix}, and run condor_reconfig")
        return
    state = slots[0]
    if now - (state.get("gpusleasesupdated") or 0) > SILENT_AFTER:
        message = f"the startd has had no recent word of the leases in {path}"
        fix = "run condor_reconfig; see StartLog, and whether that file's file system answers"
        yield fail("leases", "leases-old", message, fix)
    elif problem := state.get("gpusleasesproblem"):
        fix = "put a good file there, which user condor can read"
        yield fail("leases", "leases-old", f"{problem}; the last good leases hold until they expire", fix)
    elif (exported := state.get("gpusleasesexported")) and now - exported > _OLD_EXPORT:
        message = f"{path} may be an old copy: it was exported {(now - exported) / 86400:.1f} days ago"
        yield note("leases", message, "run `lease export` from cron, and copy its file here")
    elif not state.get("gpusleasesrevision"):
        yield note("leases", f"there are none, since {path} is missing or empty", "check GPU_MONITOR_LEASES")
    elif not lax:
        held = {
            it["Lease"] for ad in slots for it in ad.get("gpusleases") or () if it["Start"] <= now < it["End"]
        }
        yield ok("leases", f"this node enforces {len(held)} active lease(s) from {path}")


def _unenforced(path: str, machine: str, now: float) -> Iterator[Finding]:
    """A note on leases that this node ignores. It is no fault: a site may keep leases only for reports."""
    try:
        copy = read_copy(path, now)
    except (UserError, OSError):
        return
    ours = [str(lease.id) for lease in (copy.leases if copy else ()) if same_machine(lease.machine, machine)]
    if ours:
        message = f"this node doesn't enforce lease(s) {', '.join(ours)}, so any job may take their GPUs"
        yield note(
            "leases", message, "run `condor_gpu_monitor configure --with leases`, then condor_reconfig"
        )
