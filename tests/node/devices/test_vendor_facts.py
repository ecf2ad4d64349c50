"""Behaviour of NVIDIA's and AMD's drivers that would mislead a plain reader of them."""

import os
from types import SimpleNamespace

import pynvml
import pytest
from pytest import approx

from condor_gpu_monitor.admin.diagnose.devices import check_drivers
from condor_gpu_monitor.admin.diagnose.probe import probe
from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import Device, Reading, RunIdentity, Span
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ledger import Ledger
from condor_gpu_monitor.node.accounting.usage import usage_of
from condor_gpu_monitor.node.devices.amd import source as amd
from condor_gpu_monitor.node.devices.nvidia import gpm
from condor_gpu_monitor.node.devices.nvidia.counters import Counters
from condor_gpu_monitor.node.devices.nvidia.errors import Calls, Unavailable
from condor_gpu_monitor.node.devices.nvidia.slices import StoppedProfiler
from tests.node.devices.readings import Bench, mean, spans_of
from tests.support import cards
from tests.support.nvidia import A100, H100, T4, Gpus, sliced

NOT_SUPPORTED, NO_PERMISSION, UNKNOWN = 3, 4, 999


def charged(device, readings, start):
    """The figures of a run that holds the device from `start`."""
    ledger, run = Ledger(), RunAccount(RunIdentity("run", start), [Holding("GPU0", 1.0)])
    ledger.bind(run, run.holdings[0], device)
    for reading in readings:
        ledger.add(reading, {})
    return usage_of(run, readings[-1].time)


@pytest.mark.node
def test_dcgm_is_doubted_on_all_but_the_smallest_of_mixed_slices(sampling):
    rig = sampling([sliced(A100, 3, 1), sliced(A100, 3, 3)], with_dcgm=True, dcgm_scales_by_smallest=1)
    slices, readings = rig.gpus.uuids[2:], rig.heard.readings
    for number in range(2, 6):
        rig.gpus.load(number, 0.9, 1000, since=clock.now() - 5)
    rig.until(lambda: all(readings[name] and "utilization" in readings[name][-1].spans for name in slices))
    assert [mean(spans_of(readings[name])) for name in slices] == approx([0.3, 0.9, 0.9, 0.9], abs=0.01)
    doubts = [readings[name][-1].reasons.get("utilization") for name in slices]
    assert doubts == ["mixed-slices", None, None, None]


@pytest.mark.node
def test_zeros_on_all_slices_of_a_board_that_draws_load_power_are_not_idleness(sampling):
    rig = sampling([sliced(A100, 3, 3), sliced(A100, 7)], with_dcgm=True, dcgm="stuck")
    rig.gpus.load(2, 1.0, 1000)
    busy, _, idle = (rig.heard.readings[name] for name in rig.gpus.uuids[2:])
    rig.until(lambda: busy and busy[-1].reasons.get("utilization") == "bad-values")
    assert "utilization" not in busy[-1].spans and "power" in busy[-1].spans
    assert mean(spans_of(idle)) == 0 and "utilization" not in idle[-1].reasons
    rig.until(lambda: "restart nv-hostengine" in (rig.inventory.sources["nvml"].error or ""))
    rig.gpus.set_driver(dcgm="up")
    rig.until(lambda: "utilization" in busy[-1].spans)
    assert busy[-1].spans["utilization"][-1].value == approx(1.0, abs=0.01)


def test_power_that_lags_the_end_of_a_load_casts_no_doubt_on_dcgm():
    profiler = StoppedProfiler()
    for second, watts in enumerate([250, 60, 250, 60]):
        zeros = [
            Reading("MIG-1", second + 1, {"utilization": (Span(second, second + 1, 0.0),)}, source="dcgm")
        ]
        assert profiler.check(zeros, [Span(second, second + 1, watts)], 300) == zeros


@pytest.mark.node
def test_dcgm_without_its_profiling_module_names_the_package(sampling):
    rig = sampling([T4], with_dcgm=True, dcgm="open-source")
    rig.until(lambda: "datacenter-gpu-manager-4-proprietary" in rig.log.problems.get("source nvml", ""))


@pytest.mark.node
def test_a_slow_start_gets_advice_on_persistence_and_no_reset(monkeypatch, tmp_path):
    for name, value in Gpus(tmp_path, [T4], start_seconds=7).environment().items():
        monkeypatch.setenv(name, value)
    inventory, problem = probe(Settings(sysfs=str(tmp_path), state_dir=str(tmp_path)))
    findings = list(check_drivers(inventory, problem))
    assert [finding.level for finding in findings] == ["ok", "note"]
    assert "nvidia-persistenced" in findings[1].fix


