"""A pool's collector, and the schedds and startds that it knows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import classad2
import htcondor2

from condor_gpu_monitor.common.attributes.reading import number, text
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad, from_classad
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each

SLOT_ATTRIBUTES = """
    Name Machine MyAddress MyCurrentTime State Activity EnteredCurrentState EnteredCurrentActivity JobStart
    Start OfflineGPUs DynamicSlot BackfillSlot
    PartitionableSlot Cpus Memory AssignedGPUs GPUs_DeviceName GlobalJobId JobId RemoteUser AccountingGroup
    GPUsStatus GPUsMonitorUpdated GPUsIdleMarked GPUsIdleHoldTime GPUsAverageUsage GPUsMemoryUsage
    GPUsSMAverageUsage GPUsOccupancyAverageUsage GPUsTensorAverageUsage GPUsBandwidthAverageUsage
    GPUsEnergyUsage GPUsCoverageUsage GPUsReasonUsage GPUsErrorsUsage GPUsDetailUsage GPUsTimelineUsage
    RecentGPUsUsage GPUsIdleRule GPUsIdleHoldTimeIdle GPUsIdleHoldTimeMostly GPUsIdleHoldTimePartly
    GPUsLeases GPUsLeasesEnforced GPUsLeasesProblem GPUsLeasesUpdated GPUsLeasesRevision
""".split()  # noqa: SIM905
HAS_GPUS = 'isString(AssignedGPUs) && AssignedGPUs != ""'

COLLECTOR_TIMEOUT = 30.0
STARTD_TIMEOUT = 5.0
ALL_STARTDS_WITHIN = 20.0


class SlotListing(NamedTuple):
    ads: list[Ad]
    # The machines whose ads are the collector's older copy, though the startd was asked.
    unanswered: list[str]


def knob(name: str) -> str | None:
    return str(htcondor2.param.get(name) or "").strip().strip('"') or None


def quoted(value: str) -> str:
    """A ClassAd expression whose value is this text, for a query.

    A query may be read in the old syntax, where only a quote is escaped, or in the new one, where a backslash
    is too. No literal with a backslash means the same in both, but its first character does.
    """
    parts = ['"' + part.replace('"', '\\"') + '"' for part in value.split("\\")]
    return parts[0] if len(parts) == 1 else "strcat(" + r', substr("\\.", 0, 1), '.join(parts) + ")"


class Pool:
    """`collector` is a host, or None for this machine's pool. `names` limit the schedds."""

    def __init__(self, collector: str | None, names: Sequence[str] = (), timeout: float = 300) -> None:
        self.collector, self.names, self.timeout = collector, list(dict.fromkeys(names)), timeout
        self.leaves_out_schedds = False  # whether `names` did, when the schedds were last looked up
        self.local_first = False  # as a job id means, on an access point

    @property
    def label(self) -> str | None:
        return self.collector or knob("COLLECTOR_HOST")

    def known_collector(self) -> str:
        if not self.label:
            raise UserError("this machine is in no HTCondor pool (COLLECTOR_HOST is not set): give --pool")
        return self.label

    def _ask_collector(self, kind: Any, constraint: str, attributes: list[str]) -> list[Ad]:
        label = self.known_collector()
        answer = _ask_one(partial(_query, self.collector, kind, constraint, attributes), self.timeout)
        if isinstance(answer, Failure):
            raise UserError(f"the collector {label} did not answer: {answer.cause}")
        return answer

    def schedds(self) -> tuple[list[Ad], list[str]]:
        """Where the schedds are, and a sentence on each that can't be found."""
        local = self.local_schedd() if self.local_first and not self.names else None
        if local:
            return [local], []
        try:
            known = self._ask_collector(
                htcondor2.AdType.Schedd, "true", ["Name", "MyAddress", "CondorVersion"]
            )
        except UserError as error:
            local = None if self.names else self.local_schedd()
            if not local:
                raise
            return [local], [f"only this machine's schedd was read, because {error}"]
        if not self.names:
            known = known or list(filter(None, [self.local_schedd()]))
            if not known:
                raise UserError(f"the collector {self.label} knows no schedd")
            return sorted(known, key=lambda ad: str(ad["name"])), []
        found, missing = {}, []
        for name in self.names:
            exact = [ad for ad in known if ad["name"].lower() == name.lower()]
            matches = exact or [ad for ad in known if ad["name"].lower().startswith(f"{name.lower()}.")]
            if len(matches) == 1:
                found[matches[0]["name"]] = matches[0]
            else:
                missing.append(f"the collector {self.label} knows no schedd {name}")
        if not found:
            raise UserError(f"{missing[0]}; it knows {', '.join(ad['name'] for ad in known) or 'none'}")
        self.leaves_out_schedds = len(found) < len(known)
        return list(found.values()), missing

    def local_schedd(self) -> Ad | None:
        if self.collector or not knob("SCHEDD_ADDRESS_FILE"):
            return None
        answer = _ask_one(_locate_local_schedd, self.timeout)
        return None if isinstance(answer, Failure) or "myaddress" not in answer[0] else answer[0]

    def gpu_slots(
        self, machines: Collection[str] = (), direct: bool = False, only: str = "true"
    ) -> SlotListing:
        """The slots with GPUs. The collector's copy is minutes old, so with `direct` each startd is asked.

        The expression `only` selects among the collector's ads, and so which startds are asked.
        """
        constraint = f"{HAS_GPUS} && ({only})"
        if machines:
            hosts = ", ".join(sorted({quoted(machine.partition(".")[0]) for machine in machines}))
            constraint += f' && member(split(Machine, ".")[0], {{{hosts}}})'
        by_startd: dict[str, list[Ad]] = {}
        for ad in self.collector_slots(constraint):
            by_startd.setdefault(text(ad.get("myaddress")) or "", []).append(ad)
        unanswered = []
        for address, ads in self.ask_startds(filter(None, by_startd) if direct else ()):
            if ads:
                by_startd[address] = ads
            else:
                unanswered.append(str(by_startd[address][0].get("machine")))
        for ads in by_startd.values():
            _share_monitor(ads)
        return SlotListing([ad for ads in by_startd.values() for ad in ads], sorted(unanswered))

    def collector_slots(self, constraint: str, attributes: list[str] = SLOT_ATTRIBUTES) -> list[Ad]:
        return self._ask_collector(htcondor2.AdType.Startd, constraint, attributes)

    def ask_startds(self, addresses: Iterable[str]) -> Iterator[tuple[str, list[Ad]]]:
        """The GPU slots at each address; none where the startd is silent or may not be read."""
        questions = {
            address: partial(_query, address, htcondor2.AdType.Startd, HAS_GPUS, SLOT_ATTRIBUTES)
            for address in addresses
        }
        for address, answer in ask_each(questions, min(self.timeout, STARTD_TIMEOUT), 16, ALL_STARTDS_WITHIN):
            yield address, [] if isinstance(answer, Failure) else answer


