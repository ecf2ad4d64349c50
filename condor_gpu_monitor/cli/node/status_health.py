"""What `status` says of the boards' hardware."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from condor_gpu_monitor.common.tables.text import format_table
from condor_gpu_monitor.node.fitness import symptoms
from condor_gpu_monitor.node.snapshot import DeviceEntry

_FIGURES = {
    "CHIP (C)": "temperature",
    "MEMORY (C)": "memory_temperature",
    "CLOCK (MHz)": "sm_clock",
    "POWER (W)": "power_instant",
    "ECC": "ecc_uncorrected",
    "REPLAYS": "pcie_replays",
}
_THROTTLES = {"throttle_thermal": "heat", "throttle_hardware": "brake", "throttle_power_cap": "power cap"}
_ACTIONS = {0: "none", 1: "reset", 2: "reboot", 3: "drain peers", 4: "drain and reset"}


def health_notes(boards: Sequence[tuple[str, DeviceEntry]]) -> Iterator[str]:
    """Yield the notes on the health of `boards`, each of which is paired with its display name."""
    for name, board in boards:
        if unfit := board.get("unfit"):
            yield f"Unfit: {name}: {unfit['cause']}; {unfit['remedy']}"
        for symptom, remedy in symptoms(
            board["metrics"], board.get("max_memory_temperature"), board.get("quirks")
        ):
            yield f"Hardware: {name}: {symptom}; {remedy}"


def health_table(boards: Sequence[tuple[str, DeviceEntry]]) -> str:
    header = "GPU", "INDEX", *_FIGURES, "REMAPPED ROWS", "THROTTLED BY", "RECOVERY"
    rows = [[name, _number(board["index"]), *_cells(board["metrics"])] for name, board in boards]
    return format_table(header, rows, right=range(1, 2 + len(_FIGURES)))


def _cells(metrics: Mapping[str, float]) -> Iterator[str]:
    yield from (_number(metrics.get(name)) for name in _FIGURES.values())
    rows = [metrics[name] for name in ("remapped_corrected", "remapped_uncorrected") if name in metrics]
    states = [f", {state}" for state in ("pending", "failed") if metrics.get(f"remap_{state}")]
    yield _number(sum(rows) if rows else None) + "".join(states)
    causes = ", ".join(words for name, words in _THROTTLES.items() if metrics.get(name))
    yield causes or ("nothing" if "clock_events" in metrics else "-")
    action = metrics.get("recovery_action")
    yield "-" if action is None else _ACTIONS.get(int(action), f"action {action:.0f}")


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}"
