"""The drivers, each device and its figures, and HTCondor's ids for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from condor_gpu_monitor.admin.diagnose.finding import Finding, fail, note, ok
from condor_gpu_monitor.common.host.system import DRIVER_LOG, IS_WINDOWS
from condor_gpu_monitor.common.model import HUNG, LOST, NO_DRIVER, OK, STARTING
from condor_gpu_monitor.node.fitness import describe_quirks, symptoms
from condor_gpu_monitor.node.sampling.device_state import DeviceState
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.messages import ABSENT
from condor_gpu_monitor.node.startd.slots import Slots

_RESET = "run `condor_gpu_monitor pause`, reset the GPU (nvidia-smi -r) or reboot, then `resume`"
_PERSISTENCED = "if it is NVIDIA's, keep it loaded with `systemctl enable --now nvidia-persistenced`"
_PERSIST = None if IS_WINDOWS else _PERSISTENCED
_DCGM = None if IS_WINDOWS else "set GPU_MONITOR_DCGM = true, with nv-hostengine running"
_SLOW_START_SECONDS = 3.0
_FIXES = {
    LOST: f"look for Xid 79 in {DRIVER_LOG}; drain the node, {_RESET}",
    HUNG: f"look for Xid errors in {DRIVER_LOG}; {_RESET}",
    NO_DRIVER: "install or load the GPU driver; after a driver upgrade, reload its module or reboot",
}
_FIGURES = {
    "utilization": "utilization",
    "memory_used": "memory",
    "power": "energy",
    "temperature": "temperature",
    "sm_activity": "profiling counters",
}


def check_drivers(inventory: Inventory, worker_problem: str | None) -> Iterator[Finding]:
    if worker_problem:
        yield fail(
            "driver", "worker", worker_problem, "reinstall the package; if that doesn't help, the driver"
        )
    for name, source in inventory.sources.items():
        if source.health == OK and source.error:
            fix = "start nv-hostengine, set GPU_MONITOR_DCGMI, or switch GPU_MONITOR_DCGM off"
            yield fail("driver", "dcgm", f"{name}: {source.error}", fix)
        elif source.health == OK:
            yield ok("driver", f"{name} answers")
        elif source.health == STARTING:
            yield note("driver", f"{name}: {source.error}", _PERSIST)
        elif source.health != ABSENT:
            cause = "driver-hung" if source.health == HUNG else "no-driver"
            yield fail(
                "driver", cause, f"{name}: {source.error}", _FIXES.get(source.health, _FIXES[NO_DRIVER])
            )
    answers = [state.health == OK for state in inventory.states.values()]
    if answers and all(answers) and inventory.start_seconds > _SLOW_START_SECONDS:
        yield note("driver", f"the driver took {inventory.start_seconds:.0f} s to start and answer", _PERSIST)
    if inventory.sources and all(source.health == ABSENT for source in inventory.sources.values()):
        causes = "; ".join(source.error or name for name, source in inventory.sources.items())
        yield fail("driver", "no-driver", f"no GPU driver was found: {causes}", _FIXES[NO_DRIVER])


def check_devices(inventory: Inventory, models: Mapping[str, str]) -> Iterator[Finding]:
    """Findings on each device. `models` names, by board, the GPUs that can't report their own model."""
    for state in inventory.states.values():
        device = state.device
        label = models.get(state.board) if device.id == state.board else None
        label = label or f"{device.model} ({device.id})"
        if state.health != OK:
            if not device.parent_id:
                cause = f"gpu-{state.health}" if state.health in (LOST, HUNG) else "gpu-failing"
                yield fail("device", cause, f"{label}: {state.error}", _FIXES.get(state.health, _RESET))
        elif state.updated is None:
            yield fail("device", "gpu-hung", f"{label}: the GPU is hung: it gave no reading", _FIXES[HUNG])
        else:
            yield from _check_figures(state, label)


def _check_figures(state: DeviceState, label: str) -> Iterator[Finding]:
    device, metrics = state.device, state.metrics
    junk = [words for name, words in _FIGURES.items() if state.reasons.get(name) == "bad-values"]
    if {"utilization", "memory"} & set(junk):
        yield fail(
            "device", "gpu-junk", f"{label}: the driver gives impossible {' and '.join(junk)} values", _RESET
        )
        return
    have = [words for name, words in _FIGURES.items() if name in metrics]
    kind = "in slices; " if device.partitioned else ""
    version = f"; driver {device.driver_version}" if device.driver_version and not device.parent_id else ""
    yield ok("device", f"{label}: {kind}{', '.join(have) or 'no figures'}{version}")
    if metrics.get("ecc_uncorrected"):
        yield note("device", f"{label}: {metrics['ecc_uncorrected']:.0f} uncorrected ECC errors", _RESET)
    if unfit := state.hardware.unfit:
        yield fail("device", "gpu-unfit", f"{label} should get no new job: {unfit.cause}", unfit.remedy)
    for symptom, remedy in symptoms(metrics, device.max_memory_temperature):
        yield note("device", f"{label}: {symptom}", remedy)
    for quirk, handling in describe_quirks(state.quirks).values():
        yield note("device", f"{label}: {quirk}; {handling}")
    if device.partitioned:
        return
    dcgm = _DCGM if device.vendor == "nvidia" else None
    if "utilization" not in metrics:
        reason = state.reasons.get("utilization", "no-counters")
        yield note("device", f"{label}: no utilization ({reason}), so its jobs get no average", dcgm)
    elif "sm_activity" not in metrics and device.vendor == "nvidia":
        yield note(
            "device", f"{label}: no profiling counters ({state.reasons.get('sm_activity', 'no GPM')})", dcgm
        )
    if "memory_used" not in metrics:
        reason = state.reasons.get("memory_used", "no-memory-figure")
        yield note("device", f"{label}: no device memory ({reason}), so jobs get their processes' own")
    elif state.source == "nvml" and "memory_reserved" not in metrics:
        yield note("device", f"{label}: this old driver doesn't report its reserve, so it is estimated")


def check_ids(inventory: Inventory, slots: Slots) -> Iterator[Finding]:
    ids = list(dict.fromkeys(name for slot in slots.slots for name in slot.gpu_ids))
    found = {name: inventory.resolve(name) for name in ids}
    unknown = [name for name, state in found.items() if state is None]
    if not ids:
        fix = "run condor_gpu_discovery -properties; once it lists the GPUs, run condor_restart -startd"
        yield fail("ids", "no-gpu-slots", "the startd has no slot with GPUs", fix)
    elif not unknown:
        yield ok("ids", f"each of HTCondor's {len(ids)} ids names one device")
    elif inventory.why_unresolved() != "unknown-device":
        yield note("ids", f"{', '.join(unknown)} can't be matched until the fault above is cleared")
    else:
        fix = "restart the startd if the GPUs or slices changed; or else set GPU_MONITOR_DEVICE_MAP"
        yield fail("ids", "unknown-id", f"no device is certainly HTCondor's {', '.join(unknown)}", fix)
    for name, state in found.items():
        if state and not name.startswith(("GPU-", "MIG-")):
            device = state.device
            place = f", at {device.pci_address}" if device.pci_address else ""
            yield ok("ids", f"{name} is {device.model} ({device.id}){place}")
        if state and state.device.partitioned:
            message = f"HTCondor's {name} is a GPU that has since been sliced"
            yield fail("ids", "unknown-id", message, "run condor_restart -startd")
