"""The machine, GPUs and owner that a new lease names, checked against the collector where there is one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import cached_property

from condor_gpu_monitor.common.attributes.reading import named_gpu, text
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.host.users import account_names, is_account
from condor_gpu_monitor.common.names import ModelPattern, machine_key, owner_key, same_machine
from condor_gpu_monitor.leases.lease import Lease, LeasedGpu, any_gpus, is_gpu_id, kind_name
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.ads.queries import Pool
from condor_gpu_monitor.pool.reports.leases.devices import Machine, Machines

_MOST_NAMES = 20  # that are checked for typing mistakes


class GpuFinder:
    """Looks up a lease's GPUs in the collector. For the machine `fresh`, it asks the startd too."""

    def __init__(self, pool: Pool, fresh: str | None = None) -> None:
        self._pool, self._fresh = pool, fresh
        self._unchecked: dict[str, None] = {}
        self._why_unknown = "the collector knows no such machine with GPUs"

    @cached_property
    def machines(self) -> Machines:
        try:
            ads = self._pool.gpu_slots().ads
        except UserError as error:
            self._why_unknown = str(error)
            return Machines([])
        theirs = (ad for ad in ads if self._fresh and same_machine(str(ad.get("machine")), self._fresh))
        for address, fresh in self._pool.ask_startds(
            {text(ad.get("myaddress")) or "" for ad in theirs} - {""}
        ):
            ads = [*(ad for ad in ads if ad.get("myaddress") != address), *fresh] if fresh else ads
        return Machines(map(LiveSlot, ads))

    def warnings(self, leases: Iterable[Lease], known_owners: Iterable[str]) -> Iterator[str]:
        """Warnings of machines and owners that may be mistyped, and of leases that won't be enforced."""
        leases, names = list(leases), list(self._unchecked)
        if names and self._pool.label:
            hints = "".join(map(self._near_machines, names[:_MOST_NAMES]))
            yield f"the GPUs of {', '.join(names)} were not checked: {self._why_unknown}{hints}"
        yield from self._on_owners(leases, known_owners)
        machines = map(self.machines.named, dict.fromkeys(lease.machine for lease in leases))
        lax = [machine.name for machine in machines if machine.slots and not machine.enforces]
        if lax and self.machines.any_enforces:
            yield f"any job can take the GPUs of {', '.join(lax)}: run `configure --with leases` there"
        if any(lease.group and lease.enforced for lease in leases):
            yield "users can name any accounting group, and so use its lease, unless the access point checks"

    def _near_machines(self, name: str) -> str:
        known = {machine_key(slot.machine): slot.machine for slot in self.machines.slots}
        near = [known[it] for it in get_close_matches(machine_key(name), known, cutoff=0.7)]
        return f"; for {name}, did you mean {' or '.join(near)}?" if near else ""

    def _on_owners(self, leases: list[Lease], known_owners: Iterable[str]) -> Iterator[str]:
        """Warnings of owners who have no account here, no claim in the pool and no earlier lease."""
        known = {owner_key(name) for name in (*known_owners, *(it.owner for it in self.machines.slots))}
        unknown_owners = {lease.owner: lease for lease in leases if lease.holder.user not in known}
        owners = [it for it in unknown_owners if not is_account(it.partition("@")[0])][:_MOST_NAMES]
        known.update(owner_key(name) for name in (account_names() if owners else ()))
        for lease in map(unknown_owners.__getitem__, owners):
            near = get_close_matches(lease.holder.user, known - {""}, cutoff=0.75)
            if lease.holder.user not in known and (near or (lease.enforced and not lease.group)):
                hint = (
                    f"did you mean {' or '.join(near)}?"
                    if near
                    else "only that account's jobs will get the GPUs"
                )
                yield f"the owner {lease.owner!r} has no account here, no claim and no earlier lease; {hint}"

    def as_entered(self, lease: Lease, now: int) -> Lease:
        return lease._replace(enforced=now if self.machines.named(lease.machine).enforces else None)

    def find(self, name: str, ids: list[str], model: str | None, count: int | None) -> tuple[LeasedGpu, ...]:
        """The machine's GPUs with these ids, or any `count` of the model, or with neither all of them."""
        machine = self.machines.named(name)
        if not machine.gpus:
            return self._unknown(name, ids, model, count)
        full_names = sorted({slot.machine for slot in machine.slots})
        if len(full_names) > 1:
            raise UserError(f"{name} could be {' or '.join(full_names)}")
        if count is not None:
            return _any_of(machine, count, model)
        gpus = [gpu for it in ids for gpu in _meant_by(machine, it)] or machine.gpus
        return tuple(gpu._replace(model=gpu.model or model) for gpu in gpus)

    def _unknown(
        self, name: str, ids: list[str], model: str | None, count: int | None
    ) -> tuple[LeasedGpu, ...]:
        if count is None and (not ids or any(map(_index, ids))):
            why = f"they can't be looked up: {self._why_unknown}{self._near_machines(name)}"
            if ids:
                raise UserError(f"an index is not a GPU's id, and for the GPUs of {name}, {why}")
            raise UserError(f"name the GPUs of {name}, since {why}")
        for odd in (it for it in ids if not is_gpu_id(it)):
            raise UserError(
                f"{odd!r} is not a GPU's id as in AssignedGPUs, such as GPU-1a2b3c4d or CUDA0; "
                "to lease by model, give a model and a count"
            )
        self._unchecked[name] = None
        if count is None:
            return tuple(LeasedGpu(it, model) for it in ids)
        return any_gpus(count, _typed(model))


def _typed(model: str | None) -> LeasedGpu:
    """A GPU of a model or MIG profile as someone typed it."""
    pattern = ModelPattern.of(model or "*")
    if pattern.model == "any":
        return LeasedGpu("")
    if not pattern.profile:
        return LeasedGpu("", model)
    board = None if pattern.model == "*" else " ".join((model or "").split())[: len(pattern.model)]
    return LeasedGpu("", board, pattern.profile, named_gpu(f"{board or ''} MIG {pattern.profile}").share)


def _index(name: str) -> re.Match[str] | None:
    return re.fullmatch(r"#?(\d{1,4})", name, re.ASCII)


def _meant_by(machine: Machine, name: str) -> list[LeasedGpu]:
    index = _index(name)
    found = machine.at_index(int(index[1])) if index else list(filter(None, [machine.named(name)]))
    if not found:
        ids = ", ".join(sorted(gpu.id for gpu in machine.gpus))
        what = f"whose monitor gives it the index {index[1]}" if index else repr(name)
        raise UserError(f"{machine.name} has no GPU {what}; it has {ids}")
    return found


def _any_of(machine: Machine, count: int, model: str | None) -> tuple[LeasedGpu, ...]:
    alike = machine.kinds_like(_typed(model).kind)
    if len(alike) != 1:
        kinds = machine.kinds_like((None, None))
        has = ", ".join(
            f"{gpu.among} {kind_name(kind) or 'of no known model'}" for kind, gpu in kinds.items()
        )
        problem = "several kinds of GPU, so name one with --model" if alike else f"no GPU like {model!r}"
        raise UserError(f"{machine.name} has {problem}; it has {has}")
    (gpu,) = alike.values()
    gpus = any_gpus(count, gpu._replace(model=gpu.model or model))
    if count > (gpu.among or count):
        raise UserError(f"{machine.name} has only {gpu.among} {kind_name(gpu.kind) or 'GPU(s)'}")
    return gpus
