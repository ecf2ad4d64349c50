import random
import uuid

import pytest

from condor_gpu_monitor.common.model import Device
from condor_gpu_monitor.node.devices.ids import own_ids, resolve

FIRST = Device("GPU-a0223334-4445-5667-899a-abbccddeeff0", "T4", "nvidia", 0, 1, "0000:3b:00.0")
SECOND = Device("GPU-b1223334-4445-5667-899a-abbccddeeff0", "T4", "nvidia", 1, 0, "0018:06:00.0")
PARENT = Device(
    "GPU-c2223334-4445-5667-899a-abbccddeeff0", "A100", "nvidia", 2, 2, "0000:af:00.0", partitioned=True
)
SLICE = PARENT._replace(
    id="MIG-77ab0c11-4445-5667-899a-abbccddeeff0",
    parent_id=PARENT.id,
    partitioned=False,
    aliases=(f"MIG-{PARENT.id}/3/0",),
)
OLD_SLICE = SLICE._replace(id=f"MIG-{PARENT.id}/4/0", aliases=())
NVIDIA = [FIRST, SECOND, PARENT, SLICE, OLD_SLICE]


def amd(address, *aliases, suffix="", **fields):
    return Device(f"AMD-{address}{suffix}", "MI300", "amd", pci_address=address, aliases=aliases, **fields)


CARD = amd("0000:63:00.0", "GPU-11ff74a0-0000-1000-80c0-cb9338716a18", "GPU0")
SOCKET = amd("0000:0a:00.0", "GPU-22ff74a0-0000-1000-80c0-cb9338716a18", partitioned=True)
PARTS = [amd(SOCKET.pci_address, f"GPU{n + 1}", suffix=f"/DPX{n}", parent_id=SOCKET.id) for n in range(2)]
ANONYMOUS = amd("0000:03:00.1")
AMD = [CARD, SOCKET, *PARTS, ANONYMOUS]


def at(address):
    return {"DevicePciBusId": address}


@pytest.mark.parametrize(
    "condor_id, properties, expected",
    [
        ("GPU-b1223334", {}, SECOND),
        (SECOND.id, {}, SECOND),
        ("GPU-B1223334", {}, SECOND),
        ("GPU-c2223334", {}, PARENT),
        ("GPU-b122", {}, None),
        ("GPU-deadbeef", at("0000:3B:00.0"), None),
        ("CUDA0", {"DeviceUuid": SECOND.id[4:]}, SECOND),
        ("CUDA0", {"deviceuuid": SECOND.id}, SECOND),
        ("CUDA0", at("00000018:06:00.0"), SECOND),
        ("CUDA0", at("0000:06:00.0"), None),
        ("CUDA0", {}, None),
        ("CUDA0", {"DeviceName": "T4"}, None),
        ("CUDA0", {"DeviceUuid": "deadbeef-4445-5667-899a-abbccddeeff0", **at("0000:3B:00.0")}, None),
        ("CUDA2", at("0000:AF:00.0"), None),
        ("CUDA2", {"DeviceUuid": SLICE.id[4:]}, SLICE),
        ("Tesla1", at("0000:3B:00.0"), FIRST),
        ("GPU1", {}, None),
        (SLICE.id, {}, SLICE),
        (f"MIG-{PARENT.id}/3/0", {}, SLICE),
        (OLD_SLICE.id, {}, OLD_SLICE),
        (f"MIG-{PARENT.id}/5/0", at("0000:AF:00.0"), None),
        ("GPU-MIG-77ab", {}, SLICE),
        ("GPU-77ab0c11", {}, SLICE),
        ("OCL0", {}, None),
        ("OCL0", at("0018:06:00.0"), SECOND),
        ("OCL0", {"DeviceUuid": FIRST.id[4:], **at("0000:3b:00.0")}, FIRST),
        ("", {}, None),
    ],
)
def test_nvidia_ids(condor_id, properties, expected):
    assert resolve(condor_id, properties, NVIDIA, {}) == expected