@pytest.mark.node
def test_file_cache_in_a_gh200s_memory_is_not_the_jobs(sampling):
    rig = sampling([{**H100, "numa": 1}, H100])
    rig.until(lambda: rig.sampler.warmed_up)
    start, readings = clock.now(), rig.heard.readings
    for number in range(2):
        rig.gpus.load(number, 0.5, 1000, pid=os.getpid(), managed=30000)
    rig.run(2)
    states = rig.inventory.states
    peaks = [charged(states[name].device, readings[name], start).memory for name in rig.gpus.uuids]
    assert peaks == [1000, 31000]


def failing(monkeypatch, name, codes):
    """pynvml's function fails with each of `codes` in turn, and then gives 7."""

    def function(*arguments):
        if codes:
            raise pynvml.NVMLError(codes.pop(0))
        return 7

    monkeypatch.setattr(pynvml, name, function)


def test_what_was_not_supported_is_asked_again_after_some_minutes(loop, monkeypatch):
    failing(monkeypatch, "nvmlDeviceGetTotalEccErrors", [NOT_SUPPORTED])
    calls, answers = Calls(), []
    for _ in range(5):
        answers.append(calls.maybe("nvmlDeviceGetTotalEccErrors", None))
        loop.advance(50)
    assert answers == [None, None, None, None, 7]


@pytest.mark.parametrize(
    ("reason", "code", "sources"),
    [("no-permission", NO_PERMISSION, ["dcgm", "dcgm", "gpm"]), ("failing", UNKNOWN, ["gpm"] * 3)],
)
def test_only_a_refused_gpm_gives_way_to_dcgm_and_only_for_a_while(loop, monkeypatch, reason, code, sources):
    monkeypatch.setattr(pynvml, "nvmlGpmSampleAlloc", object)
    errors = [Unavailable(reason, code)]

    def sample(buffer):
        if errors:
            raise errors.pop()
        return loop.now

    engine = SimpleNamespace(take=lambda board, instance: ({}, {}))
    counters, found = Counters(Calls(), sample, engine, Device("GPU-1", "H100", "nvidia")), []
    for _ in sources:
        counters.take(thorough=False)
        found.append(counters.source)
        loop.advance(100)
    assert found == sources


def test_a_gpu_that_hangs_in_a_sample_is_not_waited_for(loop, monkeypatch):
    def hang():
        loop.stall(1)
        with pytest.raises(TimeoutError):
            gpm.sample(Calls(), "nvmlGpmMigSampleGet")

    monkeypatch.setattr(pynvml, "nvmlGpmSampleGet", hang)
    monkeypatch.setattr(pynvml, "nvmlGpmMigSampleGet", lambda: None)
    gpm.sample(Calls(), "nvmlGpmSampleGet")
    assert gpm.sample(Calls(), "nvmlGpmMigSampleGet") == loop.now


def test_a_counter_that_came_through_a_stall_is_read_again_to_date_it(loop, monkeypatch):
    waits = [5.0, 0.002]

    def energy():
        value = loop.now
        loop.stall(waits.pop(0))
        return value

    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", energy)
    value, time = Calls().dated("nvmlDeviceGetTotalEnergyConsumption")
    assert time == approx(value, abs=0.01)


@pytest.mark.parametrize("table", [{}, {"dead_counters": "zero"}], ids=["counter", "gauge"])
def test_the_dies_of_an_mi250_share_their_packages_energy(monkeypatch, tmp_path, table):
    dies = [{**cards.MI250, **table, "first_die": first} for first in (1, 1, 3, 3)]
    bench = Bench(monkeypatch, tmp_path, amd.open_source, dies)
    bench.run(1)
    start = bench.cards.time
    bench.cards.load(0, 1.0, 100)
    readings = bench.run(20)
    halves = [(cards.watts(1) + cards.watts(0)) / 2] * 2 + [cards.watts(0)] * 2
    for unit, watts in enumerate(halves):
        usage = charged(bench.board(unit).devices[0], readings[unit], start)
        assert usage.energy == approx(20 * watts, rel=0.01)
        assert usage.devices[0].reasons == ("energy-estimated",)
