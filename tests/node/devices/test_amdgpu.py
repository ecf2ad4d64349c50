import errno
import os
import time

import pytest
from pytest import approx

from condor_gpu_monitor.common.host import clock
from condor_gpu_monitor.common.model import FAILING, LOST, NO_DRIVER, Expectation, GpuProcess
from condor_gpu_monitor.common.settings import Settings
from condor_gpu_monitor.node.devices import ids, sysfs
from condor_gpu_monitor.node.devices.amd import source as source_amdgpu
from condor_gpu_monitor.node.devices.protocol import DeviceError, SourceAbsent
from tests.node.devices.readings import Bench, mean, peak, seconds, spans_of
from tests.support.cards import MI210, MI300, RADEON, RESERVE_MIB, Cards, watts

BUSY, POWER = "device/gpu_busy_percent", "device/hwmon/hwmon3/power1_average"


@pytest.fixture
def bench(monkeypatch, tmp_path):
    def start(*cards):
        started = Bench(monkeypatch, tmp_path, source_amdgpu.open_source, cards)
        started.run(1)
        return started

    return start


@pytest.mark.parametrize(
    "card", [{**MI210, "table": 1}, MI210, *({**MI300, "table": version} for version in range(4, 10))]
)
def test_accumulators_catch_a_burst_between_two_polls(bench, card):
    rig = bench(card)
    rig.wait(0.2)
    rig.cards.load(0, 1.0, 100)
    rig.wait(0.3)
    rig.cards.unload(0)
    readings = rig.run(0.5, every=0.5)[0]
    assert mean(spans_of(readings)) == approx(0.3, abs=0.002)
    assert mean(spans_of(readings, "power")) == approx(watts(0.3), abs=0.1)
    assert readings[0].reasons == {}


@pytest.mark.parametrize("card", [RADEON, {**MI210, "dead_counters": "zero"}])
def test_a_card_without_working_accumulators_is_read_by_its_gauges(bench, card):
    rig = bench(card)
    rig.cards.load(0, 0.6, 2048)
    readings = rig.run(10)[0]
    assert mean(spans_of(readings)) == approx(0.6, abs=0.01)
    assert mean(spans_of(readings, "power")) == approx(watts(0.6), rel=0.02)
    assert not any("energy" in reading.gauges for reading in readings)


@pytest.mark.node
def test_a_gauge_is_sampled_between_polls_that_all_fall_on_its_peaks(tmp_path):
    with Cards(tmp_path, [RADEON]) as cards:
        (board,) = source_amdgpu.open_source(Settings(sysfs=str(cards.sysfs))).boards()
        start = clock.now()
        for second in range(5):
            cards.gpus.load(0, 1.0, 100, since=start + second - 0.2)
            cards.gpus.load(0, 0.0, 100, since=start + second + 0.2)
        readings = []
        for second in range(5):
            time.sleep(max(0.05, start + second - clock.now()))
            readings += board.read(False)
    assert mean(spans_of(readings)) == approx(0.4, abs=0.15)


@pytest.mark.parametrize("card", [MI210, MI300])
def test_the_busy_counter_wraps(bench, card):
    rig = bench({**card, "busy_before": 2**32 / 1e5 - 1, "files": {BUSY: None}})
    rig.cards.load(0, 0.8, 100)
    spans = spans_of(rig.run(4)[0])
    assert [span.value for span in spans] == approx([0.8] * 16, abs=0.005)


def test_counters_that_restart_give_no_spike(bench):
    rig = bench({**MI210, "busy_before": 30_000})
    rig.cards.load(0, 0.5, 100)
    rig.run(1)
    rig.cards.cards[0]["busy_before"] = 1
    readings = rig.run(2)[0]
    assert [span.value for span in spans_of(readings)] == approx([0.5] * 7, abs=0.005)
    assert mean(spans_of(readings, "power")) == approx(watts(0.5), abs=0.1)


