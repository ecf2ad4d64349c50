"""The GPUs that are installed: from a site's sheet, or from the collector."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from condor_gpu_monitor.common.attributes.reading import Gpu
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.inputs.cells import Choice, Model, count
from condor_gpu_monitor.common.inputs.sheet import (
    FROM,
    LAST_DAY,
    MACHINE,
    UNTIL,
    Layout,
    Row,
    Sheet,
    SheetColumn,
)
from condor_gpu_monitor.common.names import ModelPattern, board_of, machine_key, same_machine
from condor_gpu_monitor.leases.lease import check_machine
from condor_gpu_monitor.pool.ads.live import LiveSlot
from condor_gpu_monitor.pool.allocation.shares import gpu_name, whole_device
from condor_gpu_monitor.pool.history.coverage import Period

COLLECTOR = "the collector as it is now"
MOST_GPUS = 10_000  # in one row
MOST_MACHINES = 100_000
_IN_SERVICE = "active", "in service", "in use", "production", "online", "up", "installed", "ok", "yes"
_GONE = "retired", "removed", "decommissioned"
LAYOUT = Layout(
    {
        "Machine": MACHINE._replace(headings=f"{MACHINE.headings}, nodelist, hostlist"),
        "Model": SheetColumn(Model(), "gpu model, gpu type, gpu, gpu name"),
        "Count": SheetColumn(
            count(MOST_GPUS), "gpus, total gpus, quantity, qty, number, num gpus, no of gpus, # gpu"
        ),
        "From": FROM._replace(headings=f"{FROM.headings}, installed, install, in service, commissioned"),
        "Until": UNTIL._replace(headings=f"{UNTIL.headings}, retired, removed, decommissioned"),
        "Last day": LAST_DAY,
        "Status": SheetColumn(Choice({it: it in _IN_SERVICE for it in (*_IN_SERVICE, *_GONE)}), "state"),
    },
    ["Machine", "Model", "Count"],
    r"retire|commission|install|remov|online|offline|service\b(?! tag)|broken|faulty|failed|spare|availab"
    r"|\b(nodes|machines|hosts|servers|(node|machine|host|server) count|mig|profile|slices?|down|share)\b",
)


class Installed(NamedTuple):
    """A number of GPUs of one model on one machine, for a period."""

    machine: str
    model: str | None
    gpus: float
    during: Period
    gpu: str | None = None  # as `--by gpu` names it, if the row is one known device


class GpuInventory(NamedTuple):
    """The installed GPUs, and where that knowledge is from."""

    rows: list[Installed]
    source: str  # as a sentence says where it is from
    warnings: list[str]
    devices: Mapping[str, Gpu]  # by id, those of the collector's whose ids are unique


def read_inventory(path: str, now: float) -> GpuInventory:
    sheet = Sheet(path, LAYOUT, now)
    rows: list[Installed] = []
    listed: defaultdict[object, list[tuple[str, int]]] = defaultdict(list)  # machines, with their lines

    def add(row: Row) -> None:
        if empty := [column for column in LAYOUT.required if column not in row.values]:
            raise UserError(f"it has no {', '.join(empty)}")
        during = Period(*row.period("From", "Until"))
        if row.values.get("Status") is False and during.until == Period().until:
            raise UserError(f"its Status is {row.texts['Status']!r}, so it needs an Until")
        model = row.values["Model"]
        for machine in _machines(row.values["Machine"], MOST_MACHINES - len(rows)):
            check_machine(machine)
            alike = listed[machine_key(machine), ModelPattern.of(model).key, during]
            if line := next((line for other, line in alike if same_machine(other, machine)), None):
                raise UserError(
                    f"it repeats line {line}; give those GPUs of {machine} one row, with their Count"
                )
            alike.append((machine, row.line))
            rows.append(Installed(machine, model, int(row.values["Count"]), during))

    if not sheet.read(add, f"the inventory {path} has bad rows:"):
        raise UserError(f"the inventory {path} has no rows")
    return GpuInventory(rows, path, sheet.warnings, {})


def _machines(name: str, most: int) -> list[str]:
    """The machine, or each machine of a range as Slurm writes it, such as gpu[01-04,07]."""
    found = re.fullmatch(r"([^][]*)\[((?:\d{1,9}(?:-\d{1,9})?(?:, ?|(?=\])))+)\]([^][]*)", name, re.ASCII)
    if not found:
        return [name]
    names: list[str] = []
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", found[2]):
        numbers = range(int(first), int(last or first) + 1)
        if not 0 < len(numbers) <= most - len(names):
            raise UserError(f"the range {name!r} runs backwards, or makes over {MOST_MACHINES:,} machines")
        names += [f"{found[1]}{number:0{len(first)}}{found[3]}" for number in numbers]
    return names


def inventory_of(slots: Iterable[LiveSlot]) -> GpuInventory:
    """Each device once, however many slots list it. A slice counts as its part of the board."""
    devices: dict[tuple[str, str | None], Installed] = {}
    named = {}
    for slot in slots:
        for gpu, _ in slot.gpus:
            # Each pilot on a host counts its own GPUs from CUDA0.
            is_unique = (gpu.id or "").startswith(("GPU-", "MIG-"))
            key = slot.machine if is_unique else str(slot.ad.get("name")).split("@", 1)[-1], gpu.id
            if is_unique and gpu.id and gpu.model:
                named[gpu.id] = gpu
            known = devices.get(key)
            if not (known and known.model):
                share = whole_device(gpu).share
                is_pilots = gpu.id and not is_unique and key[0] != slot.machine
                name = (gpu.uuid or f"{gpu.id}@{key[0]}") if is_pilots else gpu.id
                name = gpu_name((slot.machine, name)) if name else None
                devices[key] = Installed(slot.machine, board_of(gpu.model), share, Period(), name)
    return GpuInventory(list(devices.values()), COLLECTOR, [], named)
