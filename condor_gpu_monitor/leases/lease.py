"""A lease, what makes one valid, and how two versions of one differ."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple, Optional

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.times import show_time
from condor_gpu_monitor.common.names import (
    ModelPattern,
    board_of,
    gpu_key,
    group_key,
    model_words,
    owner_key,
    project_key,
    same_machine,
)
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
        """Whether a device is of this GPU's kind. The model is a typed, short name until `among` is known."""
        return is_like(self.kind, device, bool(self.among))


class Lease(NamedTuple):
    """GPUs of one machine, reserved from `start` up to, but not at, `end`. Times are Unix times."""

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
    withdrawn: bool = False  # It was entered in error, so it holds for no time.

    @property
    def is_count(self) -> bool:
        return self.gpus[0].id.startswith(_ANY)

    @property
    def counted_from(self) -> int:
        """The time from which the holder's job on any GPU of that kind and machine fills the lease."""
        if self.is_count:
            return self.start
        return self.end if self.enforced is None else min(max(self.enforced, self.start), self.end)

    @property
    def holder(self) -> Holder:
        return holder(self.owner, self.group)

    @property
    def model(self) -> str | None:
        """The model of its GPUs, or None if they differ."""
        return _common_model(self.gpus)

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
            return "withdrawn" if self.withdrawn else "released"
        return "upcoming" if now < self.start else "active" if now < self.expires else "expired"

    def is_for(self, owner: str | None, group: str | None) -> bool:
        """Whether a job of this owner and accounting group is one that the GPUs were reserved for."""
        return self.holder.includes(holder(owner, group))


def any_gpus(count: int, like: LeasedGpu) -> tuple[LeasedGpu, ...]:
    """The GPUs of a lease of any `count` GPUs of one kind."""
    if not 0 < count <= MAX_GPUS:
        raise UserError(f"a lease has 1 to {MAX_GPUS} GPUs")
    return tuple(like._replace(id=f"{_ANY}{number}") for number in range(1, count + 1))


@lru_cache(maxsize=1 << 14)
def _common_model(gpus: tuple[LeasedGpu, ...]) -> str | None:
    names = {kind_name(gpu.kind) for gpu in gpus}
    return names.pop() if len(names) == 1 else None


def kind_name(kind: Kind) -> str | None:
    return " ".join(filter(None, (kind[0], kind[1] and f"MIG {kind[1]}"))) or None


@lru_cache(maxsize=1024)
def is_like(leased: Kind, device: Kind, in_full: bool) -> bool:
    """Whether the device is of the leased kind. An unknown kind is like any.

    With `in_full`, the leased model is a full name, so H200 is not H200 NVL.
    """
    if not any(leased) or not any(device):
        return True
    if (
        in_full
        and leased[0]
        and device[0]
        and model_words(leased[0])[-1] != model_words(board_of(device[0]) or "")[-1]
    ):
        return False
    pattern = ModelPattern.of(leased[0] or "*", leased[1] or "")
    same_slice = pattern.profile == (device[1] and device[1].lower())
    return same_slice and (not device[0] or pattern.matches(*device))


def is_gpu_id(name: str) -> bool:
    """Whether the name has the form of an id that condor_gpu_discovery gives."""
    return bool(re.match(r"(?i)(gpu|mig)-|(gpu|cuda|ocl|hip)[_:]?\d+$|/dev/", name))


def differences(old: Lease, new: Lease) -> dict[str, str]:
    """A phrase for each field in which the leases differ, by the field's name. Spellings don't count."""
    ids = [[gpu_key("", gpu.id) for gpu in lease.gpus] for lease in (old, new)]
    models = old.model, new.model
    fields = [
        ("owner", old.owner, new.owner, owner_key(old.owner) == owner_key(new.owner)),
        ("machine", old.machine, new.machine, same_machine(old.machine, new.machine)),
        ("GPUs", old.gpus_in_words, new.gpus_in_words, ids[0] == ids[1]),
        ("model", *models, not new.model or bool(old.model and _is_same_kind(old.gpus[0], new.gpus[0]))),
        ("start", show_time(old.start), show_time(new.start), old.start == new.start),
        ("expiry", show_time(old.expires), show_time(new.expires), old.expires == new.expires),
        ("group", old.group, new.group, group_key(old.group) == group_key(new.group)),
        ("project", old.project, new.project, project_key(old.project) == project_key(new.project)),
        ("reason", old.reason, new.reason, old.reason == new.reason),
    ]
    return {
        name: f"the {name} {now or ''!r} in place of {was or ''!r}"
        for name, was, now, same in fields
        if not same
    }


def _is_same_kind(one: LeasedGpu, other: LeasedGpu) -> bool:
    """Whether the kinds are equal, or one is a typed name for the other's full name from the collector."""
    if bool(one.among) == bool(other.among):
        return len({ModelPattern.of(it.kind[0] or "*", it.profile or "").key for it in (one, other)}) == 1
    return other.is_like(one.kind) if one.among else one.is_like(other.kind)


def checked(lease: Lease) -> Lease:
    """The lease with its GPUs sorted and distinct. Raises UserError if it is not valid."""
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
        is_several = re.search(r"[][{,;]", name)
        hint = (
            "; this list or range isn't read, so give each machine a row" if is_several else ", such as node1"
        )
        raise UserError(f"{name[:MAX_NAME]!r} is not a machine's name{hint}")


def check_one_holder(kind: str, name: str, spaces_too: bool = False) -> None:
    """Refuse a list of owners or groups, which no job's would match. `spaces_too` refuses a person's name."""
    parts = re.split(r"\s*[,;/&+|\n]\s*|\s+and\s+" + r"|\s+" * spaces_too, name[:MAX_NAME].strip())
    if len(parts) > 1 and all(re.fullmatch(r"[\w.@<>' -]*(\([^()]*\))?", part) for part in parts):
        raise UserError(
            f"the {kind} {name[:MAX_NAME]!r} is not one name, such as user1 or physics; "
            "give each holder a lease, or lease to their accounting group"
        )


def check_text(name: str, value: str) -> None:
    limit = MAX_REASON if name == "reason" else MAX_NAME
    if len(value) > limit:
        raise UserError(f"the {name} is longer than {limit} characters")
    if re.search("[\ud800-\udfff]", value):
        raise UserError(f"the {name} is not valid UTF-8")