@pytest.mark.parametrize("card", [RADEON, MI210])
def test_a_long_silence_is_a_gap(bench, card):
    rig = bench(card)
    rig.cards.load(0, 0.5, 100)
    rig.wait(60)
    assert seconds(spans_of(rig.run(1)[0])) == approx(0.75)


def test_memory_leaves_out_the_reserve_and_processes_that_only_opened_the_card(bench):
    rig = bench(MI210, MI210, MI210)
    rig.cards.load(0, 0.5, 1000, pid=101)
    rig.cards.load(0, 0.0, 4000, pid=102)
    rig.cards.load(1, 0.1, 0, pid=103)
    last = {unit: readings[-1] for unit, readings in rig.run(0.25).items()}
    assert last[0].processes == (GpuProcess(101, 1000), GpuProcess(102, 4000))
    assert last[1].processes == (GpuProcess(103, 0),)
    assert last[2].processes == ()
    assert [last[unit].gauges["memory_used"] for unit in range(3)] == [5000, 0, 0]
    assert last[0].gauges["memory_free"] == MI210["memory"] - 5000 - RESERVE_MIB


def test_a_known_process_that_turns_to_a_second_card_is_seen_at_once(bench):
    rig = bench(MI210, MI210)
    rig.cards.load(0, 0.5, 1000, pid=101)
    rig.run(0.5)
    rig.cards.load(1, 0.5, 700, pid=101)
    assert rig.run(0.25)[1][0].processes == (GpuProcess(101, 700),)


def test_a_steady_poll_reads_only_the_files_of_a_cards_own_users(bench, monkeypatch):
    rig = bench(*[MI210] * 8)
    for unit in range(8):
        rig.cards.load(unit, 0.5, 1000, pid=100 + unit)
    rig.run(0.5)
    board, opened, read = rig.board(3), [], sysfs.read_bytes
    monkeypatch.setattr(sysfs, "read_bytes", lambda path: opened.append(path) or read(path))
    board.read(False)
    assert [path.split("/")[-2] for path in opened if "/proc/" in path] == ["103"]


def test_memory_that_the_driver_is_still_freeing_is_not_the_next_jobs(bench):
    rig = bench(MI210)
    rig.cards.load(0, 0.5, 40000)
    rig.run(1)
    rig.cards.unload(0)
    rig.cards.cards[0]["display"] = 40000
    releasing = rig.run(1)[0]
    rig.cards.cards[0]["display"] = 0
    assert peak(releasing + rig.run(4)[0]) == 0


def test_a_job_that_bypasses_kfd_gets_the_cards_memory_above_its_idle_level(bench):
    rig = bench({**RADEON, "vulkan": True, "display": 300})
    rig.cards.load(0, 0.5, 2048)
    assert peak(rig.run(1)[0]) == 2048


def test_such_a_job_has_no_memory_figure_if_it_began_before_us(monkeypatch, tmp_path):
    rig = Bench(monkeypatch, tmp_path, source_amdgpu.open_source, [{**RADEON, "vulkan": True}])
    rig.cards.load(0, 0.0, 2048)
    last = rig.run(1)[0][-1]
    assert "memory_used" not in last.gauges
    assert last.reasons["memory_used"] == "no-memory-figure"


def test_an_apu_without_vram_files_has_its_processes_memory(bench):
    hidden = {"device/mem_info_vram_total": None, "device/mem_info_vram_used": None}
    rig = bench({**MI300, "files": hidden})
    rig.cards.load(0, 0.5, 3000)
    assert peak(rig.run(0.5)[0]) == 3000
    assert rig.devices()[0].memory_total == MI300["memory"]


