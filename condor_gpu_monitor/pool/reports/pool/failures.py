"""Finds the machines and GPUs on which many different owners' jobs fail far more often than elsewhere."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from condor_gpu_monitor.common.tables.columns import percent
from condor_gpu_monitor.pool.allocation.table import AllocationTable

FEWEST_OWNERS = 3
TIMES_AS_OFTEN = 3
_MOST_PASSES = 5
_FALSE_ALARMS = 0.001  # the chance that any sound machine or GPU of the pool is named


class FailureSpot(NamedTuple):
    """A machine, or with `gpu` one of its GPUs, on which jobs fail unusually often."""

    machine: str
    gpu: str | None  # as `--by gpu` names it
    runs: int  # that ended by themselves there
    failed: int
    owners: int  # whose jobs fail there more than twice as often as elsewhere
    usual_rate: float  # at which the same owners' jobs fail elsewhere, from 0 to 1

    @property
    def sentence(self) -> str:
        return (
            f"{self.failed:,} of {self.runs:,} runs failed on {self.gpu or self.machine}, for "
            f"{self.owners:,} owners whose jobs fail {percent(self.usual_rate)} of the time elsewhere"
        )


def failure_spots(table: AllocationTable) -> list[FailureSpot]:
    """The spots in the table's period, in order of machine."""
    table.database.execute_file(__package__, "failures.sql")
    spots: list[FailureSpot] = []
    # One bad machine raises every owner's usual rate, and could so hide another.
    for _ in range(_MOST_PASSES):
        table.database.set_variable("named_machines", "TEXT[]", [spot.machine for spot in spots])
        if not (more := list(_spots(table.database.rows("FROM failures_by_place")))):
            break
        spots += more
    return sorted(spots, key=lambda spot: (spot.machine, spot.gpu or ""))


def _spots(places: list[tuple[Any, ...]]) -> Iterator[FailureSpot]:
    """The spots among the rows of `failures_by_place`. A machine is one unless a few GPUs explain it."""
    found, gpus = defaultdict(list), Counter(machine for machine, gpu, *_ in places if gpu)
    for machine, gpu, runs, failed, owners, observed, expected, weight, still_fails in places:
        if still_fails and owners >= FEWEST_OWNERS and observed >= TIMES_AS_OFTEN * expected:
            # Chernoff's bound on the chance of so many failures, where `expected` is their mean.
            surprise = observed * math.log(observed / expected) - observed + expected
            if surprise > math.log(len(places) / _FALSE_ALARMS):
                found[machine].append(FailureSpot(machine, gpu, runs, failed, owners, expected / weight))
    for machine, spots in found.items():
        whole, own = [it for it in spots if not it.gpu], [it for it in spots if it.gpu]
        has_most = sum(it.failed for it in own) > sum(it.failed for it in whole) / 2
        yield from own if has_most and len(own) <= gpus[machine] / 2 else whole or own
