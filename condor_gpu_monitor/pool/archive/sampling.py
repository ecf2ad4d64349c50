"""Asks the collector what each GPU is doing now."""

from __future__ import annotations

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Optional

import htcondor2
from msgspec import Struct, structs

from condor_gpu_monitor.common.attributes.reading import (
    Gpu,
    gpu_ids,
    named_gpu,
    nested_ads,
    number,
    read,
    text,
    within,
)
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.names import same_machine
from condor_gpu_monitor.leases.lease import MAX_GPUS
from condor_gpu_monitor.pool.ads.classads import Ad, Constraint, from_classad
from condor_gpu_monitor.pool.ads.groups import group_of
from condor_gpu_monitor.pool.ads.live import SICK_HEALTH, blocking_contexts
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.ads.queries import COLLECTOR_TIMEOUT, Pool, knob
from condor_gpu_monitor.pool.ads.survey import plain_slot
from condor_gpu_monitor.pool.allocation.runs import device_names
from condor_gpu_monitor.pool.allocation.shares import whole_device

TRANSIENT_KNOB = "GPU_MONITOR_ARCHIVE_TRANSIENT"
# A partitionable slot with less memory left than this, in MiB, starts no GPU job.
LEAST_MEMORY = 512
MOST_FILLERS = 5

# The marks of glideinWMS's pilots and of HTCondor's annexes.
_IS_TRANSIENT = (
    'regexp("@glidein_", Name) =?= true || IS_GLIDEIN =?= true || IsGlidein =?= true || IsAnnex =?= true'
    " || GLIDEIN_Name =!= undefined || AnnexName =!= undefined || hpc_annex_name =!= undefined"
)
_IS_WHOLE = "DynamicSlot =!= true && (size(AssignedGPUs) > 0 || size(OfflineGPUs) > 0 || TotalSlotGPUs > 0)"
_IS_DYNAMIC = "DynamicSlot =?= true && (size(AssignedGPUs) > 0 || GPUs > 0)"
_OF_A_CLAIM = """
    Name DynamicSlot BackfillSlot State Activity AssignedGPUs GPUs
    GlobalJobId RemoteUser AccountingGroup RemoteProject RemoteScheddName
""".split()  # noqa: SIM905
_OF_THE_NODE = """
    PartitionableSlot Start Draining Offline OfflineGPUs DetectedGPUs TotalSlotGPUs Cpus Memory
    ChildRemoteUser ChildCpus ChildMemory GPUs_DeviceName GPUs_Capability GPUsQuarantine
""".split()  # noqa: SIM905
# Without our monitor's GPUsStatus, only the ads that AvailableGPUs refers to give each GPU's model.
_QUERIES = {
    f"{_IS_WHOLE} && !isUndefined(GPUsStatus)": [*_OF_A_CLAIM, *_OF_THE_NODE, "GPUsStatus"],
    f"{_IS_WHOLE} && isUndefined(GPUsStatus)": [*_OF_A_CLAIM, *_OF_THE_NODE, "AvailableGPUs"],
    f"{_IS_DYNAMIC} && !isUndefined(GPUsStatus)": _OF_A_CLAIM,
    f"{_IS_DYNAMIC} && isUndefined(GPUsStatus)": [*_OF_A_CLAIM, "AvailableGPUs"],
}

# msgspec evaluates these, which Python 3.9 can't do for `X | None`.
MaybeText = Optional[str]
MaybeFloat = Optional[float]


class SlotClaim(Struct, frozen=True, gc=False):
    """One slot's claim on a GPU."""

    part: float  # of the device: less than 1 where slots share it
    job: MaybeText  # its GlobalJobId; None if the claim has no job
    owner: MaybeText
    acct_group: MaybeText = None
    project: MaybeText = None
    schedd: MaybeText = None
    pool: MaybeText = None  # the schedd's own collector, if it flocks here
    backfill: bool = False


