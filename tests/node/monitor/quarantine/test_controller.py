"""From the worker's reports to the startd's list, on a moved clock. Real startds are in tests/scenarios."""

import os
from types import SimpleNamespace

import pytest

from condor_gpu_monitor.common.host.system import boot_id
from condor_gpu_monitor.common.model import FAILING, HUNG, LOST, NO_DRIVER, PAUSED, Device, ProcessId, Reading
from condor_gpu_monitor.node.monitor.quarantine import clearing, controller
from condor_gpu_monitor.node.monitor.quarantine.offline_list import ids_of
from condor_gpu_monitor.node.monitor.quarantine.verdicts import STALE_KNOB
from condor_gpu_monitor.node.sampling.inventory import Inventory
from condor_gpu_monitor.node.sampling.messages import Fault, Report
from condor_gpu_monitor.node.startd.config import NodeConfig
from condor_gpu_monitor.node.startd.tools import ToolError

WHOLE, BOARD, SLICES = "GPU-aaaaaaaa", "GPU-bbbbbbbb", ["MIG-11111111", "MIG-22222222"]
BOARDS = {
    "nvidia:0": (Device(WHOLE, "T4", "nvidia", memory_total=16000),),
    "nvidia:1": (
        Device(BOARD, "A100", "nvidia", partitioned=True),
        *(Device(name, "A100", "nvidia", parent_id=BOARD, memory_total=10000) for name in SLICES),
    ),
}
ROUND = 8  # the longest


