"""Checks which of the pool's GPU machines run the monitor, by asking the collector."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from condor_gpu_monitor.admin.diagnose.finding import Finding, note, ok
from condor_gpu_monitor.common.model import OK
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.slots import parse_ads
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

_HAS_GPUS = "size(AssignedGPUs) > 0 || GPUs > 0"
_ATTRIBUTES = "Machine,GPUsHealth,GPUsMonitorVersion"
_MOST_NAMES = 5


def check_pool(config: NodeConfig, seconds: float) -> list[Finding]:
    """Findings on the pool's GPU machines. All are notes, since a fault there is not this machine's."""
    query = "-constraint", _HAS_GPUS, "-json", "-attributes", _ATTRIBUTES
    try:
        return list(check_machines(parse_ads(run_tool([config.tool("condor_status"), *query], seconds))))
    except ToolError as error:
        return [note("pool", f"the collector can't be asked: {error}", "see whether condor_status works")]


def check_machines(ads: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    machines = {str(ad.get("machine")) for ad in ads}
    without = machines - {str(ad.get("machine")) for ad in ads if ad.get("gpusmonitorversion")}
    there = "run `condor_gpu_monitor diagnose` there"
    if not machines:
        yield note("pool", "the collector knows no machine with GPUs")
    elif without:
        message = f"{len(without)} of {len(machines)} GPU machines show no sign of the monitor"
        yield note(
            "pool", f"{message}: {_some(without)}", f"{there}; a new install may take 5 minutes to show"
        )
    else:
        yield ok("pool", f"every GPU machine runs the monitor ({len(machines)} in all)")
    ailing = {
        f"{ad.get('machine')} ({ad['gpushealth']})" for ad in ads if ad.get("gpushealth") not in (None, OK)
    }
    if ailing:
        yield note("pool", f"GPUs are not being measured on {_some(ailing)}", there)


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMES
    return ", ".join(ordered[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
