import random

from condor_gpu_monitor.pool.reports.spool import Spool
from condor_gpu_monitor.pool.reports.stays import are_alone, in_order, pack_stay


def stay(device, start, end):
    return device, start, end, *[0] * 9


def test_each_devices_stays_come_back_from_the_disk_together_and_in_order():
    rng, spool = random.Random(1), Spool()
    stays = [stay(rng.choice([-3, 1, 257, 2]), rng.random(), 1) for _ in range(2000)]
    for it in stays:
        spool.add(it[0], pack_stay(*it))
    expected = [sorted(it for it in stays if it[0] in devices) for devices in ([1, 257], [2], [-3])]
    assert [in_order(bucket).tolist() for bucket in spool.buckets()] == expected


def test_a_stay_is_alone_only_if_none_on_its_device_overlaps_it():
    alone = [stay(1, 10, 20), stay(1, 20, 30), stay(1, 90, 99), stay(2, 15, 50)]
    shared = [stay(1, 30, 90), stay(1, 40, 50), stay(1, 60, 70), stay(3, 0, 5.6), stay(3, 5.5, 9)]
    stays = in_order(b"".join(pack_stay(*it) for it in shared + alone))
    assert stays[are_alone(stays)].tolist() == alone
