"""A board's fitness for new jobs, and how long its check-ups hold, from reports that the test writes."""

import json

import pytest

from condor_gpu_monitor.common.model import FAILING, HUNG, LOST, PAUSED, Reading
from condor_gpu_monitor.node.fitness import NEEDS_RESET
from condor_gpu_monitor.node.monitor.delivery.views import slot_attributes
from condor_gpu_monitor.node.monitor.state.schema import DEVICE_STATE
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.messages import Fault
from tests.node.sampling.test_inventory import BOARD, SLICE, report

WELL = {"ecc_uncorrected": 0, "recovery_action": 0, "remap_pending": 0, "remap_failed": 0}


class Node:
    def __init__(self, loop):
        self.loop, self.inventory = loop, Inventory(loop.log, {}, loop.now)
        self.inventory.absorb(report(boards={"nvidia:0": (BOARD, SLICE)}))
        self.board = self.inventory.states[BOARD.id]
        self.check_up()

    def read(self, gauges, seconds=20, **fields):
        self.loop.advance(seconds)
        now = self.loop.now
        readings = [Reading(BOARD.id, now, gauges=gauges, **fields), Reading(SLICE.id, now)]
        self.inventory.absorb(report(readings=readings, thorough=["nvidia:0"]))
        self.board.close_window(now)
        return self.unfit

    def check_up(self, xids=(), **gauges):
        return self.read({**WELL, "energy": 100 * self.loop.now, **gauges}, xids=xids, checked_up=True)

    def fail(self, *fault):
        self.inventory.absorb(report(faults={"nvidia:0": Fault(*fault)}))
        return self.unfit

    @property
    def unfit(self):
        return self.board.hardware.unfit and self.board.hardware.unfit.code


@pytest.fixture
def node(loop):
    return Node(loop)


@pytest.mark.parametrize(
    ("signs", "code"),
    [
        ({"remap_failed": 1}, "remap-failed"),
        *[({"recovery_action": action}, "recovery-action") for action in (1, 2, 4)],
        *[({"xids": (13, xid)}, "xid") for xid in (48, 79, 95, 119)],
        ({"xids": (13, 31, 43, 63, 92, 94, 109, 999)}, None),
        ({"recovery_action": 3}, None),
        ({"remap_pending": 1, "remapped_uncorrected": 8, "ecc_uncorrected": 5, "pcie_replays": 9999}, None),
        ({"throttle_hardware": 1, "memory_temperature": 120}, None),
    ],
)
def test_what_bars_new_jobs_from_a_board_and_its_slices(node, signs, code):
    assert node.check_up(**signs) == code
    (status,) = slot_attributes([SLICE.id], node.inventory, {}, 0, 0)["GPUsStatus"]
    assert (status["Health"], status["Unfit"]) == ("ok", code)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"energy": 3}),
        ({"ecc_uncorrected": 2}, {"ecc_uncorrected": 0}),
        ({"remap_pending": 1}, {"remap_pending": 0}),
        ({"recovery_action": 1}, {"recovery_action": 0}),
    ],
)
def test_an_xid_lasts_until_a_sign_of_a_reset(node, before, after):
    assert node.check_up(xids=(95,), **before)
    assert node.fail(HUNG, "hung") and node.fail(PAUSED, "paused")
    assert node.read({}, checked_up=True) and node.check_up(**before)
    assert node.check_up(**after) is None


def test_an_xid_outlasts_the_monitor_and_ends_on_an_admins_word(node):
    node.check_up(xids=(95,))
    hardware = DEVICE_STATE.load(json.loads(json.dumps(DEVICE_STATE.dump(node.board)))).hardware
    assert "Xid 95" in hardware.unfit.cause
    hardware.forgive()
    assert hardware.unfit is None


def test_a_board_that_answers_again_has_been_reset(node):
    assert node.fail(FAILING, NEEDS_RESET) == "needs-reset"
    assert node.check_up() is None
    assert node.fail(LOST, "lost", {BOARD.id: (79,)}) == "xid"
    assert node.check_up() is None


def test_a_failed_remapping_is_not_forgotten_while_it_cannot_be_read(node):
    node.check_up(remap_failed=1)
    assert node.read({"energy": 1}, checked_up=True) == "remap-failed"


def test_a_slowdown_counts_in_its_sixth_minute_and_ends_within_two(node):
    node.loop.advance(40.5 - node.loop.now % 60 + 60)
    assert [node.check_up(throttle_hardware=1) for _ in range(16)] == [None] * 15 + ["slowdown"]
    assert [node.check_up(throttle_hardware=0) for _ in range(4)][1::2] == ["slowdown", None]


def test_a_check_up_holds_until_the_next_but_not_for_ever(node):
    node.check_up(temperature=70, memory_temperature=80)
    node.read({"memory_used": 1})
    assert node.board.metrics == {**WELL, "memory_used": 1, "temperature": 70, "memory_temperature": 80}
    node.read({"temperature": 60}, checked_up=True)
    assert node.board.metrics == {"temperature": 60}
    node.read({"memory_used": 1}, seconds=121)
    assert node.board.metrics == {"memory_used": 1}
