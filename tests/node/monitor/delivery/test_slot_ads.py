import pytest

from condor_gpu_monitor.common.model import Reading
from tests.node.monitor.node import DEVICE, Node, parsed


def flap(node, seconds):
    """A round each 5 s, with another health in each."""
    for number in range(seconds // 5):
        node.inventory.states[DEVICE.id].health = ("lost", "hung")[number % 2]
        node.slot_ads.update({})
        assert parsed(node.output.ads["Devices_slot1"][1])["GPUsHealth"] == ("lost", "hung")[number % 2]
        node.loop.stall(5)


def test_with_flat_scratch_health_waits_for_the_startds_own_update(node):
    flap(node, 600)
    assert node.output.updates == []


@pytest.mark.parametrize(("version", "updates"), [("25.14.1", range(10, 17)), ("24.0.20", [0])])
def test_with_nested_scratch_health_asks_for_updates_at_a_bounded_rate(
    loop, monkeypatch, tmp_path, version, updates
):
    node = Node(loop, monkeypatch, tmp_path, STARTER_NESTED_SCRATCH="true", CONDOR_VERSION=version)
    flap(node, 600)
    assert len(node.output.updates) in updates


def test_a_new_job_and_steady_health_ask_for_none(loop, monkeypatch, tmp_path):
    node = Node(loop, monkeypatch, tmp_path, STARTER_NESTED_SCRATCH="true")
    node.slot_ads.update({})
    node.start_job()
    for _ in range(20):
        node.advance(5)
        node.slot_ads.update({})
    assert len(node.output.updates) == 1


def test_a_gpu_that_turns_unfit_asks_for_an_update(loop, monkeypatch, tmp_path):
    node = Node(loop, monkeypatch, tmp_path, STARTER_NESTED_SCRATCH="true")
    node.slot_ads.update({})
    node.inventory.states[DEVICE.id].hardware.add(Reading(DEVICE.id, 0, gauges={"remap_failed": 1}))
    node.slot_ads.update({})
    assert len(node.output.updates) == 2
