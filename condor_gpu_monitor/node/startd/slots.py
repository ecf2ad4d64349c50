"""What the startd says of its GPU slots."""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from condor_gpu_monitor.common.model import SlotJob
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.tools import ToolError, run_tool

_ATTRIBUTES = (
    "Name SlotType BackfillSlot AssignedGPUs CondorVersion GlobalJobId JobId JobStart "
    "RemoteUser RemoteOwner StarterPid JobPid WantFTOnCheckpoint WantCheckpointSignal InteractiveJob "
    "SuccessCheckpointExitCode GPUs JobUniverse Activity EnteredCurrentActivity OfflineGPUs"
)
# Where MACHINE_RESOURCE_GPUs is a bare count, a slot has GPUs but no ids. A run then holds this one.
UNASSIGNED = "unassigned"
_PARALLEL_UNIVERSE = 11
# How HTCondor's tools lay out JSON: each ad and each of its attributes starts a line.
_JSON_AD = re.compile(r"^\{$", re.MULTILINE)
_JSON_ATTRIBUTE = re.compile(r'^  "(\w+)": ', re.MULTILINE)


class Slot(NamedTuple):
    name: str  # without the host
    assigned: str  # AssignedGPUs as the startd spells it
    job: SlotJob | None
    job_start: int | None
    starter_pid: int | None
    job_pid: int | None
    checkpoints: bool
    interactive: bool = False
    parallel: bool = False
    suspended_since: int | None = None  # in Unix seconds
    job_is_to_come: bool = False  # its starter is known not to have started it yet
    checkpoint_exit_code: int | None = None

    @property
    def outlives_first_process(self) -> bool:
        """Whether the job goes on after its first process.

        One that checkpoints is started again, and an interactive one's shell ends its placeholder.
        """
        return self.checkpoints or self.interactive

    @property
    def gpu_ids(self) -> list[str]:
        return split_ids(self.assigned)


class Slots(NamedTuple):
    slots: Sequence[Slot]
    copies: Mapping[str, int]  # how many jobs may hold each id at once
    properties: Mapping[str, Mapping[str, str]]  # by id, for those that were asked for
    static_without_gpus: Sequence[str] = ()  # by name
    dynamic_without_gpus: Sequence[str] = ()
    offline: Sequence[str] = ()  # the ids that no new job gets
    unread: Sequence[int] = ()  # the starters whose files have not yet said what their slot is


def split_ids(text: str) -> list[str]:
    return text.replace(",", " ").split()


def nested_name(condor_id: str) -> str:
    return "GPUs_" + re.sub(r"\W", "_", condor_id)


def query_ads(
    config: NodeConfig, attributes: Iterable[str], seconds: float = 10.0, startd_pid: int | None = None
) -> list[dict[str, Any]]:
    """The ads of the slots with AssignedGPUs, straight from the startd, with lower-case attribute names."""
    return list(filter(assigned_ids, _query_all(config, attributes, seconds, startd_pid)))


def _query_all(
    config: NodeConfig, attributes: Iterable[str], seconds: float, startd_pid: int | None
) -> list[dict[str, Any]]:
    command = [config.tool("condor_status"), "-direct", config.startd_address(startd_pid), "-json"]
    return parse_ads(run_tool([*command, "-attributes", ",".join(attributes)], seconds))


def parse_ads(text: str) -> list[dict[str, Any]]:
    """The ads in a tool's JSON, with lower-case names. An attribute that can't be decoded is left out."""
    try:
        ads = json.loads(text.strip() or "[]", strict=False)
        return [{name.lower(): value for name, value in ad.items()} for ad in ads]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        # Some attributes are copied from a job's ad, and one job must not hide the others.
        if text.rstrip().endswith("\n}\n]"):
            return [dict(_decodable_attributes(ad)) for ad in _JSON_AD.split(text)[1:]]
        raise ToolError(f"condor_status gave no list of ads: {error}") from None


