"""Which GPUs HTCondor leaves to us. On any other, a job could be matched while the loads run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host import proc
from condor_gpu_monitor.common.model import Device
from condor_gpu_monitor.node.devices.ids import resolve
from condor_gpu_monitor.node.monitor.quarantine import SWITCH as HAS_QUARANTINE
from condor_gpu_monitor.node.startd.config import NodeConfig, read_config, read_node_config
from condor_gpu_monitor.node.startd.slots import Slots, query_slots, split_ids
from condor_gpu_monitor.node.startd.tools import ToolError

_AS_A_JOB = "run `condor_gpu_monitor selftest --submit` on an access point"
_STARTD = "condor_startd"
_SITE_LIST = "OFFLINE_MACHINE_RESOURCE_GPUs"


class Permission(NamedTuple):
    """The GPUs that HTCondor leaves free for a selftest, by HTCondor's ids."""

    basis: str  # in words, for the report
    granted: Sequence[str] | None = None  # None for all
    taken: Sequence[str] = ()  # by a job, or offered to jobs
    properties: Mapping[str, Mapping[str, str]] = {}
    refusal: str = ""

    def objection(self, device: Device, devices: Sequence[Device], stated: Mapping[str, str]) -> str | None:
        def among(ids: Sequence[str]) -> bool:
            found = (resolve(name, self.properties.get(name, {}), devices, stated) for name in ids)
            return any(other and other.id in (device.id, device.parent_id) for other in found)

        if self.granted is None or (among(self.granted) and not among(self.taken)):
            return None
        if among(self.granted):
            return "it is offline, but a job still holds it, or another startd offers it"
        return self.refusal


def find_permission() -> Permission:
    machine_ad = os.environ.get("_CONDOR_MACHINE_AD")
    if machine_ad:
        with open(machine_ad, errors="replace") as file:
            return of_job(file.read())
    return of_startds(_ask_startds())


def of_job(machine_ad: str) -> Permission:
    assigned = re.search(r'^AssignedGPUs = "(.*)"$', machine_ad, re.MULTILINE | re.IGNORECASE)
    if not assigned:
        raise UserError("this job's slot has no GPU; submit it with request_gpus = 1")
    nested = re.findall(r"^GPUs_(\w+) = \[(.*)\]$", machine_ad, re.MULTILINE)
    properties = {name: dict(re.findall(r'(\w+) = "([^"]*)"', members)) for name, members in nested}
    return Permission("as a job", split_ids(assigned[1]), (), properties, "it is not this job's")


def of_startds(startds: Sequence[Slots]) -> Permission:
    if not startds:
        return Permission("without a startd")
    taken = [
        name
        for startd in startds
        for slot in startd.slots
        for name in slot.gpu_ids
        if slot.job or name not in startd.offline
    ]
    return Permission(
        "on an offline GPU",
        [name for startd in startds for name in startd.offline],
        taken,
        {name: known for startd in startds for name, known in startd.properties.items()},
        f"a startd runs here, and could give it to a job; {_AS_A_JOB}, "
        f"or name it in {_SITE_LIST} and reconfig",
    )


def _ask_startds() -> list[Slots]:
    running = _local_names()
    if len(set(running)) < len(running):
        raise UserError(f"several pools have a startd here, and only one can be asked; {_AS_A_JOB}")
    answers = []
    # The usual one is asked even if unseen, since /proc may hide other users' processes.
    for name in {"", *running}:
        try:
            config = read_node_config(name)
            found = query_slots(config, ())
            ids = {*found.offline, *(gpu for slot in found.slots for gpu in slot.gpu_ids)}
            answers.append(_without_quarantine(config, query_slots(config, sorted(ids))))
        except ToolError as error:
            if name in running:
                raise UserError(
                    f"a startd runs here, and doesn't say which GPUs are offline ({error}); {_AS_A_JOB}"
                ) from None
    return answers


def _without_quarantine(config: NodeConfig, slots: Slots) -> Slots:
    """The slots, with quarantined GPUs no longer counted as offline.

    A GPU may leave quarantine at any moment. The configuration on disk has only the site's own list.
    """
    if not config.is_true(HAS_QUARANTINE):
        return slots
    listed = split_ids(read_config(_SITE_LIST, "STARTD", config.local_name).get(_SITE_LIST))
    return slots._replace(offline=[name for name in slots.offline if name in listed])


def _local_names() -> list[str]:
    """The local name of each startd, except a pilot's or another child of one, which has only its GPUs."""
    names = []
    for pid in proc.pids():
        process = proc.stat(pid)
        if process and process.name == _STARTD:
            words = proc.arguments(pid)
            if not any(ancestor.name == _STARTD for ancestor in proc.lineage(process)[1:]):
                names.append(dict(zip(words, words[1:])).get("-local-name", ""))
    return names