class GpuState(Struct, frozen=True, gc=False):
    """A row of `gpu_states`, without its times. docs/archive.md describes the columns."""

    device: str
    gpu: str
    machine: str
    gpu_id: str
    model: MaybeText = None
    profile: MaybeText = None
    share: float = 1.0
    memory: MaybeFloat = None
    capability: MaybeFloat = None
    is_transient: bool = False
    state: str = "free"  # held, backfill or claimed if it has claims, and else its condition
    condition: str = "free"  # what the part of it that nobody claims is doing
    detail: MaybeText = None
    owners: tuple[str, ...] = ()  # of the stale contexts that block it, or of the jobs that strand it
    claims: tuple[SlotClaim, ...] = ()

    def absent(self, condition: str, detail: str | None = None) -> GpuState:
        """The same device, when the collector says nothing of it."""
        return structs.replace(
            self, state=condition, condition=condition, detail=detail, owners=(), claims=()
        )


class PoolSample(NamedTuple):
    time: int
    gpus: list[GpuState]
    collector_start: float | None = (
        None  # It tells a collector that has restarted, and forgotten its machines.
    )
    schedds: Sequence[Ad] = ()  # their own ads


def transient_constraint() -> str:
    """The ClassAd expression that selects the slots of machines that come and go."""
    if not (of_the_site := knob(TRANSIENT_KNOB)):
        return _IS_TRANSIENT
    try:
        Constraint([of_the_site])
    except UserError:
        raise UserError(f"{TRANSIENT_KNOB} is not a ClassAd expression: {of_the_site}") from None
    # As in any constraint, a number other than 0 is true.
    return f"{_IS_TRANSIENT} || (({of_the_site}) && true) =?= true"


def sample_pool(pool: Pool) -> PoolSample:
    """Asks the collector alone. Raises UserError if it doesn't answer."""
    label = pool.known_collector()
    question = partial(_ask, pool.collector, label, transient_constraint())
    *_, (_, answer) = ask_each({"": question}, min(pool.timeout, COLLECTOR_TIMEOUT))
    if isinstance(answer, Failure):
        raise UserError(f"the collector {label} did not answer: {answer.cause}")
    sample: PoolSample = answer
    return sample


def _ask(address: str | None, label: str, transient: str) -> Iterator[PoolSample | bool]:
    """Yields the sample last, and before it a sign of life after each query."""
    began, query, kinds = int(time.time()), htcondor2.Collector(address).query, htcondor2.AdType
    slots = []
    for constraint, attributes in _QUERIES.items():
        wanted = set(map(str.lower, attributes)) - {"availablegpus"}
        for ad in query(kinds.Startd, constraint, attributes):
            described = (
                [it.lower() for it in ad if it[:5] == "GPUs_"] if "AvailableGPUs" in attributes else ()
            )
            slots.append(plain_slot(ad, wanted.union(described) if described else wanted))
        yield True
    transients = {
        str(ad.get("Name")) for ad in query(kinds.Startd, f"{_IS_WHOLE} && ({transient})", ["Name"])
    }
    of_schedds = ["Name", "MyAddress", "CondorVersion", "CollectorHost"]
    schedds = [from_classad(ad) for ad in query(kinds.Schedd, "true", of_schedds)]
    collectors = [from_classad(ad) for ad in query(kinds.Collector, "true", ["Machine", "DaemonStartTime"])]
    pools = home_pools(schedds, [label, *filter(None, (text(ad.get("machine")) for ad in collectors))])
    start = max(filter(None, (number(ad.get("daemonstarttime")) for ad in collectors)), default=None)
    yield PoolSample(began, gpu_states(slots, transients, pools), start, schedds)


def home_pools(schedds: Iterable[Ad], own_names: Sequence[str]) -> dict[str, str]:
    """The collector of each schedd that belongs to another pool than the one with these names."""

    def hosts(collectors: str) -> list[str]:
        return [re.sub(r"^<|(:\d+)?(\?.*|>)?$", "", it) for it in collectors.replace(",", " ").split()]

    ours = hosts(" ".join(own_names))
    return {
        str(ad.get("name")): home
        for ad in schedds
        if (home := text(ad.get("collectorhost")))
        and not any(same_machine(one, other) for one in hosts(home) for other in ours)
    }


