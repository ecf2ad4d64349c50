"""A ledger, fed with made-up readings."""

from condor_gpu_monitor.common.model import Device, GpuProcess, Origin, Reading, RunIdentity, Span
from condor_gpu_monitor.node.accounting.account import RunAccount
from condor_gpu_monitor.node.accounting.holding import Holding
from condor_gpu_monitor.node.accounting.ledger import Ledger

T0, UID = 1000.0, 2001


class Node:
    def __init__(self):
        self.ledger, self.origins = Ledger(), {}

    def run(self, name, start=T0, devices=("a",), share=1.0, container=None, parent=None):
        run = RunAccount(
            RunIdentity(name, start, UID, container), [Holding(device, share) for device in devices]
        )
        for holding in run.holdings:
            self.ledger.bind(run, holding, Device(holding.condor_id, "model", "nvidia", parent_id=parent))
        return run

    def read(
        self,
        end,
        busy=None,
        processes=(),
        used=None,
        device="a",
        length=1.0,
        more=None,
        listed=True,
        **fields,
    ):
        """`processes` are (origin, memory, weight)."""
        rows = []
        for origin, memory, weight, *mps in processes:
            pid = self.origins.setdefault(origin, len(self.origins) + 1)
            rows.append(GpuProcess(pid, memory, weight, bool(mps)))
        values = {"utilization": busy, **(more or {})}
        spans = {
            name: (Span(end - length, end, value),) for name, value in values.items() if value is not None
        }
        used = sum(row.memory or 0 for row in rows) if used is None else used
        gauges = {"memory_used": used, "memory_reserved": 900}
        reading = Reading(device, end, spans, gauges, tuple(rows) if listed else None, "nvml")._replace(
            **fields
        )
        self.ledger.add(reading, {pid: origin for origin, pid in self.origins.items()})

    def steady(self, seconds, *arguments, start=T0, **options):
        for second in range(1, seconds + 1):
            self.read(start + second, *arguments, **options)


def of(run):
    return Origin(run, T0 + 0.5, UID)
