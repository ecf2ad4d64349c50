"""NVIDIA drivers that mislead as real ones are reported to, from the simulated library to a run's figures."""

import os

import pytest
from pytest import approx

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import RunIdentity
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.accounting.usage import usage_of
from tests.node.sampling.rig import Rig
from tests.support import known, nvidia
from tests.support.nvidia import BUSY_WATTS, H100, IDLE_WATTS, MPS_CLIENT, MPS_SERVER, T4, sliced

pytestmark = pytest.mark.node
SECONDS = 10
STUCK = {**T4, "stuck_since": 1}
# By name, a board and the load that its run puts on it. None opens no context.
BOARDS = {
    "sound": (T4, 0.6),
    "stuck, never opened": (STUCK, None),
    "stuck, then used": (STUCK, 0.3),
    "stuck, then fully used": (STUCK, 1.0),
    "stuck, memory holds cache": ({**STUCK, "numa": 1, "overhead": 9000}, None),
    "hidden processes": ({**T4, "hides_processes": 1}, 1.0),
    "mps": (T4, 1.0),
    "module counter": ({**H100, "module_watts": 110}, 0.6),
    "low counter": ({**T4, "energy_error": -0.3}, 0.6),
    "counter freezes": (T4, 0.6),
    "no rows": ({**T4, "empty_sizing": 1}, 0.6),
    "slice with a module counter": (sliced({**H100, "module_watts": 110}, 7), 0.6),
}


def charge(rig, device_id, start, end):
    """The figures of a run that held the device from `start` to `end`."""
    ledger, run = Ledger(), RunAccount(RunIdentity("run", start), [Holding("GPU0", 1.0)])
    ledger.bind(run, run.holdings[0], rig.inventory.states[device_id].device)
    for reading in rig.heard.readings[device_id]:
        if reading.time > end and run.timeline.end is None:
            run.stop(end)
        ledger.add(reading, {})
    return usage_of(run, clock.now())


@pytest.fixture(scope="module", params=[0, 1.9], ids=["exact clock", "lagging clock"])
def ran(request, tmp_path_factory):
    """By name, each run's figures and its board's state. Each load lasts for the middle half of its run."""
    boards = [board for board, _ in BOARDS.values()]
    gpus = nvidia.Gpus(tmp_path_factory.mktemp("misleading"), boards, step=-request.param)
    numbers = {name: n if "slice" not in name else len(BOARDS) for n, name in enumerate(BOARDS)}
    with pytest.MonkeyPatch.context() as patch:
        rig = Rig(patch, gpus)
        rig.sampler.start()
        try:
            rig.until(lambda: rig.sampler.warmed_up)
            rig.until(lambda: rig.inventory.states[gpus.uuids[len(BOARDS) - 1]].quirks)
            start = clock.now()
            rig.heard.starts = dict.fromkeys(gpus.uuids, float("inf"))
            rig.sampler.look_at(gpus.uuids)
            rig.run(SECONDS / 4)
            gpus.load(numbers["mps"], 0, 30, pid=os.getppid(), kind=MPS_SERVER)
            began = clock.now()
            for name, (_, busy) in BOARDS.items():
                if busy:
                    gpus.load(numbers[name], busy, 1000, kind=MPS_CLIENT * (name == "mps"), since=began)
            rig.run(SECONDS / 4)
            gpus.set(numbers["counter freezes"], energy_frozen_at=clock.now())
            rig.run(SECONDS / 4)
            worked = clock.now() - began
            for name, (_, busy) in BOARDS.items():
                if busy:
                    gpus.unload(numbers[name])
            rig.run(SECONDS / 4)
            end = clock.now()
            rig.sampler.look_at(gpus.uuids)
            rig.run(1.5)
        finally:
            rig.sampler.close()
    states = rig.inventory.states
    return {
        name: (
            charge(rig, gpus.uuids[number], start, end),
            (BOARDS[name][1] or 0) * worked,
            rig.inventory.board_of(states[gpus.uuids[number]]),
        )
        for name, number in numbers.items()
    } | {"lag": request.param}