@pytest.mark.parametrize("version", [6, 7, 8, 9])
@pytest.mark.parametrize("count", [2, 8])
def test_each_partition_has_its_own_load_and_the_boards_power(bench, version, count):
    rig = bench({**MI300, "table": version, "partitions": count})
    loads = [(unit + 1) / 10 for unit in range(count)]
    for unit, busy in enumerate(loads):
        rig.cards.load(unit, busy, 1000 + unit, pid=100 + unit)
    for unit, readings in rig.run(2).items():
        assert mean(spans_of(readings)) == approx(loads[unit], abs=0.002)
        assert mean(spans_of(readings, "power")) == approx(watts(sum(loads) / count), abs=0.1)
        assert readings[-1].processes == (GpuProcess(100 + unit, 1000 + unit),)
        assert peak(readings) == 1000 + unit
        assert not any({"power", "energy", "temperature"} & set(reading.gauges) for reading in readings)
    parent, *partitions = rig.devices()
    assert parent.partitioned
    assert {(p.parent_id, p.share, p.memory_total) for p in partitions} == {
        (parent.id, 1 / count, MI300["memory"] / count)
    }


def test_partitions_have_no_utilization_where_the_table_has_only_the_sockets(bench):
    rig = bench({**MI300, "table": 5, "partitions": 4})
    rig.cards.load(1, 1.0, 500)
    readings = rig.run(1)
    assert [spans_of(readings[unit]) for unit in range(4)] == [[]] * 4
    assert readings[1][-1].reasons["utilization"] == "no-counters"
    assert peak(readings[1]) == 500


def test_a_board_is_partitioned_anew_while_we_run(bench):
    rig = bench({**MI300, "partitions": 2})
    before = {device.id for device in rig.devices()[1:]}
    rig.cards.cards[0]["partitions"] = 4
    rig.cards.load(3, 0.7, 500)
    rig.wait(0.25)
    rig.board(0).read(True)
    assert [round(mean(spans_of(readings)), 2) for readings in rig.run(1).values()] == [0, 0, 0, 0.7]
    assert not before & {device.id for device in rig.devices()}


@pytest.mark.parametrize("card", [RADEON, MI210])
def test_a_suspended_card_is_idle_and_is_measured_when_it_wakes(bench, card):
    rig = bench({**card, "asleep": True})
    asleep = rig.run(2)[0]
    assert (seconds(spans_of(asleep)), mean(spans_of(asleep))) == (2, 0)
    assert spans_of(asleep, "power") == []
    rig.cards.cards[0]["asleep"] = False
    rig.cards.load(0, 0.9, 100)
    awake = rig.run(10)[0]
    assert (seconds(spans_of(awake)), mean(spans_of(awake))) == (10, approx(0.9, abs=0.015))
    assert peak(awake) == 100


@pytest.mark.parametrize("fault, health", [({"gone": True}, LOST), ({"files": {BUSY: OSError}}, FAILING)])
def test_a_card_that_fails_leaves_a_gap_and_resumes(bench, fault, health):
    rig = bench(MI210, MI210)
    rig.cards.load(0, 0.5, 100)
    board, other = rig.board(0), rig.board(1)
    rig.cards.cards[0].update(fault)
    rig.wait(1)
    with pytest.raises(DeviceError, match=rig.cards.address(0)) as raised:
        board.read(True)
    assert raised.value.health == health
    assert seconds(spans_of(other.read(False))) == 1
    rig.cards.cards[0] = dict(MI210)
    spans = spans_of(rig.run(1)[0])
    assert (seconds(spans), mean(spans)) == (0.75, approx(0.5, abs=0.005))


def test_a_driver_that_goes_is_a_fault_and_not_an_absence(bench):
    rig = bench(MI210)
    rig.cards.cards[0]["gone"] = True
    rig.wait(1)
    with pytest.raises(DeviceError) as raised:
        rig.source.boards()
    assert raised.value.health == NO_DRIVER and not isinstance(raised.value, SourceAbsent)


@pytest.mark.parametrize(
    "code, reason", [(errno.EACCES, "no-permission"), (errno.EOPNOTSUPP, "no-counters"), (errno.EBUSY, None)]
)
def test_each_error_of_a_sensor_has_its_meaning(bench, monkeypatch, code, reason):
    board, read = bench(RADEON).board(0), sysfs.read_bytes

    def failing(path):
        if path.endswith(BUSY):
            raise OSError(code, os.strerror(code))
        return read(path)

    monkeypatch.setattr(sysfs, "read_bytes", failing)
    if reason:
        assert board.read(False)[0].reasons["utilization"] == reason
    else:
        with pytest.raises(DeviceError, match="reset"):
            board.read(False)


