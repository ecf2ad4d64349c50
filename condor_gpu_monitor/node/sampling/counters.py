"""What a board's counters say beyond one worker's life: new ECC errors, and the energy across a restart."""

from __future__ import annotations

from condor_gpu_monitor.common.model import MOST_WATTS, Clock, Reading, Span
from condor_gpu_monitor.node.sampling.device_state import DeviceState

_SHORTEST_ENERGY_BRIDGE, _LONGEST_ENERGY_BRIDGE = 0.5, 20.0


def with_differences(reading: Reading, before: DeviceState) -> Reading:
    """A board's reading, with what its counters have gained since `before` last had them."""
    gauges = reading.gauges
    if "ecc_uncorrected" in gauges and before.ecc_counter:
        then, count = before.ecc_counter
        if gauges["ecc_uncorrected"] > count:
            reading = reading._replace(
                new_ecc_errors=int(gauges["ecc_uncorrected"] - count), ecc_gap_start=then
            )
    if "clock_events" in gauges:
        reading = reading._replace(clock=Clock(int(gauges["clock_events"]), gauges.get("sm_clock")))
    # A new worker has no earlier counter reading to make a span from.
    if (
        "energy" in gauges
        and "power" not in reading.spans
        and before.energy
        and "power" not in reading.reasons
    ):
        seconds, joules = reading.time - before.energy[0], gauges["energy"] - before.energy[1]
        if _SHORTEST_ENERGY_BRIDGE < seconds < _LONGEST_ENERGY_BRIDGE and 0 < joules < MOST_WATTS * seconds:
            bridge = Span(before.energy[0], reading.time, joules / seconds)
            reading = reading._replace(spans={**reading.spans, "power": (bridge,)})
    return reading


def as_its_board(reading: Reading, board: Reading) -> Reading:
    """A slice's reading, with its board's power, clock and ECC errors."""
    if "power" in board.spans and "power" not in reading.spans:
        reading = reading._replace(spans={**reading.spans, "power": board.spans["power"]})
    if "power" in board.reasons:
        reading = reading._replace(reasons={**reading.reasons, "power": board.reasons["power"]})
    if board.clock:
        reading = reading._replace(clock=board.clock)
    if board.new_ecc_errors:
        reading = reading._replace(new_ecc_errors=board.new_ecc_errors, ecc_gap_start=board.ecc_gap_start)
    return reading
