"""Runs the checks of a machine that may have GPUs, side by side, within one deadline."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from condor_gpu_monitor.admin.diagnose import configuration, devices, live
from condor_gpu_monitor.admin.diagnose.delivery import check_delivery
from condor_gpu_monitor.admin.diagnose.finding import Finding, attempt, fail, note
from condor_gpu_monitor.admin.diagnose.probe import probe
from condor_gpu_monitor.admin.diagnose.roles import has_gpu_on_bus
from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.common.model import HUNG, OK
from condor_gpu_monitor.common.settings import STANDALONE_STATE_DIR
from condor_gpu_monitor.node.monitor.state.folder import is_paused
from condor_gpu_monitor.node.monitor.tracking.startd import opencl_properties
from condor_gpu_monitor.node.runtime.loop import describe
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.snapshot import Snapshot, is_current, read_snapshot
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.discovery import cuda_properties, lacks_cuda_order
from condor_gpu_monitor.node.startd.slots import Slots, query_ads, query_slots, split_ids

TOOL_SECONDS = 2.5
_DEADLINE = 8.5
# A monitor that a reconfig has just started or changed gets this long to show it.
_GRACE = 6.0
_LEASE_ATTRIBUTES = """
    Machine Start SlotType BackfillSlot GPUsLeases GPUsLeasesProblem GPUsLeasesUpdated
    GPUsLeasesRevision GPUsLeasesExported
""".split()  # noqa: SIM905


class _CondorQuery(threading.Thread):
    """Reads HTCondor's configuration and slots, while the drivers are probed."""

    def __init__(self, config: NodeConfig) -> None:
        super().__init__(daemon=True)
        self._config = config
        self.knobs: list[NodeConfig] = []
        self.slots: Slots | None = None
        self.ads: list[dict[str, Any]] = []
        self.more_properties: dict[str, dict[str, str]] = {}
        self.error = "it did not answer in time"

    @property
    def is_refused(self) -> bool:
        return any(words in self.error.upper() for words in ("DENIED", "AUTHENTICAT", "AUTHORIZ"))

    def run(self) -> None:
        try:
            self.knobs = [
                configuration.read_knobs(self._config, name, TOOL_SECONDS) for name in ("STARTD", "STARTER")
            ]
            self.ads = query_ads(self._config, [*live.SLOT_ATTRIBUTES, *_LEASE_ATTRIBUTES], TOOL_SECONDS)
            ids = sorted({name for ad in self.ads for name in split_ids(ad["assignedgpus"])})
            self.slots = query_slots(self._config, ids, TOOL_SECONDS)
            if any(name.startswith("OCL") for name in ids):
                self.more_properties.update(opencl_properties(TOOL_SECONDS))
            if lacks_cuda_order(self.slots.properties):
                self.more_properties.update(cuda_properties(self._config, 2 * TOOL_SECONDS))
        except Exception as error:
            self.error = describe(error)


def has_running_monitor(config: NodeConfig) -> bool:
    """Whether a monitor runs on this machine, under a startd or standalone."""
    return any(_is_fresh(_read(folder)) for folder in (config.settings()[0].state_dir, STANDALONE_STATE_DIR))


def diagnose_node(config: NodeConfig, state_dir: str | None, *, has_startd: bool) -> list[Finding]:
    began = time.monotonic()
    condor = _CondorQuery(config) if has_startd else None
    if condor:
        condor.start()
    settings = config.settings()[0]
    folder = state_dir or settings.state_dir
    inventory, worker_problem = probe(settings)
    if condor:
        condor.join(max(0.0, began + _DEADLINE - time.monotonic()))
        if not _has_gpus(inventory, condor, settings.sysfs):
            return [
                note("device", "there is no GPU on the PCI bus or in a slot, so there is nothing to measure")
            ]
    healthy = {name for name, state in inventory.states.items() if state.health == OK and state.updated}
    accounting = bool(condor and condor.knobs and configuration.is_accounting(condor.knobs[0]))
    expects_monitor = bool(condor and condor.slots and condor.slots.slots and accounting)
    if not expects_monitor and not state_dir and (not condor or not _is_fresh(_read(folder))):
        folder = (
            STANDALONE_STATE_DIR
            if os.path.exists(STANDALONE_STATE_DIR) and not os.path.exists(folder)
            else folder
        )
    snapshot = _await_snapshot(folder, healthy, began + _GRACE if expects_monitor else 0.0)

    checks: list[Callable[[], Iterable[Finding]]] = [
        lambda: devices.check_drivers(inventory, worker_problem),
        lambda: devices.check_devices(inventory, _models(inventory, snapshot, condor)),
    ]
    if condor:
        checks.append(lambda: _check_condor(config, condor, inventory, accounting, snapshot))
    if expects_monitor or state_dir or _is_fresh(snapshot):
        checks.append(lambda: live.check_monitor(snapshot, config.log_file, healthy))
    if condor and expects_monitor:
        checks.append(lambda: live.check_slot_ads(condor.ads))
    if condor and condor.knobs:
        # Only here, since the bundle for pilots lacks the library that reads leases.
        from condor_gpu_monitor.admin.diagnose.leases import check_leases

        checks.append(lambda: check_leases(condor.knobs[0], condor.ads, time.time()))
    return attempt(*checks)