class Node:
    """It stands for the startd's list too."""

    def __init__(self, loop, folder, monkeypatch):
        self.loop, self.folder = loop, folder
        self.config = NodeConfig({"GPU_MONITOR_STATE_DIR": str(folder), STALE_KNOB: "50"})
        self.faults, self.stale, self.joules = {}, {}, 1e6
        self.reconfigs, self.refusal, self.is_deaf = 0, None, False
        for module in controller, clearing:
            monkeypatch.setattr(module, "OfflineList", lambda *_: self)
        self.restart_startd()

    def read(self):
        return self.entries

    def startd_pid(self):
        return os.getpid()

    def stage(self, entries):
        if self.refusal:
            raise ToolError(self.refusal)

    def write(self, entries):
        self.stage(entries)
        self.entries, self.reconfigs = self.entries if self.is_deaf else entries, self.reconfigs + 1
        self.controller.reconfigured()

    @property
    def out(self):
        return ids_of(self.entries)

    def restart_startd(self):
        self.entries, self.inventory = [], Inventory(self.loop.log, {}, self.loop.now)
        self.restart_monitor()

    def restart_monitor(self):
        self.loop.cancel("quarantine")
        startd = SimpleNamespace(config=self.config, process=ProcessId(1, 0), gpu_ids=[WHOLE, *SLICES])
        self.controller = controller.QuarantineController(
            self.loop, self.loop.log, startd, self.inventory, str(self.folder)
        )

    def poll(self, xids=()):
        report = Report()
        report.settled, report.faults = True, self.faults
        report.boards = {name: devices for name, devices in BOARDS.items() if name not in self.faults}
        report.readings = [
            Reading(d.id, self.loop.now, gauges={"energy": self.joules}, checked_up=True)
            for devices in report.boards.values()
            for d in devices
        ]
        report.readings = [r._replace(xids=xids) if r.device_id == BOARD else r for r in report.readings]
        self.inventory.absorb(report)

    def run(self, seconds, poll=None):
        for _ in range(seconds // ROUND):
            (poll or self.poll)()
            self.controller.round_ended(self.stale)
            self.loop.advance(ROUND)


@pytest.fixture
def node(loop, tmp_path, monkeypatch):
    node = Node(loop, tmp_path, monkeypatch)
    node.run(16)
    return node


@pytest.mark.parametrize("health", [LOST, HUNG])
def test_all_slices_of_a_sick_board_go_and_return_at_one_reconfig_each_way(node, health):
    node.faults = {"nvidia:1": Fault(health, "it is sick")}
    node.run(24)
    assert node.out == SLICES and [entry["cause"] for entry in node.controller.entries] == [health]
    node.run(800)
    node.faults = {}
    node.run(48)
    assert (node.out, node.reconfigs) == ([], 2)
    told = [line for line in node.loop.log.lines if line.startswith("quarantine of")]
    assert len(told) == 2 and f"it is sick [{health}]" in told[0] and "back in matching" in told[1]


@pytest.mark.parametrize("health", [PAUSED, FAILING, NO_DRIVER])
def test_a_pause_or_a_fault_of_ours_moves_nothing_either_way(node, health):
    node.faults = {"nvidia:0": Fault(LOST, "gone")}
    node.run(16)
    node.run(400, lambda: node.inventory.fail_all(health, "no reading"))
    assert (node.out, node.reconfigs) == ([WHOLE], 1)


def test_time_for_which_the_monitor_stood_still_is_no_evidence(node):
    node.faults = {"nvidia:0": Fault(HUNG, "stuck")}
    node.poll()
    node.controller.round_ended({})
    node.loop.stall(300)
    node.loop.advance(1)
    node.faults = {}
    node.run(80)
    assert node.reconfigs == 0


def test_a_gpu_that_was_lost_before_the_monitor_began_is_known_by_its_absence(node):
    node.faults = {"nvidia:0": Fault(LOST, "gone")}
    node.restart_startd()
    node.run(24)
    assert node.out == [WHOLE]


def test_a_new_monitor_takes_over_with_no_reconfig(node):
    node.faults = {"nvidia:0": Fault(HUNG, "stuck")}
    node.run(24)
    entries = node.entries
    node.restart_monitor()
    node.run(800)
    assert (node.controller.entries, node.reconfigs) == (entries, 1)


def test_an_xid_outlasts_the_startd_until_a_reset(node):
    node.poll(xids=(13, 31, 94))
    node.run(16)
    assert node.out == []
    node.poll(xids=(119,))
    node.run(800)
    assert node.out == SLICES
    node.restart_startd()
    node.run(16)
    assert node.out == SLICES and "Xid 119" in node.entries[0]["detail"]
    node.joules = 100
    node.run(48)
    assert node.out == []
    node.joules = 2e6
    node.restart_startd()
    node.run(16)
    assert node.out == []


def test_an_xid_of_one_slice_takes_out_that_slice_until_it_is_cleared(node):
    node.inventory.states[SLICES[0]].hardware.add(Reading(SLICES[0], node.loop.now, xids=(119,)))
    node.run(16)
    node.restart_startd()
    node.run(24)
    assert node.out == SLICES[:1]
    clearing.clear(node.config, SLICES[:1])
    node.run(24)
    assert node.out == []


@pytest.mark.parametrize("meanwhile", ["a reset", "a reboot", "damage"])
def test_a_saved_xid_is_forgotten(node, meanwhile):
    node.poll(xids=(119,))
    node.run(16)
    file = node.folder / "xid-alarms.json"
    if meanwhile == "a reset":
        node.joules = 100
    else:
        file.write_text("[" if meanwhile == "damage" else file.read_text().replace('"boot": "', '"boot": "x'))
    node.restart_startd()
    node.run(16)
    assert node.out == []


@pytest.mark.parametrize(("joules", "out"), [(2e6, SLICES), (100, [])])
def test_the_xids_that_25f1000_saved_hold_until_a_reset(node, joules, out):
    boards = '{"GPU-bbbbbbbb": [[119], {"energy": 1000000.0}]}'
    (node.folder / "xid-alarms.json").write_text(f'{{"boot": "{boot_id()}", "boards": {boards}}}')
    node.joules = joules
    node.restart_startd()
    node.run(16)
    assert node.out == out


@pytest.mark.parametrize("names", [[], [name.lower() for name in SLICES]])
@pytest.mark.parametrize("monitor_was_dead", [False, True])
def test_an_admins_word_ends_an_xid_but_not_a_loss(node, names, monitor_was_dead):
    node.poll(xids=(119,))
    node.faults = {"nvidia:0": Fault(LOST, "gone")}
    node.run(24)
    assert clearing.clear(node.config, names) == ([] if names else [WHOLE]) + SLICES
    if monitor_was_dead:
        node.restart_monitor()
    node.run(24)
    assert node.out == [WHOLE]
    node.restart_startd()
    node.run(24)
    assert node.out == [WHOLE]


def test_stale_contexts_take_out_only_their_own_device_once_they_hold_enough(node):
    def context(memory):
        return {"pid": 7, "name": "$(x)", "owner": "user1", "memory": memory}

    node.stale = {WHOLE: [context(7000), context(None)], SLICES[0]: [context(3000), context(3000)]}
    node.run(40)
    assert (
        node.out == SLICES[:1]
        and "60% of its memory, such as pid 7 (?(x)) of user1" in node.entries[0]["detail"]
    )
    node.stale = {}
    node.run(48)
    assert node.out == []


def test_a_refusal_is_told_before_a_gpu_is_sick_and_is_soon_tried_again_once_one_is(node):
    node.refusal = "restart it"
    node.controller.reconfigured()
    node.run(3200)
    assert node.loop.log.problems["quarantine"] == "restart it"
    node.poll(xids=(119,))
    node.run(16)
    node.refusal = None
    node.run(32)
    assert node.out == SLICES and "quarantine" not in node.loop.log.problems


def test_reconfigs_that_have_no_effect_grow_rare(node):
    node.is_deaf = True
    node.poll(xids=(119,))
    node.run(3600)
    assert 3 < node.reconfigs < 15


def test_a_list_that_someone_emptied_is_put_back(node):
    node.poll(xids=(119,))
    node.run(16)
    node.write([])
    node.run(16)
    assert node.out == SLICES