@pytest.mark.parametrize("name", [name for name in BOARDS if "cache" not in name])
def test_the_average_and_the_energy_are_those_of_the_load(ran, name):
    usage, busy_seconds, _ = ran[name]
    assert usage.average == approx(busy_seconds / usage.seconds, abs=known.tolerance(SECONDS))
    assert usage.energy == approx(IDLE_WATTS * usage.seconds + BUSY_WATTS * busy_seconds, rel=0.08)
    assert usage.reason is None
    assert usage.devices[0].reasons == (("energy-estimated",) if "counter" in name else ())


def test_a_stuck_reading_that_memory_cannot_disprove_has_a_reason(ran):
    assert ran["stuck, memory holds cache"][0].reason == "no-process"


def test_each_fault_shows_in_its_boards_health_and_no_other(ran):
    lag = {"sample_lag": approx(ran["lag"], abs=0.2)} if ran["lag"] else {}
    assert [ran[name][2].quirks for name in ("sound", "stuck, then used")] == [lag, lag]
    assert ran["stuck, never opened"][2].quirks == {**lag, "stuck_utilization": 1}
    assert ran["low counter"][2].quirks == {**lag, "energy_counter_ratio": approx(0.7, abs=0.03)}
    assert ran["counter freezes"][2].quirks == {**lag, "energy_counter_ratio": 0}


def test_events_and_the_fabric_bar_just_the_devices_that_they_should(sampling):
    fabrics = [{"fabric_state": 2}, {"fabric_state": 3, "fabric_status": 999}, {"fabric_state": 3}]
    lost = {**T4, "error_after_event": nvidia.GPU_IS_LOST}
    rig = sampling([lost, T4, T4, *({**H100, **fabric} for fabric in fabrics), sliced(H100, 3, 3)])
    gpus, states = rig.gpus, rig.inventory.states
    rig.until(lambda: rig.sampler.warmed_up)
    gpus.raise_xid(0, 79)
    gpus.raise_xid(1, 109)
    gpus.raise_xid(2, 119, event=nvidia.GPU_UNAVAILABLE_EVENT)
    gpus.raise_xid(6, 48, instance=4)
    rig.sampler.look_at(gpus.uuids)
    rig.until(lambda: [states[name].xids for name in gpus.uuids] == [[79], [109], [119], *[[]] * 5, [48]], 15)

    def codes():
        return [unfit and unfit.code for unfit in (rig.inventory.unfit_of(states[n]) for n in gpus.uuids)]

    assert codes() == ["xid", None, "xid", "fabric", "fabric", None, None, None, "xid"]
    gpus.set(3, fabric_state=3)
    gpus.reset(6)
    rig.sampler.look_at(gpus.uuids)
    rig.until(lambda: codes()[3] is None and codes()[8] is None, 15)


def test_a_dead_gpu_is_unfit_whichever_error_it_gives(sampling):
    errors = [nvidia.UNKNOWN_ERROR, nvidia.TIMEOUT, nvidia.UNKNOWN_ERROR]
    rig = sampling([T4, T4, {**H100, "cached_identity": 1}, T4, {**T4, "error": nvidia.TIMEOUT}])
    rig.until(lambda: rig.sampler.warmed_up)
    for number, error in enumerate(errors):
        rig.gpus.set(number, error=error)
    *dead, sound = (rig.inventory.states[name] for name in rig.gpus.uuids[:4])
    rig.until(lambda: all(state.hardware.unfit for state in dead))
    assert {(state.health, state.hardware.unfit.code) for state in dead} == {("failing", "failing")}
    assert (sound.hardware.unfit, rig.inventory.unfit_unnamed().code) == (None, "failing")
    rig.gpus.set(0, error=0)
    rig.until(lambda: dead[0].hardware.unfit is None)