@pytest.mark.parametrize("junk", [0x7FFFFFF0, 0x7FFFFFFFFFFFFFF2, 2**64 - 1, -1, "NaN", "N/A", ""])
def test_junk_is_missing_and_not_a_number(bench, junk):
    files = {BUSY: junk, POWER: junk, "device/mem_info_vram_used": 2**64 - 1}
    last = bench({**RADEON, "files": files}).run(1)[0][-1]
    assert last.spans == {}
    assert not {"utilization", "power", "memory_free"} & set(last.gauges)
    assert last.reasons["utilization"] == "bad-values"


@pytest.mark.parametrize("busy, reason", [(0.0, "idle-power"), (1.0, None)])
def test_fully_busy_at_idle_power_is_doubtful(bench, busy, reason):
    rig = bench({**RADEON, "always_busy": True})
    rig.cards.load(0, busy, 100)
    last = rig.run(2)[0][-1]
    assert (mean(spans_of([last])), last.reasons.get("utilization")) == (1, reason)


def test_power_that_lags_the_start_of_a_load_casts_no_doubt(bench):
    rig = bench({**RADEON, "files": {POWER: 40_000_000}})
    rig.cards.load(0, 1.0, 100)
    readings = rig.run(1)[0]
    del rig.cards.cards[0]["files"]
    assert [reading.reasons for reading in readings + rig.run(2)[0]] == [{}] * 12


def test_hip_ids_follow_kfds_order_and_not_the_buses(bench):
    rig = bench(MI300, {**MI300, "partitions": 4, "domain": 1}, MI300)
    readings, devices = rig.run(0.25), rig.devices()
    for number in range(3):
        for unit in rig.cards.units(number):
            for properties in {}, {"DevicePciBusId": rig.cards.address(number).upper()}:
                assert ids.resolve(f"GPU{unit}", properties, devices, {}).id == readings[unit][0].device_id


@pytest.mark.parametrize("cards, nvidia", [([MI210, RADEON], False), ([MI210, MI210], True)])
def test_a_hip_id_needs_its_address_where_the_order_is_in_doubt(monkeypatch, tmp_path, cards, nvidia):
    rig = Bench(monkeypatch, tmp_path, source_amdgpu.open_source, cards)
    if nvidia:
        (rig.cards.sysfs / "module/nvidia").mkdir(parents=True)
    second = rig.run(0.25)[1][0].device_id
    assert ids.resolve("GPU1", {}, rig.devices(), {}) is None
    assert ids.resolve("GPU1", {"DevicePciBusId": rig.cards.address(1)}, rig.devices(), {}).id == second


def test_the_uuid_that_discovery_makes_of_a_serial_number(bench):
    devices = bench({**MI300, "chip": "74A0", "serial": "b0c0cb9338716a18"}, MI300).devices()
    found = ids.resolve("GPU-b0ff74a0-0000-1000-80c0-cb9338716a18", {}, devices, {})
    assert found.pci_address == "0000:c3:00.0"


def test_a_reading_is_spared_within_the_slack_and_loses_nothing(bench):
    rig = bench(MI210)
    rig.cards.load(0, 0.5, 1000)
    rig.run(1)
    board, expected, news = rig.board(0), Expectation(0.5, 4.0), []
    for _ in range(3):
        rig.wait(1.5)
        news.append(board.has_news(expected))
    assert news == [False, False, True]
    spans = spans_of(board.read(False))
    assert (seconds(spans), mean(spans)) == (4.5, approx(0.5, abs=0.005))
    rig.cards.load(0, 0.5, 1001)
    rig.wait(0.1)
    assert board.has_news(expected)