def _decodable_attributes(ad: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(strict=False)
    for found in _JSON_ATTRIBUTE.finditer(ad):
        with contextlib.suppress(ValueError, RecursionError):
            yield found[1].lower(), decoder.raw_decode(ad, found.end())[0]


def assigned_ids(ad: Mapping[str, Any]) -> list[str]:
    return split_ids(_text(ad, "assignedgpus"))


def has_gpus(ad: Mapping[str, Any]) -> bool:
    return bool(assigned_ids(ad) or _number(ad, "gpus"))


def query_slots(
    config: NodeConfig, with_properties: Sequence[str], seconds: float = 10.0, startd_pid: int | None = None
) -> Slots:
    attributes = [*_ATTRIBUTES.split(), *map(nested_name, with_properties)]
    return parse_slots(_query_all(config, attributes, seconds, startd_pid), with_properties)


def parse_slots(ads: Sequence[dict[str, Any]], with_properties: Sequence[str]) -> Slots:
    # Not from DetectedGPUs: 23.9 lists repeats there, and then gives each GPU to one job only.
    copies: Counter[str] = Counter()
    for ad in ads:
        if ad.get("slottype") != "Dynamic" and ad.get("backfillslot") is not True:
            copies.update(assigned_ids(ad))
    properties = {}
    for condor_id in with_properties:
        nested = (ad.get(nested_name(condor_id).lower()) for ad in ads)
        found: dict[str, Any] = next((members for members in nested if isinstance(members, dict)), {})
        properties[condor_id] = {name: value for name, value in found.items() if isinstance(value, str)}
    others = [ad for ad in ads if not has_gpus(ad)]
    static, dynamic = ([_name(ad) for ad in others if ad.get("slottype") == k] for k in ("Static", "Dynamic"))
    offline = sorted({name for ad in ads for name in split_ids(_text(ad, "offlinegpus"))})
    slots = [_slot(ad) for ad in ads if has_gpus(ad)]
    return Slots(slots, dict(copies), properties, static, dynamic, offline)


def _text(ad: Mapping[str, Any], name: str) -> str:
    value = ad.get(name)
    return value if isinstance(value, str) else ""


def _number(ad: Mapping[str, Any], name: str) -> int | None:
    value = ad.get(name)
    return value if type(value) is int and value > 0 else None


def _name(ad: Mapping[str, Any]) -> str:
    name = _text(ad, "name")
    return name.partition("@")[0] if "@" in name else "slot1"


def _slot(ad: Mapping[str, Any]) -> Slot:
    name, job = _name(ad), None
    if _text(ad, "globaljobid"):
        user = _text(ad, "remoteuser") or _text(ad, "remoteowner")
        owner = user.rpartition("@")[0] or user
        job = SlotJob(
            _text(ad, "globaljobid"), _text(ad, "jobid"), owner, name, ad.get("backfillslot") is True
        )
    return Slot(
        name=name,
        assigned=_text(ad, "assignedgpus"),
        job=job,
        job_start=_number(ad, "jobstart"),
        starter_pid=_number(ad, "starterpid"),
        job_pid=_number(ad, "jobpid"),
        checkpoints=bool(ad.get("wantftoncheckpoint") or ad.get("wantcheckpointsignal")),
        interactive=ad.get("interactivejob") is True,
        parallel=_number(ad, "jobuniverse") == _PARALLEL_UNIVERSE,
        suspended_since=_number(ad, "enteredcurrentactivity") if ad.get("activity") == "Suspended" else None,
        job_is_to_come=ad.get("jobistocome") is True and not _number(ad, "jobpid"),
        checkpoint_exit_code=_number(ad, "successcheckpointexitcode"),
    )


def slot_name(starter_arguments: Sequence[str]) -> str | None:
    """The slot's name in a starter's arguments. None for the starter of a machine's only slot."""
    pairs = zip(starter_arguments, starter_arguments[1:])
    return next((value for flag, value in pairs if flag in ("-a", "-slot-name")), None)


def slot_of_starter(
    slots: Sequence[Slot], pid: int, arguments: Sequence[str], children: Sequence[int]
) -> Slot | None:
    """The slot that a starter serves. None if its job has no GPU."""
    busy = [slot for slot in slots if slot.job]
    if any(slot.starter_pid for slot in busy):
        return next((slot for slot in busy if slot.starter_pid == pid), None)
    # Before 24.7.3, the ad doesn't name its starter, but the starter's arguments name its slot.
    name = slot_name(arguments)
    if name:
        return next((slot for slot in busy if slot.name == name), None)
    return next((slot for slot in busy if len(slots) == 1 or slot.job_pid in children), None)