def gpu_states(
    slots: Iterable[Ad], transients: Iterable[str] = (), pools: Mapping[str, str] | None = None
) -> list[GpuState]:
    """Each device once. `transients` name the slots that come and go, and `pools` are by schedd."""
    startds = defaultdict(list)
    for ad in slots:
        startds[str(ad.get("name")).split("@", 1)[-1]].append(ad)
    transient = {name.split("@", 1)[-1] for name in transients}
    found: dict[str, GpuState] = {}
    # A pilot may run on a GPU that its host offers to the same pool.
    for name in sorted(startds, key=lambda name: (name in transient, len(name), name)):
        for state in _Startd(name, startds[name], pools or {}).states(name in transient):
            found.setdefault(state.device, state)
    return list(found.values())


class _Startd:
    """The GPU slots of one startd."""

    def __init__(self, name: str, slots: Sequence[Ad], pools: Mapping[str, str]) -> None:
        self._name, self._machine, self._pools = name, name.rpartition("@")[2], pools
        self._slots = sorted(slots, key=lambda ad: (ad.get("backfillslot") is True, str(ad.get("name"))))
        self._whole = [ad for ad in self._slots if ad.get("dynamicslot") is not True]
        self._statuses = {it.get("Id"): it for ad in self._whole for it in nested_ads(ad.get("gpusstatus"))}
        self._discovered = {it.get("Id"): it for ad in slots for it in ad.values() if type(it) is dict}
        self._offline = {it for ad in self._whole for it in gpu_ids(ad.get("offlinegpus"))}
        self._quarantined = {
            gpu_id: text(entry.get("Cause"))
            for ad in self._whole
            for entry in nested_ads(ad.get("gpusquarantine"))
            for gpu_id in gpu_ids(entry.get("Ids"))
        }

    def states(self, is_transient: bool) -> Iterator[GpuState]:
        homes, claims = self._homes_and_claims()
        for gpu_id, slots in homes.items():
            gpu, own = self._gpu(gpu_id, slots[0]), tuple(claims.get(gpu_id, ()))
            is_unique = self._name == self._machine or gpu_id.startswith(("GPU-", "MIG-"))
            # As `JobRun.place_of` names it: each pilot on a host counts its own GPUs from CUDA0.
            name = gpu_id if is_unique else gpu.uuid or f"{gpu_id}@{self._name}"
            condition = self._condition(gpu_id, slots, own)
            state = condition[0]
            if own:
                jobs = [claim.backfill for claim in own if claim.job]
                state = "claimed" if not jobs else "backfill" if all(jobs) else "held"
            device, shown = device_names((self._machine, name))
            capability = self._discovered.get(gpu_id, {}).get("Capability", slots[0].get("gpus_capability"))
            kind = gpu.model, gpu.profile, whole_device(gpu).share, gpu.memory_total, number(capability)
            yield GpuState(
                str(device), str(shown), self._machine, name, *kind, is_transient, state, *condition, own
            )

    def _homes_and_claims(self) -> tuple[dict[str, list[Ad]], dict[str, list[SlotClaim]]]:
        """By each GPU's id: the static or partitionable slots that offer it, and the claims on it."""
        homes: dict[str, list[Ad]] = {}
        shares: Counter[tuple[str, bool]] = Counter()  # Backfill slots list the same GPUs again.
        for ad in self._whole:
            is_backfill, ids = ad.get("backfillslot") is True, gpu_ids(ad.get("assignedgpus"))
            if not ids and not is_backfill:
                # Where GPUs are a bare count, they are numbered here.
                ids = [
                    f"#{len(homes) + n}" for n in range(int(within(ad.get("totalslotgpus"), MAX_GPUS) or 0))
                ]
            for gpu_id in ids:
                if not (is_backfill and shares[gpu_id, False]):
                    homes.setdefault(gpu_id, []).append(ad)
                shares[gpu_id, is_backfill] += 1
        nameless = iter([gpu_id for gpu_id in homes if gpu_id[0] == "#"])
        # No slot lists a GPU that was offline when the startd started.
        for ad in self._whole if self._offline else ():
            for gpu_id in sorted(self._offline.intersection(gpu_ids(ad.get("detectedgpus")))):
                homes.setdefault(gpu_id, [ad])
        claims = defaultdict(list)
        for ad in self._slots:
            if ad.get("state") in ("Claimed", "Preempting") and ad.get("partitionableslot") is not True:
                ids = gpu_ids(ad.get("assignedgpus"))
                ids = ids or [
                    it for _, it in zip(range(int(within(ad.get("gpus"), MAX_GPUS) or 0)), nameless)
                ]
                for gpu_id in dict.fromkeys(ids):
                    offered = shares[gpu_id, ad.get("backfillslot") is True] or 1
                    claims[gpu_id].append(self._claim(ad, min(ids.count(gpu_id) / offered, 1.0)))
        return homes, claims

    def _claim(self, ad: Ad, part: float) -> SlotClaim:
        job = text(ad.get("globaljobid")) if ad.get("activity") != "Idle" else None
        owner = _account(ad.get("remoteuser"))
        schedd = job.partition("#")[0] if job else text(ad.get("remotescheddname"))
        group, project = group_of(text(ad.get("accountinggroup")), owner), text(ad.get("remoteproject"))
        pool = self._pools.get(schedd or "")
        return SlotClaim(part, job, owner, group, project, schedd, pool, ad.get("backfillslot") is True)

    def _gpu(self, gpu_id: str, slot: Ad) -> Gpu:
        gpu = read(self._statuses.get(gpu_id, {}), Gpu)
        if gpu.model:
            return gpu
        found = self._discovered.get(gpu_id, {})
        gpu = named_gpu(text(found.get("DeviceName")) or text(slot.get("gpus_devicename")))
        return gpu._replace(memory_total=number(found.get("GlobalMemoryMb")) or gpu.memory_total)

    def _condition(
        self, gpu_id: str, slots: Sequence[Ad], claims: Sequence[SlotClaim]
    ) -> tuple[str, str | None, tuple[str, ...]]:
        """The columns `condition`, `detail` and `owners`."""
        status = self._statuses.get(gpu_id, {})
        if all(ad.get("offline") is True for ad in slots):
            return "down", "it hibernates", ()
        if gpu_id in self._quarantined:
            return "quarantine", self._quarantined[gpu_id], ()
        if gpu_id in self._offline or status.get("Health") in SICK_HEALTH:
            return "offline", None if gpu_id in self._offline else status["Health"], ()
        if contexts := blocking_contexts(status):
            largest_first = sorted(contexts, key=lambda it: -(number(it.get("Memory")) or 0))
            owners = dict.fromkeys(filter(None, (text(it.get("Owner")) for it in largest_first)))
            return "blocked", text(largest_first[0].get("Name")), tuple(owners)
        if all(ad.get("state") == "Drained" or ad.get("draining") is True for ad in slots):
            return "draining", None, ()
        if all(ad.get("start") is False or ad.get("state") == "Owner" for ad in slots):
            return "closed", None, ()
        # A job that has the whole GPU gives its CPUs and memory back with it.
        if sum(claim.part for claim in claims if not claim.backfill) < 0.999:
            shortages = list(map(_shortage, slots))
            if shortages[0] and all(shortages):
                return "stranded", *shortages[0]
        return "free", None, ()


def _shortage(slot: Ad) -> tuple[str, tuple[str, ...]] | None:
    """What a partitionable slot has run out of, and the owners who have most of it."""
    for name, least, words in ("cpus", 1, "no CPU left"), ("memory", LEAST_MEMORY, "no memory left"):
        left, users, amounts = number(slot.get(name)), slot.get("childremoteuser"), slot.get(f"child{name}")
        if slot.get("partitionableslot") is True and left is not None and left < least and amounts != []:
            taken: defaultdict[str | None, float] = defaultdict(float)
            for user, amount in zip(users, amounts) if type(users) is type(amounts) is list else ():
                taken[_account(user)] += number(amount) or 0
            return words, tuple(sorted(sorted(filter(None, taken), key=lambda it: -taken[it])[:MOST_FILLERS]))
    return None


def _account(user: Any) -> str | None:
    return (text(user) or "").partition("@")[0] or None