def _has_gpus(inventory: Inventory, condor: _CondorQuery, sysfs: str) -> bool:
    """Whether the machine may have GPUs. A driver's library is no sign: sites use one image everywhere."""
    is_unknown = not inventory.sources or any(source.health == HUNG for source in inventory.sources.values())
    return bool(
        inventory.states or is_unknown or (condor.slots and condor.slots.slots) or has_gpu_on_bus(sysfs)
    )


def _check_condor(
    config: NodeConfig, condor: _CondorQuery, inventory: Inventory, accounting: bool, snapshot: Snapshot | str
) -> Iterator[Finding]:
    if condor.slots:
        inventory.learn_properties(condor.slots.properties)
        inventory.learn_properties(condor.more_properties)
        yield from devices.check_ids(inventory, condor.slots)
    if condor.knobs:
        yield from configuration.check_configuration(config, condor.knobs[0], condor.slots)
    if accounting and condor.knobs[0].get("STARTD_CRON_GPUS_MONITOR_EXECUTABLE"):
        yield from configuration.check_way_to_job_ad(*condor.knobs)
        running = snapshot if not isinstance(snapshot, str) and _is_fresh(snapshot) else None
        yield from check_delivery(config, running, TOOL_SECONDS)
        if running and running["mode"] == "startd" and condor.slots:
            yield from live.check_jobs_are_seen(condor.slots, running)
    if not condor.slots and condor.is_refused and _knows_slots(snapshot):
        yield note(
            "slots", "the startd answers the monitor but not you", "run this as root to check the slots"
        )
    elif not condor.slots:
        yield fail(
            "slots",
            "startd-silent",
            f"the startd can't be asked: {condor.error}",
            "start HTCondor; see StartLog",
        )


def _knows_slots(snapshot: Snapshot | str) -> bool:
    if isinstance(snapshot, str) or not _is_fresh(snapshot):
        return False
    is_answered = snapshot["problems"].keys().isdisjoint(("startd", "startd access"))
    return is_answered and any(d["condor_ids"] for d in snapshot["devices"])


def _read(folder: str) -> Snapshot | str:
    try:
        return read_snapshot(folder)
    except UserError as error:
        return str(error)


def _is_fresh(snapshot: Snapshot | str) -> bool:
    return not isinstance(snapshot, str) and is_current(snapshot["time"], time.time())


def _await_snapshot(folder: str, healthy: set[str], until: float) -> Snapshot | str:
    while True:
        snapshot = _read(folder)
        if not isinstance(snapshot, str) and _is_fresh(snapshot):
            agrees = healthy <= {device["id"] for device in snapshot["devices"] if device["health"] == OK}
            if agrees or is_paused(folder):
                return snapshot
        if time.monotonic() > until:
            return snapshot
        time.sleep(0.2)


def _models(inventory: Inventory, snapshot: Snapshot | str, condor: _CondorQuery | None) -> dict[str, str]:
    """By board, what the monitor or the startd remembers of a GPU that no longer says what it is."""
    unnamed = [state for state in inventory.states.values() if state.device.id == state.board]
    remembered = [] if isinstance(snapshot, str) else snapshot["devices"]
    by_index = {
        (device["vendor"], device["index"]): f"{device['model']} ({device['id']})"
        for device in remembered
        if device["id"] not in inventory.states and not device["parent_id"]
    }
    properties = condor.slots.properties if condor and condor.slots else {}
    inventory.learn_properties(properties)
    unmatched = [
        f"{known['DeviceName']} ({name})"
        for name, known in properties.items()
        if "DeviceName" in known and not inventory.resolve(name)
    ]
    guess = " or ".join(unmatched)
    return {s.board: by_index.get((s.device.vendor, s.device.number)) or guess for s in unnamed}
