"""What the startd says of its GPU slots."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from condor_gpu_monitor.condor.config import NodeConfig
from condor_gpu_monitor.condor.tools import ToolError, run_tool
from condor_gpu_monitor.model import Job

_ATTRIBUTES = (
    "Name SlotType BackfillSlot AssignedGPUs CondorVersion GlobalJobId JobId JobStart "
    "RemoteUser RemoteOwner StarterPid JobPid WantFTOnCheckpoint WantCheckpointSignal InteractiveJob"
)


class Slot(NamedTuple):
    name: str  # without the host
    assigned: str  # AssignedGPUs as the startd spells it
    job: Job | None
    job_start: int | None
    starter_pid: int | None
    job_pid: int | None
    checkpoints: bool
    interactive: bool = False

    @property
    def outlives_first_process(self) -> bool:
        """A job that checkpoints is started again. An interactive one's shell ends its placeholder."""
        return self.checkpoints or self.interactive

    @property
    def gpu_ids(self) -> list[str]:
        return split_ids(self.assigned)


class Slots(NamedTuple):
    slots: Sequence[Slot]
    copies: Mapping[str, int]  # how many jobs may hold each id at once
    properties: Mapping[str, Mapping[str, str]]  # by id, for those that were asked for
    version: tuple[int, ...]


def split_ids(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _nested_name(condor_id: str) -> str:
    return "GPUs_" + re.sub(r"\W", "_", condor_id)


def query_ads(config: NodeConfig, attributes: Iterable[str], seconds: float = 10.0) -> list[dict[str, Any]]:
    """The GPU slots' ads, straight from the startd, with their attribute names in lower case."""
    command = [config.tool("condor_status"), "-direct", config.startd_address(), "-json"]
    text = run_tool([*command, "-attributes", ",".join(attributes)], seconds)
    return parse_ads(text)


def parse_ads(text: str) -> list[dict[str, Any]]:
    try:
        ads = json.loads(text.strip() or "[]", strict=False)
        ads = [{name.lower(): value for name, value in ad.items()} for ad in ads]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ToolError(f"condor_status gave no list of ads: {error}") from None
    return [ad for ad in ads if split_ids(_text(ad, "assignedgpus"))]


def query_slots(config: NodeConfig, with_properties: Sequence[str], seconds: float = 10.0) -> Slots:
    attributes = [*_ATTRIBUTES.split(), *map(_nested_name, with_properties)]
    return parse_slots(query_ads(config, attributes, seconds), with_properties)


def parse_slots(ads: Sequence[dict[str, Any]], with_properties: Sequence[str]) -> Slots:
    # Not from DetectedGPUs: 23.9 lists repeats there, and then gives each GPU to one job only.
    copies: Counter[str] = Counter()
    for ad in ads:
        if ad.get("slottype") != "Dynamic" and ad.get("backfillslot") is not True:
            copies.update(split_ids(_text(ad, "assignedgpus")))
    properties = {}
    for condor_id in with_properties:
        nested = (ad.get(_nested_name(condor_id).lower()) for ad in ads)
        found: dict[str, Any] = next((members for members in nested if isinstance(members, dict)), {})
        properties[condor_id] = {name: value for name, value in found.items() if isinstance(value, str)}
    version = re.search(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", _text(ads[0], "condorversion")) if ads else None
    return Slots(
        [_slot(ad) for ad in ads],
        dict(copies),
        properties,
        tuple(map(int, version.groups())) if version else (),
    )


def _text(ad: Mapping[str, Any], name: str) -> str:
    value = ad.get(name)
    return value if isinstance(value, str) else ""


def _number(ad: Mapping[str, Any], name: str) -> int | None:
    value = ad.get(name)
    return value if type(value) is int and value > 0 else None


def _slot(ad: Mapping[str, Any]) -> Slot:
    name = _text(ad, "name")
    name = name.partition("@")[0] if "@" in name else "slot1"
    job = None
    if _text(ad, "globaljobid"):
        user = _text(ad, "remoteuser") or _text(ad, "remoteowner")
        owner = user.rpartition("@")[0] or user
        job = Job(_text(ad, "globaljobid"), _text(ad, "jobid"), owner, name, ad.get("backfillslot") is True)
    checkpoints = bool(ad.get("wantftoncheckpoint") or ad.get("wantcheckpointsignal"))
    started, starter_pid, job_pid = (_number(ad, key) for key in ("jobstart", "starterpid", "jobpid"))
    interactive = ad.get("interactivejob") is True
    return Slot(name, _text(ad, "assignedgpus"), job, started, starter_pid, job_pid, checkpoints, interactive)


def slot_of_starter(
    slots: Sequence[Slot], pid: int, arguments: Sequence[str], children: Sequence[int]
) -> Slot | None:
    """None for a starter whose job has no GPU."""
    busy = [slot for slot in slots if slot.job]
    if any(slot.starter_pid for slot in busy):
        return next((slot for slot in busy if slot.starter_pid == pid), None)
    # Before 24, the ad doesn't name its starter, but the starter's arguments name its slot.
    names = [value for flag, value in zip(arguments, arguments[1:]) if flag in ("-a", "-slot-name")]
    if not names and len(slots) == 1:
        return busy[0] if busy else None
    named = [slot for slot in busy if slot.name in names]
    return next(iter(named or [slot for slot in busy if not names and slot.job_pid in children]), None)


def honours_update_requests(version: tuple[int, ...]) -> bool:
    """Whether `update:true` after a cron ad refreshes the ad's slots."""
    if version[:2] == (24, 0):
        return version >= (24, 0, 18)
    if version[:2] == (24, 12):
        return version >= (24, 12, 18)
    if version[:2] == (25, 0):
        return version >= (25, 0, 8)
    # The 25.x feature releases got it with 25.0.8. The slower way works everywhere.
    return version >= (25, 8)
