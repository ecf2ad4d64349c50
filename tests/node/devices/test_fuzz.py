"""Damaged input never raises, and never becomes an impossible figure."""

import random

import pytest

from condor_gpu_monitor.node.devices import ids
from condor_gpu_monitor.node.devices.amd import metrics as amd_metrics
from condor_gpu_monitor.node.devices.amd import source as source_amdgpu
from condor_gpu_monitor.node.devices.intel import drm_clients
from condor_gpu_monitor.node.devices.intel import source as source_intel
from condor_gpu_monitor.node.devices.nvidia import dcgm_output
from condor_gpu_monitor.node.devices.protocol import DeviceError
from condor_gpu_monitor.node.devices.rates import Counter
from tests.node.devices.readings import Bench, assert_sound
from tests.node.devices.test_ids import AMD, NVIDIA
from tests.support.cards import ARC_I915, ARC_XE, MI210, MI300, RADEON, metrics_table

ODD = [
    b"",
    b"-1",
    b"0",
    b"nan",
    b"1e999",
    b"N/A",
    b"9" * 5000,
    b"18446744073709551615",
    b"\xff\0",
    b"\n",
    b"\xc2\xb2",
]


@pytest.fixture(params=range(4))
def chance(request):
    return random.Random(request.param)


def damaged(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(data) + 1)
        noise = chance.choice([chance.choice(ODD), chance.randbytes(chance.randint(1, 4))])
        data[place : place + chance.choice([0, len(noise), 8, len(data)])] = noise
    return bytes(data)


def damaged_text(chance, text):
    return damaged(chance, text.encode()).decode(errors="replace")


def test_gpu_metrics(chance):
    tables = [metrics_table(version, 5, 6, 7, 8, [[1, 2], [3, 4]]) for version in (3, 5, 6, 8, 9)]
    for table in tables:
        assert amd_metrics.parse(table)[:2] == (7, 5)
        assert amd_metrics.parse(table[: chance.randrange(len(table))]) is None
    for _ in range(1000):
        totals = amd_metrics.parse(damaged(chance, chance.choice(tables)))
        assert totals is None or (totals.busy != 2**32 - 1 and 2**64 - 1 not in (totals.energy, *totals.dies))


def test_fdinfo(chance):
    sound = (
        "drm-client-id:\t7\ndrm-pdev:\t0000:03:00.0\ndrm-engine-render:\t90 ns\ndrm-resident-vram0:\t4 MiB\n"
    )
    assert drm_clients.parse_client(sound) == ("0000:03:00.0", 7, {"render": (90, None)}, 4 * 2**20)
    for _ in range(1000):
        client = drm_clients.parse_client(damaged_text(chance, sound))
        assert client is None or 0 <= (client.memory or 0) < 2**44


def test_dcgmi_output(chance):
    tables = (
        "| 3      | Name: A100 |\n|        | Device UUID: GPU-ab12 |\n| A.1 | 1002 | sm_active |\n"
        "| GPU 0 | GPU GPU-ab12 (EntityID: 3) |\n| -> I 0/5 | GPU Instance (EntityID: 21) |\n"
    )
    assert dcgm_output.parse_gpus(tables) == {("GPU-ab12", None): "GPU 3"}
    assert dcgm_output.parse_instances(tables) == {("GPU-ab12", 5): "GPU-I 21"}
    rows, time, spans = dcgm_output.Rows([1001, 1009]), 0.0, []
    for _ in range(1000):
        text = damaged_text(chance, tables)
        names = {**dcgm_output.parse_gpus(text), **dcgm_output.parse_instances(text)}
        assert all(name.split()[1].isdigit() for name in names.values())
        assert set(dcgm_output.parse_fields(text)) <= set(dcgm_output.FIELDS)
        time += chance.choice([0, 0.2, 0.2, 3])
        if row := dcgm_output.parse_row(damaged_text(chance, "GPU-I 21   0.500   123456   N/A"), 3):
            rows.add(time, row[1])
        if chance.random() < 0.3:
            spans += rows.take()[0].get("graphics_activity", ())
    assert len(spans) > 20 and all(0 <= span.value <= 1 for span in spans)
    assert all(before.end <= span.start < span.end for before, span in zip(spans, spans[1:]))


def test_ids(chance):
    devices = NVIDIA + AMD
    names = ["CUDA0", "OCL1", "0000:3b:00.0", *(name for device in devices for name in ids.own_ids(device))]
    for _ in range(1000):
        name, uuid, address, stated = (damaged_text(chance, chance.choice(names)) for _ in range(4))
        name = chance.choice([name, *names])
        properties = {"DeviceUuid": uuid, "DevicePciBusId": address}
        assert ids.resolve(name, properties, devices, {chance.choice(names): stated}) in (None, *devices)


def test_a_counter_through_wraps_and_restarts_gives_the_true_rate_or_none(chance):
    counter, time, count, measured = Counter(1e5, modulus=2**32), 0.0, 2**32 - 10**6, 0
    for _ in range(2000):
        elapsed, rate = chance.choice([0.25, 1, 1, 30]), chance.randrange(0, 100_001, 4)
        time, count = time + elapsed, (count + round(elapsed * rate)) % 2**32
        if chance.random() < 0.02 and count < 2**32 - 10**6:
            count = chance.choice([0, 2**32 - 10**6])
        if span := counter.step(time, count):
            assert span == (time - elapsed, time, rate)
            measured += 1
    assert measured > 1300


@pytest.mark.parametrize(
    "module, cards",
    [(source_amdgpu, [RADEON, MI210, {**MI300, "partitions": 2}]), (source_intel, [ARC_I915, ARC_XE])],
    ids=["amdgpu", "intel"],
)
def test_a_whole_sysfs_tree(chance, module, cards, monkeypatch, tmp_path):
    rig = Bench(monkeypatch, tmp_path, module.open_source, cards)
    for unit in range(4):
        rig.cards.load(unit, 0.5, 1000, pid=100 + unit)
    readings = []
    for _ in range(60):
        rig.wait(0.25)
        files = sorted(path for path in rig.cards.sysfs.rglob("*") if path.is_file())
        sound = {file: file.read_bytes() for file in chance.sample(files, 4)}
        for file, content in sound.items():
            file.write_bytes(chance.choice([damaged(chance, content), chance.choice(ODD)]))
        try:
            for board in rig.source.boards():
                readings += board.read(chance.random() < 0.5)
        except DeviceError as error:
            assert str(error)
        for file, content in sound.items():
            file.write_bytes(content)
    assert len(readings) > 60
    assert_sound(readings)
