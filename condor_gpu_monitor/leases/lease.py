"""A lease, and how its machine and GPUs are told apart from others."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple, Optional

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.models import ModelPattern, board_of, words
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.leases.holder import Holder, holder

MAX_NAME = 255
MAX_REASON = 2000
MAX_GPUS = 256
_ANY = "any-"

# A model and a slice's profile.
Kind = tuple[Optional[str], Optional[str]]


# A node that enforces leases says so this often, in seconds, and counts as silent after five misses.
HEARTBEAT = 60
SILENT_AFTER = 5 * HEARTBEAT


class LeasedGpu(NamedTuple):
    id: str  # as in AssignedGPUs, or any-1, any-2 and so on in a count lease
    model: str | None = None
    profile: str | None = None
    share: float = 1.0
    among: int | None = None  # how many of its kind the machine has

    @property
    def kind(self) -> Kind:
        return board_of(self.model), self.profile

    def is_like(self, device: Kind) -> bool:
        """Its model may be as someone typed it, unless its machine has said how many it has."""
        return is_like(self.kind, device, bool(self.among))


class Lease(NamedTuple):
    """Times are Unix times. It holds from `start` up to, but not at, `end`."""

    owner: str
    reason: str
    machine: str
    gpus: tuple[LeasedGpu, ...]
    start: int
    expires: int
    group: str | None = None
    project: str | None = None
    released: int | None = None
    id: int = 0
    enforced: int | None = None  # since when its machine is known to enforce leases

    @property
    def is_count(self) -> bool:
        return self.gpus[0].id.startswith(_ANY)

    @property
    def counted_from(self) -> int:
        """From then to its end, any GPU of the same kind on its machine does as well as one that it names."""
        if self.is_count:
            return self.start
        return self.end if self.enforced is None else min(max(self.enforced, self.start), self.end)

    @property
    def holder(self) -> Holder:
        return holder(self.owner, self.group)

    @property
    def model(self) -> str | None:
        """Of its GPUs, where they are alike."""
        names = {kind_name(gpu.kind) for gpu in self.gpus}
        return names.pop() if len(names) == 1 else None

    @property
    def gpus_in_words(self) -> str:
        if self.is_count:
            return f"any {len(self.gpus)} {self.model or 'GPU(s)'}"
        return ", ".join(gpu.id for gpu in self.gpus)

    @property
    def end(self) -> int:
        return self.expires if self.released is None else max(min(self.released, self.expires), self.start)

    def status(self, now: float) -> str:
        if self.released is not None:
            return "released"
        return "upcoming" if now < self.start else "active" if now < self.expires else "expired"

    def is_for(self, owner: str | None, group: str | None) -> bool:
        """Whether a job of this owner and accounting group is one that the GPUs were reserved for."""
        return self.holder.includes(holder(owner, group))


def any_gpus(count: int, like: LeasedGpu) -> tuple[LeasedGpu, ...]:
    """Those of a count lease."""
    if not 0 < count <= MAX_GPUS:
        raise UserError(f"a lease has 1 to {MAX_GPUS} GPUs")
    return tuple(like._replace(id=f"{_ANY}{number}") for number in range(1, count + 1))


@lru_cache(maxsize=1024)
def kind_name(kind: Kind) -> str | None:
    return " ".join(filter(None, (kind[0], kind[1] and f"MIG {kind[1]}"))) or None


@lru_cache(maxsize=1024)
def is_like(leased: Kind, device: Kind, in_full: bool) -> bool:
    """A kind that isn't known is like any. A model `in_full` is not its variant, as H200 is not H200 NVL."""
    if not any(leased) or not any(device):
        return True
    if in_full and leased[0] and device[0] and words(leased[0])[-1] != words(board_of(device[0]) or "")[-1]:
        return False
    pattern = ModelPattern.of(leased[0] or "*", leased[1] or "")
    same_slice = pattern.profile == (device[1] and device[1].lower())
    return same_slice and (not device[0] or pattern.matches(*device))


@lru_cache(maxsize=1 << 15)
def gpu_key(machine: str, gpu_id: str) -> tuple[str, str]:
    """The same for a machine's short and full names, and for a GPU's short and full UUIDs."""
    short_id = (
        gpu_id[:12] if re.fullmatch(r"GPU-[0-9a-f]{8}-[0-9a-f-]{27}", gpu_id, re.IGNORECASE) else gpu_id
    )
    return host_key(machine), short_id.lower()


def host_key(machine: str) -> str:
    host = machine.lower()
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def same_machine(one: str, other: str) -> bool:
    shorter, longer = sorted((f"{one.lower()}.", f"{other.lower()}."), key=len)
    return longer.startswith(shorter)


def checked(lease: Lease) -> Lease:
    texts = {"owner": lease.owner, "reason": lease.reason, "machine": lease.machine}
    for name, value in texts.items():
        if not value.strip():
            raise UserError(f"the {name} is empty")
    others = {"group": lease.group, "project": lease.project}
    for name, optional in (*texts.items(), *others.items(), *(("model", gpu.model) for gpu in lease.gpus)):
        check_text(name, optional or "")
    check_machine(lease.machine)
    if not 0 < len(lease.gpus) <= MAX_GPUS:
        raise UserError(f"a lease has 1 to {MAX_GPUS} GPUs")
    for gpu in lease.gpus:
        if not re.fullmatch(r"[A-Za-z][\w./:-]{1,99}", gpu.id, re.ASCII) or not re.search(r"\d|-", gpu.id):
            raise UserError(f"{gpu.id!r} is not a GPU's id as in AssignedGPUs, such as GPU-1a2b3c4d or CUDA0")
    if lease.expires <= lease.start:
        raise UserError(
            f"the expiry, {show_time(lease.expires)}, is not after the start, {show_time(lease.start)}"
        )
    distinct = {gpu_key(lease.machine, gpu.id): gpu for gpu in lease.gpus}
    return lease._replace(gpus=tuple(distinct[key] for key in sorted(distinct)))


def check_machine(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError(f"{name!r} is not a machine's name")


def check_text(name: str, value: str) -> None:
    limit = MAX_REASON if name == "reason" else MAX_NAME
    if len(value) > limit:
        raise UserError(f"the {name} is longer than {limit} characters")
    if re.search("[\ud800-\udfff]", value):
        raise UserError(f"the {name} is not valid UTF-8")