def _share_monitor(ads: list[Ad]) -> None:
    """A new dynamic slot has no word of the monitor until its next report, though its startd's others do."""
    reported = max(filter(None, (number(ad.get("gpusmonitorupdated")) for ad in ads)), default=None)
    for ad in ads if reported else ():
        ad.setdefault("gpusmonitorupdated", reported)


def _ask_one(question: Callable[[], Iterable[list[Ad]]], timeout: float) -> list[Ad] | Failure:
    answer: list[Ad] | Failure = list(ask_each({"": question}, min(timeout, COLLECTOR_TIMEOUT)))[0][1]
    return answer


def _query(address: str | None, kind: Any, constraint: str, attributes: list[str]) -> list[list[Ad]]:
    ads = htcondor2.Collector(address).query(kind, constraint, attributes)
    return [[{**from_classad(ad, attributes, trusted=True), **start_of(ad)} for ad in ads]]


def start_of(ad: classad2.ClassAd) -> Ad:
    """`start` is false only if it is so for every job: `TARGET.WantGPU =?= true` is false with none."""
    if "Start" not in ad:
        return {}
    flat = ad.flatten(ad.lookup("Start"))
    return {"start": str(flat).lower() not in ("false", "0")}


def _locate_local_schedd() -> list[list[Ad]]:
    return [[from_classad(htcondor2.Collector().locate(htcondor2.DaemonType.Schedd))]]
