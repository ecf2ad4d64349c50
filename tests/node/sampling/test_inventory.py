"""The inventory, from reports that the test writes."""

import pytest

from condor_gpu_monitor.common.model import HUNG, NO_DRIVER, OK, PAUSED, STARTING, Device, Reading, Span
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.messages import Fault, Report

BOARD = Device("GPU-1", "H100", "nvidia", partitioned=True)
SLICE = Device("MIG-1", "H100 MIG 3g", "nvidia", parent_id="GPU-1")


def report(**fields):
    made = Report()
    vars(made).update({"complete": True, "settled": True, **fields})
    return made


@pytest.fixture
def inventory(loop):
    made = Inventory(loop.log, {}, loop.now)
    made.absorb(report(boards={"nvidia:0": (BOARD, SLICE)}))
    return made


def read(inventory, loop, spans=None, thorough=True, **gauges):
    readings = [Reading(BOARD.id, loop.now, spans or {}, gauges), Reading(SLICE.id, loop.now)]
    return inventory.absorb(report(readings=readings, thorough=["nvidia:0"] * thorough))


def test_new_ecc_errors_are_the_counters_gain_and_reach_each_slice(inventory, loop):
    found = []
    for count in 5, 5, 7, 0, 1:  # the driver is reloaded before the fourth
        loop.advance(8)
        found.append([reading.new_ecc_errors for reading in read(inventory, loop, ecc_uncorrected=count)])
    assert found == [[0, 0], [0, 0], [2, 2], [0, 0], [1, 1]]
    assert inventory.states[BOARD.id].ecc_errors == 3


def test_two_readings_in_one_report_count_an_error_once(inventory, loop):
    read(inventory, loop, ecc_uncorrected=0)
    twice = [Reading(BOARD.id, loop.now + n, gauges={"ecc_uncorrected": 1}) for n in (1, 2)]
    found = inventory.absorb(report(readings=twice))
    assert [(r.new_ecc_errors, r.ecc_gap_start) for r in found] == [(1, loop.now), (0, None)]


@pytest.mark.parametrize(("gap", "bridged"), [(4, True), (100, False)])
def test_energy_is_bridged_across_a_short_change_of_workers(inventory, loop, gap, bridged):
    read(inventory, loop, energy=1000)
    loop.advance(gap)
    expected = {"power": (Span(loop.now - gap, loop.now, 200),)} if bridged else {}
    assert [reading.spans for reading in read(inventory, loop, energy=1000 + 200 * gap)] == [expected] * 2


def test_a_pause_lasts_until_the_driver_has_started(inventory, loop):
    inventory.fail_all(PAUSED, "the monitor is paused")
    loop.advance(30)
    assert inventory.absorb(report(settled=False, sources={"nvml": Fault(STARTING, "it is starting")})) == []
    assert inventory.states[BOARD.id].health == PAUSED


def test_an_id_is_not_unknown_while_the_driver_starts(loop):
    inventory = Inventory(loop.log, {}, loop.now)
    inventory.absorb(report(settled=False, sources={"nvml": Fault(STARTING, "it is starting")}))
    assert inventory.why_unresolved() == "not-measured"


@pytest.mark.parametrize(("waiting", "health"), [(["nvidia:0"], OK), ([], NO_DRIVER)])
def test_a_board_that_waits_its_turn_has_not_lost_its_driver(inventory, loop, waiting, health):
    loop.advance(15)
    inventory.absorb(report(waiting=waiting))
    assert inventory.states[BOARD.id].health == health


def test_a_board_that_hangs_before_it_is_named_is_still_shown(loop):
    inventory = Inventory(loop.log, {}, loop.now)
    [reading] = inventory.absorb(report(faults={"nvidia:3": Fault(HUNG, "it is hung")}))
    assert (reading.health, inventory.states["nvidia:3"].device.number) == (HUNG, 3)
    assert inventory.why_unresolved() == HUNG


def test_figures_outlast_a_round_only_while_the_board_answers(inventory, loop):
    state, seen = inventory.states[BOARD.id], []
    for gauges in {"temperature": 60, "memory_used": 1}, {"memory_used": 2}, None:
        loop.advance(5)
        if gauges:
            read(inventory, loop, thorough="temperature" in gauges, **gauges)
        state.close_window(0.0)
        seen.append(state.metrics)
    assert seen == [{"temperature": 60, "memory_used": 1}, {"temperature": 60, "memory_used": 2}, {}]


def test_time_before_a_resume_is_cut_from_the_spans(inventory, loop):
    inventory.not_before = loop.now - 1
    board, _ = read(inventory, loop, {"utilization": (Span(loop.now - 9, loop.now, 0.5),)})
    assert board.spans == {"utilization": (Span(loop.now - 1, loop.now, 0.5),)}