@pytest.mark.parametrize(
    "condor_id, properties, expected",
    [
        ("GPU0", {}, CARD),
        ("GPU2", {}, PARTS[1]),
        ("GPU7", {}, None),
        ("GPU2", at("0000:63:00.0"), CARD),
        ("GPU1", at("0000:0A:00.0"), PARTS[0]),
        ("HIP2", at("0000:0A:00.0"), PARTS[1]),
        ("GPU0", at("0000:0A:00.0"), None),
        ("GPU0", at("0000:77:00.0"), None),
        ("GPU3", at("0000:03:00.0"), ANONYMOUS),
        ("CUDA0", {}, None),
        ("GPU-11ff74a0", {}, CARD),
        ("GPU-11ff0001", {}, CARD),
        ("GPU-11ff0001-0000-1000-80c0-cb9338716a18", {}, CARD),
        ("GPU-22ff74a0", at("0000:0A:00.0"), None),
        ("GPU-58580000", at("0000:03:00.0"), ANONYMOUS),
        ("GPU-0badf00d", at("0000:63:00.0"), CARD),
        ("OCL1", {"DeviceUuid": "31316330-6362-3933-3338-373136613138", **at("0000:63:00.0")}, CARD),
        ("OCL1", at("63:00.0"), CARD),
        ("OCL1", at("0000:0a:00.0"), None),
    ],
)
def test_amd_ids(condor_id, properties, expected):
    assert resolve(condor_id, properties, AMD, {}) == expected


def test_hip_ordinals_are_not_trusted_beside_nvidia_gpus():
    both = NVIDIA + AMD
    assert resolve("GPU0", {}, both, {}) is None
    assert resolve("GPU2", at("0000:0A:00.0"), both, {}) is None
    assert resolve("GPU5", at("0000:63:00.0"), both, {}) == CARD


@pytest.mark.parametrize(
    "condor_id, twins",
    [
        ("GPU-a0223334", [FIRST, SECOND._replace(id=FIRST.id[:-1] + "1")]),
        ("GPU-11ff74a0", [CARD, amd("0000:43:00.0", "GPU-11ff74a0-0000-1000-80aa-000000000001")]),
        ("GPU-58580000", [amd("0000:03:00.0"), amd("0000:04:00.0")]),
    ],
)
def test_an_id_of_two_devices_is_neither_whatever_its_one_nested_ad_says(condor_id, twins):
    assert resolve(condor_id, at(twins[0].pci_address), twins, {}) is None


def test_an_address_without_a_domain_must_fit_one_device():
    assert resolve("OCL0", at("63:00.0"), [CARD, amd("0001:63:00.0")], {}) is None


def test_a_destroyed_slice_is_not_the_one_left_at_its_address():
    assert resolve(OLD_SLICE.id, at(PARENT.pci_address), [PARENT, SLICE], {}) is None


@pytest.mark.parametrize(
    "target, expected",
    [
        ("0018:06:00.0", SECOND),
        ("00000018:06:00.0", SECOND),
        (SECOND.id, SECOND),
        ("GPU-b1223334", SECOND),
        (PARTS[1].id, PARTS[1]),
        (SOCKET.pci_address, None),
        ("0000:77:00.0", None),
        ("nonsense", None),
    ],
)
def test_the_admins_mapping_wins_even_when_it_names_nothing(target, expected):
    assert resolve("GPU-a0223334", {}, NVIDIA + AMD, {"GPU-a0223334": target}) == expected


def test_own_ids():
    assert own_ids(FIRST) == [FIRST.id, "GPU-a0223334"]
    assert own_ids(SLICE) == [SLICE.id, f"MIG-{PARENT.id}/3/0"]
    assert "GPU2" in own_ids(PARTS[1])


@pytest.mark.parametrize("seed", range(20))
def test_every_form_finds_its_gpu_when_all_orders_differ_and_only_some_gpus_are_offered(seed):
    chance = random.Random(seed)
    minors, buses = chance.sample(range(8), 8), chance.sample(range(256), 8)
    devices = [
        Device(
            f"GPU-{uuid.UUID(int=chance.getrandbits(128))}",
            "T4",
            "nvidia",
            n,
            minors[n],
            f"0000:{bus:02x}:00.0",
        )
        for n, bus in enumerate(buses)
    ]
    for ordinal, device in enumerate(chance.sample(devices, 4)):
        for properties in {"DeviceUuid": device.id[4:]}, at(device.pci_address.upper()):
            assert resolve(f"CUDA{ordinal}", properties, devices, {}) == device
        assert {resolve(name, {}, devices, {}) for name in own_ids(device)} == {device}
        assert resolve(f"CUDA{ordinal}", {}, devices, {}) is None
