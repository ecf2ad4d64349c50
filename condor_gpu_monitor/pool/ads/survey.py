"""Every GPU slot of a pool, read quickly enough for one that has ten thousand."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import classad2
import htcondor2
import msgspec

from condor_gpu_monitor.common.errors import UserError
from condor_gpu_monitor.pool.ads.classads import Ad, from_classad
from condor_gpu_monitor.pool.ads.parallel import Failure, ask_each
from condor_gpu_monitor.pool.ads.queries import COLLECTOR_TIMEOUT, Pool, start_of

# A startd drops a GPU that is offline at its start from every slot, and a bare count gives slots no ids.
_HAS_GPUS = "size(AssignedGPUs) > 0 || GPUs > 0"
_OF_EACH = """
    Machine MyAddress MyCurrentTime DynamicSlot BackfillSlot State Activity GlobalJobId AssignedGPUs GPUs
    GPUsStatus GPUsMonitorUpdated GPUsReasonUsage GPUsDetailUsage
"""
_OF_THE_NODE = """
    PartitionableSlot Start OfflineGPUs LastHeardFrom DaemonStartTime GPUs_DeviceName
    GPUsMonitorVersion GPUsQuarantine GPUsKept GPUsLeasesProblem
"""
_QUERIES = {
    f"DynamicSlot =?= true && ({_HAS_GPUS})": _OF_EACH.split(),
    f"DynamicSlot =!= true && ({_HAS_GPUS} || size(OfflineGPUs) > 0)": (_OF_EACH + _OF_THE_NODE).split(),
}
_BATCH = 500


def survey(pool: Pool) -> list[Ad]:
    """From the collector alone. Only static and partitionable slots have the attributes of their node."""
    questions = {text: partial(_query, pool.collector, text, names) for text, names in _QUERIES.items()}
    ads: list[Ad] = []
    label = pool.known_collector()
    for _, answer in ask_each(questions, min(pool.timeout, COLLECTOR_TIMEOUT)):
        if isinstance(answer, Failure):
            raise UserError(f"the collector {label} did not answer: {answer.cause}")
        ads += answer
    return ads


def _query(address: str | None, constraint: str, attributes: list[str]) -> Iterator[list[Ad]]:
    ads = htcondor2.Collector(address).query(htcondor2.AdType.Startd, constraint, attributes)
    wanted = set(map(str.lower, attributes))
    for at in range(0, len(ads), _BATCH):
        yield [plain_slot(ad, wanted) for ad in ads[at : at + _BATCH]]


def plain_slot(ad: classad2.ClassAd, wanted: set[str]) -> Ad:
    """Through JSON, since the bindings take many times as long to walk a nested ad."""
    try:
        fields = msgspec.json.decode(ad.printJson())
    except (msgspec.MsgspecError, ValueError):  # It has text that is not UTF-8.
        return {**from_classad(ad, wanted, trusted=True), **start_of(ad)}
    plain = {
        key: value for name, value in fields.items() if (key := name.lower()) in wanted and value is not None
    }
    for name in [name for name, value in plain.items() if type(value) is str and value[:6] == "/Expr("]:
        del plain[name]
        plain.update(start_of(ad) if name == "start" else from_classad(ad, [name], trusted=True))
    return plain
